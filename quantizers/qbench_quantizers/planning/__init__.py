"""From a scheme and a model's names and shapes to a format for each parameter. Nothing here imports torch."""
