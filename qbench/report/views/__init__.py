"""Lays a report out for a terminal, or as Markdown, HTML or CSV."""
