"""Finds the files of models, on disk or on the hub, and identifies their content."""
