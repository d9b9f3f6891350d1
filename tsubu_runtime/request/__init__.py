"""From the arguments of a call to checked jobs."""
