"""The backend for runtimes of GGUF files, such as llama.cpp."""
