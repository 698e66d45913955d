"""Runs third-party quantizers and accounts for their weights. `planning.third_party` reads their schemes."""
