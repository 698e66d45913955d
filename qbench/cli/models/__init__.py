"""The commands that work on one model: plan, explain, search and export."""
