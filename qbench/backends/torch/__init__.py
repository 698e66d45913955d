"""The torch backend: eager modules on qbench's own kernels."""
