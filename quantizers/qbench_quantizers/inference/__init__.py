"""Speeds up a loaded model without changing what it computes."""
