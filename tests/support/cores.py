"""Shares the cores among pytest-xdist's processes. It must be imported before torch.

With more threads than cores, each waits for another that is not running, and tiny models take ten times as long.
"""

import os

if processes := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // int(processes), 1)))
