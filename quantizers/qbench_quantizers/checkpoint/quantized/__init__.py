"""Reads the weights of checkpoints that are stored as codes and scales, with none of their libraries."""
