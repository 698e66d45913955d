"""`qbench gguf`: the commands that make, quantize and inspect GGUF files."""
