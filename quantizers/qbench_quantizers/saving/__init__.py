"""Saves quantized models, and loads them back or quantizes a checkpoint as it is read."""
