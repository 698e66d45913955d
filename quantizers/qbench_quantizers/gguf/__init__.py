"""GGUF files. Reading, writing and quantizing them needs no torch.

The `gguf` package stays out of those paths: importing it and opening a file with it take longer than quantizing one.
"""
