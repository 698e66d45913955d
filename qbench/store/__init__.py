"""What a run leaves on disk: results and the cache."""
