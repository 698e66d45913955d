"""The Ray executor. Only the gateway, a process of its own, imports Ray."""
