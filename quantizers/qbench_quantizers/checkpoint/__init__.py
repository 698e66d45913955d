"""Reads a transformers checkpoint whole and as it is meant, or refuses it by name."""
