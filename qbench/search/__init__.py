"""`qbench search`: a format for each tensor, within a budget."""
