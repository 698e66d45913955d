"""Measures a model that an OpenAI-compatible server runs."""
