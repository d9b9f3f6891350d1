"""From a loaded release to a published bundle."""
