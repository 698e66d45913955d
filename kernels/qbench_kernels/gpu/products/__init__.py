"""The kernels that decode a packed weight or multiply by it, and the choice among them."""
