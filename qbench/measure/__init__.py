"""The measurements. These modules run inside a worker process."""
