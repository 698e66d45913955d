"""Arrays in, arrays out: the compiled core, its dispatch and the plain-torch references. Private to qbench.

PYTEST_DONT_REWRITE: the package holds no tests, and may be imported before pytest starts.
"""
