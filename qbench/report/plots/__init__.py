"""Plots: what each shows, how matplotlib draws it, and its SVG for a page."""
