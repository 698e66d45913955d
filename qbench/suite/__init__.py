"""Suite files, and the cells that they declare."""
