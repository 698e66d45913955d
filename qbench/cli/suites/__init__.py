"""The commands that write a suite, run it, and read its results."""
