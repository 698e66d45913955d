"""How a Triton kernel reads a packed weight: a tile decoder for each layout, and the table of them."""
