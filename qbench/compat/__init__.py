"""Patches and private names of other libraries, one module for each. tests/compat fails when one changes upstream."""
