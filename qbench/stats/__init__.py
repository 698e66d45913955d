"""From stored samples to figures with intervals. Nothing here imports torch."""
