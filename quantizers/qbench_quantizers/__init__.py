"""Formats, schemes, plans and packed modules. Private to qbench: the public names are in `qbench`."""
