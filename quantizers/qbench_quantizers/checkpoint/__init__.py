"""Reads and writes transformers checkpoints: configs, weights, adapters and tokenizers."""
