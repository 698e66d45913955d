"""Formats, schemes, plans and packed modules. Private to qbench: the public names are in `qbench`.

PYTEST_DONT_REWRITE: the package holds no tests, and may be imported before pytest starts.
"""
