"""Plots: what each shows, and how matplotlib draws it."""
