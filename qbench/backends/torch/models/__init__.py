"""A loaded torch model for each kind of workload."""
