"""The fork server that the tests share. It also imports, once, what a real run's workers import when they need it."""

import gc
import socket
import sys

from qbench.workers import server

if __name__ == "__main__":
    server._PRELOAD += ("datasets", "gguf", "lm_eval.evaluator", "rich.console", "scipy.io", "scipy.stats")
    gc.disable()  # Imports make little garbage, and looking for it takes a seventh of their time.
    server._preload()
    gc.enable()
    server.serve(socket.socket(fileno=int(sys.argv[1])))
