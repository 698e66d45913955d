"""Tables that describe GGML's types, in numpy: the fields of their blocks, and their codebooks."""
