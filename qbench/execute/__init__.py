"""Runs cells in worker processes. The parent process never imports torch."""
