"""Turns text into the token ids that language models are scored and calibrated on."""
