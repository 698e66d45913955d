"""`qbench explain`. A worker does the work, so torch stays out of this process."""

import re
from pathlib import Path

from qbench.artifacts.models import model_ref
from qbench.cli import checkpoints, options, texts
from qbench.cli.explain import Request
from qbench.cli.lines import listing_lines, print_lines
from qbench.cli.schemes import find_quantizing
from qbench.cli.workloads import as_listed
from qbench.execute.engine import checked_data_dir
from qbench.explain import tables
from qbench.explain.files import DATA, PAGE, write_explanation
from qbench.explain.findings import Ablation, Estimate, Explanation, Item, Offender
from qbench.protocols.inputs import DataAccess, TaskRequest
from qbench.report.text import sentence
from qbench.stats.intervals import positive_mean
from qbench.store.cache import Cache, digest
from qbench.store.files import check_writable
from qbench.store.outputs import discard_previous, set_aside
from qbench.store.suite_schema import Fidelity, Tasks
from qbench.suite.load import Suite, find_tasks, task_requests
from qbench.workers.calls import Worker
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.devices import parse_device
from qbench_quantizers.common.files import user_path
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.planning.third_party import Checkpoint

_TOKENS, _LIMIT = 2048, 50
_KEPT_EXAMPLES, _PRINTED_EXAMPLES, _PRINTED_WIDTH = 20, 5, 40


def run_explain(given: Request) -> None:
    if given.out:
        set_aside(_outputs(user_path(given.out)))
    device, dtype = parse_device(given.device), options.parse_dtype(given.dtype)
    scheme, suite = find_quantizing(given.scheme, given.method, given.trust_remote_code)
    folder = user_path(given.out or _default_folder(model_ref(given.model, Path()).name, scheme, given.scheme))
    set_aside(_outputs(folder))
    if isinstance(scheme.outside, Checkpoint):
        raise QbenchError(
            "a quantized checkpoint may have been rescaled or trained, so its weights cannot be tried one by one. "
            "Name the scheme that made it, or a GGUF file."
        )
    if not scheme.packs_weights:
        raise QbenchError(f'"{scheme.name}" packs no weights, so there are none to rank. Add weights to it.')
    own = suite and suite.document.fidelity
    section = own or Fidelity(tokens=_TOKENS)
    text = texts.find_text(section, suite, text=given.text, tokens=given.tokens)
    calibration, data_dir = texts.find_calibration(scheme, suite), checked_data_dir(given.data_dir)
    requests, access = _task_requests(given, suite), texts.data_access(suite, data_dir)
    listed_dtype, listed_revision = as_listed(given.model, suite)

    with checkpoints.working(given.model, given.revision or listed_revision, given.trust_remote_code) as (
        worker,
        name,
        fetch,
    ):
        check_writable(folder / PAGE)
        settings = (dtype or listed_dtype, device, given.trust_remote_code)
        worker.request("qbench.explain.explaining:Explainer", fetch(False), scheme, *settings)
        context = given.context or (own and own.context)
        content = text.read(worker, suite, data_dir)
        lengths, first = worker.request("cut_windows", content, text.section.tokens, context, section.protocol)
        if calibration is not None:
            unscored = texts.read_calibration(calibration, worker, suite, data_dir, (text, requests))
            worker.request("cut_calibration", unscored, calibration.section)
        with checkpoints.status("estimating", "quantizing") as progress:
            notices = worker.request("quantize", fetch(True))
            ranked, seconds = worker.request("rank", progress=progress)
        with checkpoints.status("comparing tokens") as progress:
            means, tokens = worker.request("tokens", _KEPT_EXAMPLES, progress=progress)
        items = [item for request in requests for item in _items(worker, request, access, notices)]
        ablation = None
        if given.ablate:
            with checkpoints.status("ablating") as progress:
                ranked, taken = worker.request("ablate", ranked, progress=progress)
            ablation = Ablation(_rank_correlation(ranked), taken)

    kl, source = positive_mean(means, [length - 1 - first for length in lengths]), text.section.text
    changed = sorted((one for one in items if one.changed), key=lambda one: (not one.flipped, -abs(one.shift or 0)))
    found = Explanation(
        model=name,
        scheme=scheme.name,
        definition=scheme.to_dict(),
        text=source if isinstance(source, str) else source.dataset,
        text_tokens=sum(lengths),
        context=lengths[0],
        kl=Estimate(kl.value or 0.0, kl.low, kl.high),
        estimate_seconds=seconds,
        parameters=ranked,
        tokens=tokens,
        items=changed[:_KEPT_EXAMPLES],
        items_scored=len(items),
        items_flipped=sum(one.flipped for one in items),
        ablation=ablation,
        notices=list(map(sentence, notices)),
    )
    write_explanation(found, folder)
    discard_previous(_outputs(folder))
    examples = (table(found, _PRINTED_EXAMPLES, _PRINTED_WIDTH) for table in (tables.tokens, tables.items))
    listings = [tables.parameters(found, given.top), *examples]
    print_lines([f"{name}::{scheme.name}", *tables.summary(found)])
    print_lines([*(line for listing in listings for line in listing_lines(listing)), ""])
    checkpoints.finish(f"Wrote {folder / PAGE}, with the heat map, and {DATA} beside it.", found.notices)


def _outputs(folder: Path) -> list[Path]:
    return [folder / PAGE, folder / DATA]


def _default_folder(model: str, scheme: Scheme, spelling: str) -> Path:
    """Two tables, or the schemes of two suites, may have one name."""
    ending = f"-{digest(scheme.to_dict())[:6]}" if re.search("[{]|::", spelling) else ""
    return Path("results", "explain", re.sub(r"[^\w.+]+", "-", f"{model}-{scheme.name}") + ending)


def _task_requests(given: Request, suite: Suite | None) -> list[TaskRequest]:
    section = (suite and suite.document.tasks) or Tasks(limit=_LIMIT)
    if given.tasks is not None:
        names = [name for name in re.split(r"[\s,]+", given.tasks) if name]
        if [name.lower() for name in names] in ([], ["none"]):
            return []
        section = section.model_copy(update={"names": names})
    try:
        index, tasks = find_tasks(section, suite.folder if suite else Path(), Cache(), given.trust_remote_code)
    except QbenchError as error:
        worded = re.sub(r"^tasks(\.names\[\d+\])?", "--tasks", str(error))
        raise QbenchError(worded.replace("remove [tasks]", "pass --tasks none")) from None
    section = section.model_copy(update={"limit": given.limit or section.limit})
    return task_requests(section, index, tasks, given.trust_remote_code)


def _items(worker: Worker, request: TaskRequest, access: DataAccess, notices: list[str]) -> list[Item]:
    with checkpoints.status(request.name) as progress:
        if (unavailable := worker.request(texts.PREPARE_DATA, request, access, Cache())["unavailable"]) is not None:
            notices.append(f"The task {request.name} is skipped: {unavailable}")
            return []
        items: list[Item] = worker.request("items", request, access, Cache(), progress=progress)
    return items


def _rank_correlation(ranked: list[Offender]) -> float | None:
    from scipy.stats import spearmanr

    columns = [one.kl for one in ranked], [one.ablated_kl for one in ranked]
    return float(spearmanr(*columns)[0]) if all(len(set(column)) > 1 for column in columns) else None
