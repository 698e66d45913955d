"""Stored results as terminal tables, CSV, Markdown and HTML. Nothing here imports torch."""
