"""A process that prints how much memory ONNX Runtime adds to it while a loaded model runs."""

import pickle
import sys

from qbench.system.memory import peak_bytes, resident_bytes
from qbench_quantizers.onnx.running.sessions import Session

if __name__ == "__main__":
    path, threads, feed = pickle.load(sys.stdin.buffer)
    idle = resident_bytes()
    session = Session(path, threads=threads)
    print(peak_bytes(lambda: [len(session.run(feed)) for _ in range(2)]) - idle)
