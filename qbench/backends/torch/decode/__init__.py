"""The loops in which a causal language model's decoding is timed."""
