"""Methods: how a format's codes are chosen, once a model's inputs have been seen."""
