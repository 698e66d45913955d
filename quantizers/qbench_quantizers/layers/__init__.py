"""Finds the weights of a torch model, and lets its layers compute with packed ones."""
