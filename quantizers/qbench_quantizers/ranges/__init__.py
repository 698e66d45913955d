"""Range estimation for static activation quantizers. Nothing here imports torch."""
