"""Runs and accounts for the quantizers of other libraries. `qbench_quantizers.outside` reads their schemes."""
