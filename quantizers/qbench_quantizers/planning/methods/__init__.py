"""The calibration methods' names, options and protocols. Their arithmetic is in `qbench_quantizers.methods`."""
