"""Measuring models other than causal language models, inside a worker."""
