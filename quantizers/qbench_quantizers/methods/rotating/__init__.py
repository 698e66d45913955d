"""Changes a float model into an equivalent one of the same architecture, whose weights are easier to round."""
