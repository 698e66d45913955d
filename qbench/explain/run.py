"""Runs `qbench explain`: settles its text and tasks, and has a worker rank the parameters."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from qbench.artifacts.models import fetcher
from qbench.explain.findings import Explanation
from qbench.standalone.models import start_worker
from qbench.standalone.request import Request, with_options
from qbench.store.cache import Cache
from qbench.store.suite_schema import Fidelity, Tasks
from qbench.suite.load import find_tasks, task_requests
from qbench.workers.calls import LazyModule
from qbench_kernels.errors import QbenchError
from qbench_quantizers.planning.third_party import Checkpoint

if TYPE_CHECKING:
    from qbench.explain import worker as in_worker
else:
    in_worker = LazyModule("qbench.explain.worker")

_TOKENS, _LIMIT = 2048, 50


def with_tasks(request: Request, section: Tasks | None, names: str | None, limit: int | None) -> Request:
    """Returns the request with the tasks that --tasks lists, or else those of the suite's `section`."""
    section = section or Tasks(limit=_LIMIT)
    listed = section.names if names is None else re.findall(r"[^\s,]+", names)
    if names is not None and [name.lower() for name in listed] in ([], ["none"]):
        return replace(request, tasks=())
    section = section.model_copy(update={"names": listed, "limit": limit or section.limit})
    try:
        index, tasks = find_tasks(section, request.folder, Cache(), request.trust_remote_code)
    except QbenchError as error:
        worded = re.sub(r"^tasks(\.names\[\d+\])?", "--tasks", str(error))
        raise QbenchError(worded.replace("remove [tasks]", "pass --tasks none")) from None
    return replace(request, tasks=task_requests(section, index, tasks, request.trust_remote_code))


def explain_scheme(
    request: Request,
    text: str | None,
    tokens: int | None,
    context: int | None,
    ablate: bool,
    show: Callable[[str], None],
) -> Explanation:
    """Measures on the suite's fidelity text, unless the options change it. `show` is told what is under way."""
    if isinstance(request.scheme.outside, Checkpoint):
        raise QbenchError(
            "a quantized checkpoint may have been rescaled or trained, so its weights cannot be tried one by one. "
            "Name the scheme that made it, or a GGUF file."
        )
    if not request.scheme.packs_weights:
        raise QbenchError(f'"{request.scheme.name}" packs no weights, so there are none to rank. Add weights to it.')
    context = context or (request.fidelity.given_context if request.fidelity else None)
    request = replace(request, fidelity=with_options(request.fidelity or Fidelity(tokens=_TOKENS), text, tokens=tokens))
    fetch = fetcher(request.model, request.trust_remote_code)
    with start_worker(request.model) as worker:
        explainer = worker.create(in_worker.Explainer, fetch(False), request, context, progress=show)
        found = explainer.explain(fetch(True), ablate, progress=show)
    return replace(found, text=text or found.text)
