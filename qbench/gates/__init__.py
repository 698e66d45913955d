"""Gates: limits on metrics, judged on stored results. Nothing here imports torch."""
