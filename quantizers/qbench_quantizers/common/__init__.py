"""Helpers that every other package may use. Nothing here imports torch."""
