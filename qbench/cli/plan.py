"""`qbench plan`."""

from dataclasses import replace

from qbench.cli.progress import make_console
from qbench.cli.schemes import find_scheme
from qbench.cli.workloads import find_model, folder_of, setup_for, with_workload
from qbench.data.models import checkpoint_ref
from qbench.data.sources import DataRoots
from qbench.execute.workers import ForkServer, WorkerError
from qbench.execute.workloads import INSPECTOR
from qbench.report.terminal import print_plan
from qbench.report.text import visible
from qbench.store.cache import Cache
from qbench.store.results import BASELINE
from qbench.suite.load import at
from qbench.suite.workloads import fit_scheme
from qbench_quantizers.errors import QbenchError
from qbench_quantizers.outside import Checkpoint


def show_plan(model: str, scheme_name: str, trust_remote_code: bool) -> None:
    scheme, suite = find_scheme(scheme_name, Cache(), trust_remote_code)
    ref = find_model(model, None, suite, trust_remote_code)
    ref = replace(ref, folder=folder_of(ref, weights=False))  # so that the hub is asked once
    checkpoint = None
    if scheme is not None and isinstance(scheme.outside, Checkpoint):
        with at("checkpoint"):
            checkpoint = folder_of(checkpoint_ref(scheme.outside), weights=True)
    # In a worker, as in a run, so that what the libraries print on import stays out of the table.
    with ForkServer() as server, at(model):
        try:
            worker = server.fork()
            ref = with_workload(ref, None, worker, trust_remote_code)
            if ref.workload or ref.onnx or ref.function:
                ref = replace(ref, workload=ref.workload or "embeddings")  # theirs does not change a plan
                worker.call(INSPECTOR, setup_for(ref, DataRoots(()), trust_remote_code, weights=False))
            else:
                worker.call("qbench.measure.preflight:Inspector", ref.folder, None, trust_remote_code)
            rows, quantizers, notices = worker.call("explain", scheme and fit_scheme(scheme, ref), checkpoint)
        except WorkerError as error:
            raise QbenchError(f"the model cannot be built: {error}") from None
    console = make_console()
    console.print(visible(f"{ref.name}::{scheme.name if scheme else BASELINE}"))
    print_plan(rows, console)
    for line in quantizers:
        console.print(visible(line))
    for notice in notices:
        console.print(visible(f"Notice: {notice}."), style="yellow")
