"""Worker processes, which do everything that needs torch."""
