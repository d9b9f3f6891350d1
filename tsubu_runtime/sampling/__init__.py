"""From jobs to pixels, on a back end that has passed its check."""
