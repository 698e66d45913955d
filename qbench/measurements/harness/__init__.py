"""Runs the tasks of lm-evaluation-harness (lm-eval), in a worker."""
