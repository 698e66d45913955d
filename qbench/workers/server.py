"""The fork server. It pays for importing torch and transformers once, and forks a fresh process for each worker.

It never computes: a process that has started OpenMP or CUDA cannot be forked safely. When the parent's end of the
socket closes, however the parent died, the server ends every worker and itself.
"""

import ctypes
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from qbench.system import memory
from qbench.system.driver import cuda_has_started
from qbench.system.errors import NotFiniteError, ran_out
from qbench.workers.calls import Receiver
from qbench.workers.client import WorkerError
from qbench_kernels.errors import QbenchError

_PRELOAD = (
    "qbench.backends.torch.preflight",
    "qbench.backends.torch.models.causal_lm",
    "qbench.measurements.divergence",
    "transformers.models.llama.modeling_llama",  # brings in what all model classes share
    "transformers.tokenization_utils_tokenizers",
)
_PR_SET_PDEATHSIG = 1
_BARE = "--bare"
_ASK_WITHOUT_STARTING = "PYTORCH_NVML_BASED_CUDA_CHECK"


def serve(control: socket.socket) -> None:
    """Requests are b"fork", with the worker's socket and log attached, and b"end <pid>"."""
    try:
        if _BARE not in sys.argv:
            _preload()
        gc.freeze()
        while True:
            request, descriptors, _, _ = socket.recv_fds(control, 64, 2)
            if not request:
                return
            if request == b"fork":
                answer = os.fork()
                if answer == 0:
                    control.close()
                    _work(*descriptors)
                for descriptor in descriptors:
                    os.close(descriptor)
            else:
                pid = int(request.split()[1])
                os.kill(pid, signal.SIGKILL)
                answer = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            control.sendall(str(answer).encode())
    except Exception:
        traceback.print_exc()
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


def _preload() -> None:
    """Libraries ask for a GPU as they are imported, and by default torch starts the driver to answer."""
    os.environ[_ASK_WITHOUT_STARTING] = "1"
    for module in _PRELOAD:
        with suppress(ImportError):  # the worker that needs it reports the failure
            importlib.import_module(module)
    del os.environ[_ASK_WITHOUT_STARTING]  # a worker needs the driver's own answer
    if cuda_has_started():  # one started it anyway, so each worker must do its own importing
        os.execv(sys.executable, [*sys.orig_argv, _BARE])


def _work(channel: int, log: int) -> NoReturn:
    try:
        os.dup2(log, 1)
        os.dup2(log, 2)
        memory.is_worker = True
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            with suppress(OSError):  # when memory runs out, the kernel should take a worker and spare the run
                Path("/proc/self/oom_score_adj").write_text("1000")
        _answer_calls(Connection(channel))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _answer_calls(connection: Connection) -> None:
    receiver = Receiver()
    while True:
        target, arguments, options, wants_progress = connection.recv()
        if wants_progress:
            options["progress"] = lambda done: connection.send(("progress", done))
        try:
            connection.send(("result", receiver.answer(target, *arguments, **options)))
        except Exception as error:
            if isinstance(error, WorkerError):
                connection.send(("crash", (str(error), error.detail)))
            elif (refusal := ran_out(error)) or isinstance(error, QbenchError | NotFiniteError):
                connection.send(("raise", refusal or error))
            else:
                connection.send(("crash", (f"{type(error).__name__}: {error}".strip(), traceback.format_exc())))


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
