"""The machine: its devices, drivers and memory."""
