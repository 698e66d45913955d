"""Between transformers models and GGUF files: converting a checkpoint, and loading a file into a model."""
