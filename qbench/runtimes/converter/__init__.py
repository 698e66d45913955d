"""llama.cpp's own converter, which writes the architectures that qbench does not. It runs as a subprocess."""
