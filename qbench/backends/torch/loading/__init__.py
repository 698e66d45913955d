"""Builds torch models from checkpoints, configs and users' functions."""
