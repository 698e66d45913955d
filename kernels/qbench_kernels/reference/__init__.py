"""Plain-torch twins of the compiled kernels. They run on any device, and wherever the core was not built."""
