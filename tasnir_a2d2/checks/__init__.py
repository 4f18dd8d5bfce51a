"""Finds what is wrong with a data set. `run.check` is the entry."""
