"""What the commands that work on one model, outside a run of a suite, share: its name, scheme, texts and worker."""
