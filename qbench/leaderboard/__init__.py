"""Merges stored results into a ranked static site."""
