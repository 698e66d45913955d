"""Reads data sets, in a worker."""
