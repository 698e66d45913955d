"""The models that qbench converts itself. This module imports no torch."""

# transformers' model_type: GGUF's general.architecture
FAMILIES = {"gpt2": "gpt2", "llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
