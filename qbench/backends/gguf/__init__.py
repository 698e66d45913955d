"""GGUF runtimes."""
