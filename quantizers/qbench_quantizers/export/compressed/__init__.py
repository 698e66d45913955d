"""The export to compressed-tensors, which transformers and vLLM load."""
