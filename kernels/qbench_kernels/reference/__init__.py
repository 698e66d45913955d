"""The compiled kernels written again in plain torch. They run on any device, and wherever the core was not built."""
