"""The `qbench` command."""

from qbench.cli.app import main

__all__ = ["main"]
