"""Runs of many pictures: from a job file's rows, through full batches, to files and their record."""
