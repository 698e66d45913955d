"""Computes a causal language model's logits and log-likelihoods with little time and memory."""
