"""The GGUF file format: headers, metadata, tensor types and importance matrices. It needs no torch."""
