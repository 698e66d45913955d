"""The measurements of a model behind a server, which gives some log-probabilities and text, but no logits."""
