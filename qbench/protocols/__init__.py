"""The types that backends, workloads and measurements share. Nothing here imports torch."""
