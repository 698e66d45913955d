"""Runs lm-eval's tasks, and keeps the score of every item."""

import json
import math
import random
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal, cast

import datasets
import numpy as np
from lm_eval import evaluator
from lm_eval.tasks import TaskManager

from qbench.backends.torch.scoring.continuations import LogitsModel
from qbench.compat.datasets import loading_through
from qbench.compat.lm_eval import index_entry
from qbench.data import python_docs
from qbench.data.held_out import shared_passages
from qbench.data.task_index import CLOZE, metric_name
from qbench.measurements.harness.answers import each_item, read_answer
from qbench.measurements.harness.lm import ScoredModel, ScoredSeq2seq
from qbench.measurements.harness.served import ScoredServer, Served
from qbench.protocols.inputs import DataAccess, PreparedTask, TaskRequest
from qbench.protocols.models import TopTokens, TorchModule
from qbench.store.cache import Cache, digest
from qbench.store.measurement_result import MeasurementResult
from qbench.store.samples import Samples, TaskSamples, TaskScore
from qbench.workers.calls import Progress
from qbench.workloads.datasets.loader import DataLoader
from qbench_kernels.errors import QbenchError

# lm-eval's defaults, so that few-shot examples are the ones that it would draw.
_PYTHON_SEED, _SEED = 0, 1234

_CLOZE_CONFIG = {
    "task": CLOZE,
    "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(python_docs.cloze_items())},
    "test_split": "test",
    "output_type": "loglikelihood",
    "doc_to_text": "{{passage}}",
    "doc_to_target": " {{word}}",
    "target_delimiter": "",
    "metric_list": [
        {"metric": "acc", "aggregation": "mean", "higher_is_better": True},
        {"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False},
    ],
    "metadata": {"version": 1},
}

# How lm-eval aggregates -> the factor on each item, and the link, that make the aggregate a weighted mean.
_MEANS: dict[str, tuple[float, Literal["identity", "exp"]]] = {
    "mean": (1.0, "identity"),
    "nanmean": (1.0, "identity"),
    "perplexity": (-1.0, "exp"),
    "weighted_perplexity": (-1.0, "exp"),
    "bits_per_byte": (-1 / math.log(2), "identity"),
}


def fingerprint_task(request: TaskRequest, loader: DataLoader) -> str:
    """Builds every prompt without a model. Raises DataUnavailableError when the data is out of reach."""
    return digest(_fingerprints(request, loader))


def scored_passages(request: TaskRequest, access: DataAccess, cache: Cache, text: str) -> list[str]:
    """The passages of a calibration text that the task's scored items hold too."""
    tasks = _with_prompts(request, DataLoader(access, cache))
    documents = {(name, one.doc_id): one.doc for name, task in tasks.items() for one in task.instances}
    fields = (list(map(str, document.values())) for document in documents.values())
    return shared_passages(text, (part for own in fields for part in (*own, " ".join(own))))


def _fingerprints(request: TaskRequest, loader: DataLoader) -> dict[str, str]:
    return {name: _fingerprint(task) for name, task in _with_prompts(request, loader).items()}


def _with_prompts(request: TaskRequest, loader: DataLoader) -> dict[str, Any]:
    tasks: dict[str, Any] = _load(request, loader)["tasks"]
    template = partial(_as_json, request.template_arguments)
    for task in tasks.values():
        task.build_all_requests(limit=request.limit, chat_template=template, **_chat_options(request))
    return tasks


def _chat_options(request: TaskRequest) -> dict[str, bool]:
    """What lm-eval's --apply_chat_template means by default."""
    return {"apply_chat_template": request.chat_template, "fewshot_as_multiturn": request.chat_template}


def _as_json(arguments: dict[str, Any], messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
    """Stands in for a chat template, which is part of the model as its tokenizer is, and not of the data."""
    given = [json.dumps(arguments, sort_keys=True)] if arguments else []
    return json.dumps([messages, add_generation_prompt, *given])


def score_task(model: Any, task: PreparedTask, progress: Progress) -> MeasurementResult:
    """Scores a `LoadedModel` on the task. One in torch is called directly, which lets requests share prefixes."""
    if isinstance(model, TopTokens):
        module: Any = Served(model=model, config=cast(Any, model).config())
    else:
        module = model.torch_module() if isinstance(model, TorchModule) else LogitsModel(model)
    loader, cache = DataLoader(model.options.access, model.options.cache), model.options.cache
    return measure_task(module, model.tokenizer(), task.request, loader, str(task.fingerprint), progress, cache)


def measure_task(
    model: Any,
    tokenizer: Any,
    request: TaskRequest,
    loader: DataLoader,
    fingerprint: str,
    progress: Progress,
    cache: Cache | None = None,
) -> MeasurementResult:
    """Scores a transformers model. With a `cache`, the prompts' tokens are kept for the model's other cells."""
    conversations = _fingerprints(request, loader) if request.chat_template else None
    kind = (
        ScoredServer if isinstance(model, Served) else ScoredSeq2seq if model.config.is_encoder_decoder else ScoredModel
    )
    scored = kind(model, tokenizer, progress, cache)
    loaded, output = evaluate(scored, request, loader)
    fingerprints = conversations or {name: _fingerprint(task) for name, task in loaded["tasks"].items()}
    if digest(fingerprints) != fingerprint:
        raise QbenchError("its prompts changed during the run, so cells would not be scored on the same items.")
    tasks = {
        name: TaskSamples(fingerprint=fingerprints[name], scores=_scores(task, output["samples"][name], output))
        for name, task in loaded["tasks"].items()
    }
    groups = {
        name: _pool([tasks[task.task_name] for task in group.get_all_tasks()], output["results"][name])
        for name, group in loaded["groups"].items()
    }
    choices = {
        name: _choices(task, output["samples"][name])
        for name, task in loaded["tasks"].items()
        if task.OUTPUT_TYPE == "multiple_choice"
    }
    for name, group in loaded["groups"].items():
        if (members := [task.task_name for task in group.get_all_tasks()]) and set(members) <= set(choices):
            choices[name] = [item for member in members for item in choices[member]]
    answers = {
        name: [read_answer(task, sample) for sample in each_item(output["samples"][name])]
        for name, task in loaded["tasks"].items()
        if any(score.is_binary for score in tasks[name].scores.values())  # no other task's items can flip
    }
    protocol = {
        "bos": scored.bos_policy,
        "chat_template": request.chat_template,
        "items": {name: len({one.doc_id for one in task.instances}) for name, task in loaded["tasks"].items()},
    }
    scored_groups = {name: group for name, group in groups.items() if group.scores or name in choices}
    samples = Samples(tasks=scored_groups | tasks)
    return MeasurementResult(samples=samples, choices=choices, answers=answers, protocol=protocol)


def evaluate(scored: ScoredModel, request: TaskRequest, loader: DataLoader) -> tuple[Any, dict[str, Any]]:
    """The tasks as lm-eval loaded them, and its output with every item's answers."""
    loaded, scored.template_arguments = _load(request, loader), request.template_arguments
    options = {"limit": request.limit, "bootstrap_iters": 0, "confirm_run_unsafe_code": request.trust_remote_code}
    return loaded, evaluator.evaluate(scored, loaded, **options, **_chat_options(request))


def _load(request: TaskRequest, loader: DataLoader) -> Any:
    random.seed(_PYTHON_SEED)
    np.random.seed(_SEED)
    manager = TaskManager(include_defaults=False)
    for entry in request.entries:
        file = Path(entry.file) if entry.file else None
        manager.task_index[entry.name] = index_entry(entry.name, entry.kind, file, entry.members)
    with loading_through(loader.load):
        loaded = manager.load(dict(_CLOZE_CONFIG) if request.name == CLOZE else request.name)
    if not loaded["tasks"]:
        raise QbenchError("it has no tasks in it.")
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) and not request.trust_remote_code:
            raise QbenchError(f"{name} runs the code that the model writes. Pass --trust-remote-code to allow that.")
        loader.volatile |= name != CLOZE and (task.config.custom_dataset is not None or not loader.used)
        # As in lm-eval, a task that fixes its own count at 0 keeps it.
        own = task.get_config("num_fewshot")
        task.set_config("num_fewshot", own or 0 if request.fewshot is None or own == 0 else request.fewshot)
        task.set_fewshot_seed(_SEED)
    return loaded


def _fingerprint(task: Any) -> str:
    requests = [(one.doc, one.args, task.doc_to_target(one.doc)) for one in task.instances]
    return digest(json.dumps(requests, sort_keys=True, default=str))


def _scores(task: Any, logged: list[dict[str, Any]], output: dict[str, Any]) -> dict[str, TaskScore]:
    columns: dict[tuple[str, str], list[Any]] = {}
    for sample in logged:
        for metric in sample["metrics"]:
            columns.setdefault((metric, sample["filter"]), []).append(sample[metric])
    documents = len({sample["doc_id"] for sample in logged})
    scores = {}
    for (metric, filter_name), column in columns.items():
        aggregation = getattr(task.aggregation().get(metric), "__name__", "mean")
        value = output["results"][task.task_name][f"{metric},{filter_name}"]
        # A metric that leaves some documents out could leave out others in another cell, so it cannot be paired.
        score = _as_mean(_finite(value), column, aggregation if len(column) == documents else "")
        score.higher_is_better = task.higher_is_better().get(metric)
        scores[metric_name(metric, filter_name)] = score
    return scores


def _choices(task: Any, logged: list[dict[str, Any]]) -> list[list[float | None]]:
    """For each item, the log-likelihood of each choice."""
    items = [sample["resps"] for sample in each_item(logged)]
    # For this metric, each choice is asked a second time with no question before it.
    asked = 2 if "acc_mutual_info" in task.aggregation() else 1
    return [[_finite(replies[0][0]) for replies in item[: len(item) // asked]] for item in items]


def _as_mean(value: float | None, column: list[Any], aggregation: str) -> TaskScore:
    if value is None or aggregation not in _MEANS:
        return TaskScore(value=value)
    factor, link = _MEANS[aggregation]
    try:
        table = np.asarray(column, dtype=float).reshape(len(column), -1)
    except (TypeError, ValueError):
        return TaskScore(value=value)
    if table.shape[1] > 2 or not np.isfinite(table).all() or (table[:, 1:] <= 0).any():
        return TaskScore(value=value)
    weights = table[:, 1].tolist() if table.shape[1] == 2 else None
    return _verified(TaskScore(value=value, link=link, items=(factor * table[:, 0]).tolist(), weights=weights))


def _pool(members: list[TaskSamples], aggregates: dict[str, Any]) -> TaskSamples:
    scores = {}
    for key, value in aggregates.items():
        metric, comma, filter_name = key.rpartition(",")
        if not comma or metric.endswith("_stderr"):
            continue
        name = metric_name(metric, filter_name)
        parts = [member.scores[name] for member in members if name in member.scores]
        pooled = TaskScore(value=_finite(value), higher_is_better=parts[0].higher_is_better if parts else None)
        if parts and all(part.link == "identity" and part.weights is None for part in parts):
            pooled.link, pooled.items = "identity", [item for part in parts for item in part.items]
        scores[name] = _verified(pooled)
        if pooled.link is not None and scores[name].link is None:  # each task may count equally, whatever its size
            pooled.weights = [1 / len(part.items) for part in parts for _ in part.items]
            pooled.items = [item * weight for item, weight in zip(pooled.items, pooled.weights, strict=True)]
            scores[name] = _verified(pooled)
    return TaskSamples(fingerprint=digest([member.fingerprint for member in members]), scores=scores)


def _verified(score: TaskScore) -> TaskScore:
    """Keeps the items only if they give lm-eval's own figure; a group may weigh its tasks otherwise."""
    if score.link is not None and score.value is not None:
        mean = sum(score.items) / (len(score.items) if score.weights is None else sum(score.weights))
        if math.isclose(np.exp(mean) if score.link == "exp" else mean, score.value, rel_tol=1e-6, abs_tol=1e-12):
            return score
    return TaskScore(value=score.value, higher_is_better=score.higher_is_better)


def _finite(value: Any) -> float | None:
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None
