"""Writes models in other tools' formats, for `qbench export` and `qbench gguf`."""
