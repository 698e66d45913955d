"""The kernels: the compiled CPU core, the GPU kernels, their dispatch and the plain-torch references.

PYTEST_DONT_REWRITE: the package holds no tests, and may be imported before pytest starts.
"""
