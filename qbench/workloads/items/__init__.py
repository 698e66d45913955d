"""Prepares and scores the items of classifiers and embedders, in a worker."""
