"""A Hugging Face tokenizer as GGUF metadata, and the check that a file's metadata matches its model."""
