"""Seeded synthetic results, shaped like a run of the LLM suite. No figure here is a measurement."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from qbench.stats import metrics
from qbench.store.results import BASELINE, Cell, Metric, Results
from qbench.store.samples import (
    MemorySamples,
    PlanRow,
    Samples,
    SpeedSamples,
    TaskSamples,
    TaskScore,
    Timings,
    WindowSamples,
)

AWKWARD_NAMES = [
    "<script>alert(1)</script>",
    "a|b",
    "=1+1",
    "[red]",
    "*x*",
    "$x$",
    "two\nlines",
    "\x1b[31mescape",
    "_x_ `y` &amp; ~~z~~ \\",
    '"><img src=x>',
    "[link](target)",
    "-1+2",
    "量子化",
]
REMEDY = "its data could not be reached. Pass --data-dir with a copy of allenai/ai2_arc."

_BITS = {"int8": 8.05, "fp8": 8.05, "mxfp4": 4.25, "q4_k": 4.5, "q5_0": 5.5, "q6_k": 6.5625, "q8_0": 8.5}
_ERROR = {"int8": 0.009, "fp8": 0.026, "mxfp4": 0.117, "q4_k": 0.072, "q5_0": 0.044, "q6_k": 0.018, "q8_0": 0.005}
_FALLBACKS = {"q4_k": "q5_0", "q6_k": "q8_0"}


@dataclass(frozen=True)
class Recipe:
    """The true values that a scheme's samples are drawn around."""

    name: str
    format: str | None = "int8"
    kl: float = 0.01
    speedup: float = 1.5
    head: str | None = None
    lost: float = 0.0  # the share of the baseline's right answers that go wrong


@dataclass(frozen=True)
class Shape:
    name: str = "tiny"
    layers: int = 2
    width: int = 256
    hidden: int = 512
    vocabulary: int = 1000
    checkpoint_dtype: str = "float32"


FLOAT = Recipe(BASELINE, None, 0.0, 1.0)
RECIPES = [
    Recipe("int8", "int8", 0.005, 1.45, lost=0.01),
    Recipe("q4_k_m", "q4_k", 0.07, 1.9, "q6_k", 0.04),
    Recipe("fp8", "fp8", 0.017, 1.42, lost=0.02),
    Recipe("mxfp4", "mxfp4", 0.48, 1.55, lost=0.25),
    Recipe("mxfp4-int8-head", "mxfp4", 0.485, 2.05, "int8", 0.25),
]
SMOL = Shape("SmolLM2-135M", 30, 576, 1536, 49152, "bfloat16")
GPT2 = Shape("gpt2", 12, 768, 3072, 50257)


def _random(*words: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32("/".join(words).encode()))


def sample_plan(shape: Shape, recipe: Recipe) -> list[PlanRow]:
    random = _random(shape.name, str(recipe.format))

    def row(name: str, size: list[int], role: str, layer: int | None, requested: str | None) -> PlanRow:
        numel = math.prod(size)
        stored = _FALLBACKS.get(requested, requested) if size[-1] % 256 else requested
        reason = f"{size[-1]} is no multiple of 256" if stored != requested else "the scheme's weights"
        error = _ERROR[stored] * random.lognormal(0.2 * (layer == 0), 0.08) if stored else None
        return PlanRow(
            name=name,
            aliases=["lm_head.weight"] if role == "head" else [],
            shape=size,
            numel=numel,
            role=role,
            layer=layer,
            format=stored,
            requested=requested,
            dtype="float32",
            nbytes=int(numel * _BITS.get(stored, 32) / 8),
            reason=reason if stored else f"a {role} stays float",
            squared_error=numel * 0.01 * error**2 if stored else None,
            squared_weight=numel * 0.01 if stored else None,
        )

    width, hidden, rows = shape.width, shape.hidden, []
    for layer in range(shape.layers):
        sizes = {
            **{f"self_attn.{name}_proj": [width, width] for name in "qo"},
            **{f"self_attn.{name}_proj": [width // 3, width] for name in "kv"},
            **{f"mlp.{name}_proj": [hidden, width] for name in ("gate", "up")},
            "mlp.down_proj": [width, hidden],
        }
        prefix = f"model.layers.{layer}"
        rows += [row(f"{prefix}.{name}.weight", size, "matmul", layer, recipe.format) for name, size in sizes.items()]
        for name in ("input", "post_attention"):
            rows.append(row(f"{prefix}.{name}_layernorm.weight", [width], "norm", layer, None))
    return [row("model.embed_tokens.weight", [shape.vocabulary, width], "head", None, recipe.head), *rows]


def _windows(shape: Shape, recipe: Recipe, count: int) -> WindowSamples:
    shared, own = _random(shape.name, "text"), _random(shape.name, recipe.name, "text")
    kl = recipe.kl * shared.lognormal(0, 0.2, count) * own.lognormal(0, 0.05, count)
    return WindowSamples(
        fingerprint="5d41402abc4b2a76",
        positions=[511] * count,
        kl=kl.tolist(),
        nll=(shared.normal(3.1, 0.2, count) + kl).tolist(),
        top1=np.clip(1 - 0.5 * np.sqrt(kl), 0, 1).tolist(),
        kl_p99=9 * recipe.kl,
    )


def _task(shape: Shape, recipe: Recipe, name: str) -> TaskSamples:
    shared, own = _random(shape.name, name), _random(shape.name, recipe.name, name)
    scores = {}
    for metric in ("acc", "acc_norm") if name == "arc_easy" else ("acc",):
        right, luck = shared.random(250) < 0.45, own.random(250)
        items = np.where(right, luck >= recipe.lost, luck < min(recipe.lost, 0.03)).astype(float)
        scores[metric] = TaskScore(value=items.mean(), higher_is_better=True, link="identity", items=items.tolist())
    return TaskSamples(fingerprint=name, scores=scores)


def _speed(shape: Shape, recipe: Recipe, batch: int, rounds: int) -> SpeedSamples:
    random = _random(shape.name, recipe.name, f"batch {batch}")

    def timings(speedup: float) -> Timings:
        prefill = 0.4 * batch / speedup**-0.1 * random.lognormal(0, 0.03, rounds)
        decode = 1.2 * batch**0.3 / speedup * random.lognormal(0, 0.03, rounds)
        return Timings(first_token=(prefill * 1.02).tolist(), prefill=prefill.tolist(), decode=decode.tolist())

    own, other = timings(recipe.speedup), None if recipe.name == BASELINE else timings(1.0)
    return SpeedSamples(batch=batch, prompt=128, generate=32, machine="one machine", cell=own, baseline=other)


def sample_cells(
    recipes: list[Recipe],
    shape: Shape | None = None,
    *,
    windows: int = 8,
    tasks: tuple[str, ...] = ("builtin_cloze", "arc_easy"),
    batches: tuple[int, ...] = (1,),
    rounds: int = 7,
) -> list[Cell]:
    """The baseline and a cell for each recipe. No windows, tasks or batches leaves that measurement out."""
    shape, cells = shape or Shape(), []
    for recipe in [FLOAT, *recipes]:
        plan = sample_plan(shape, recipe)
        figures = metrics.weight_metrics(plan, 1.4 if recipe.format else 0.0)
        samples = Samples(
            fidelity=_windows(shape, recipe, windows) if windows else None,
            tasks={name: _task(shape, recipe, name) for name in tasks},
            speed=[_speed(shape, recipe, batch, rounds) for batch in batches],
        )
        reference = cells[0].samples if cells else samples
        protocol = {"model": {"path": f"org/{shape.name}", "revision": None}, "scheme": {"weights": recipe.format}}
        if samples.fidelity:
            figures |= metrics.fidelity_metrics(samples.fidelity, reference.fidelity)
            protocol["fidelity"] = {"text": "builtin:python-docs", "context": 512, "windows": windows}
        for name, task in samples.tasks.items():
            figures |= metrics.task_metrics(name, task, reference.tasks[name])
            protocol["tasks"] = {"names": list(tasks), "limit": 250, "items": dict.fromkeys(tasks, 250)}
        figures |= metrics.speed_metrics(samples.speed, not cells)
        if batches:
            peaks = [figures["weight_bytes"].value + 420_000_000 + 9_000_000 * batch for batch in batches]
            samples.memory = MemorySamples(machine="one machine", batch=batches, peak_bytes=peaks, idle_bytes=1)
            figures |= metrics.memory_metrics(samples.memory)
            protocol["speed"] = {"batch": list(batches), "prompt": 128, "generate": 32, "rounds": rounds}
        cells.append(
            Cell(
                id=f"{shape.name}::{recipe.name}",
                model=shape.name,
                scheme=recipe.name,
                status="passed",
                metrics=figures,
                dtype="float32",
                checkpoint_dtype=shape.checkpoint_dtype,
                checkpoint_bytes=sum(row.numel for row in plan) * (4 if shape.checkpoint_dtype == "float32" else 2),
                head=plan[0].format or "float32",
                kernels={row.format: "fused avx512" for row in plan if row.format},
                protocol=protocol,
                plan=plan,
                samples=samples,
            )
        )
    return cells


def results_of(cells: list[Cell], **fields: object) -> Results:
    environment = {
        "qbench": "0.1.0",
        "python": "3.11.2",
        "cpu": "Example CPU @ 2.0GHz",
        "threads": 2,
        "memory_bytes": 16_000_000_000,
        "device": "cpu",
        "kernels": "avx512",
        "packages": {"torch": "2.13.0", "transformers": "5.27.0"},
    }
    defaults = {"suite": "llm", "created": "2026-01-02T03:04:05Z", "environment": environment}
    return Results(cells=cells, **(defaults | fields))


def sample_results() -> Results:
    """Two models and six cells each, all passed."""
    return results_of(sample_cells(RECIPES, GPT2) + sample_cells(RECIPES, SMOL))


def troubled_results() -> Results:
    """A run with a failed cell, a crashed one, a pending one, a skipped task and no compiled core."""
    cells = sample_cells(RECIPES, SMOL, tasks=("builtin_cloze",), batches=(1, 8))
    for cell in cells:
        cell.metrics |= {key: Metric(value=None, reason=REMEDY) for key in ("arc_easy.acc", "arc_easy.flips")}
        cell.kernels = dict.fromkeys(cell.kernels, "torch reference")
        cell.notices = ["the text holds fewer tokens than asked for"]
    cells[2].status, cells[2].reason = "failed", "kl is 0.07, above the gate's 0.05"
    cells[3] = Cell(id=cells[3].id, model=SMOL.name, scheme="fp8", status="error", reason="killed for memory")
    results = results_of(cells, pending=["gpt2::baseline", "gpt2::int8"])
    results.environment["kernels"] = "torch reference (no compiled core)"
    return results


def crowded_results(models: int = 1, schemes: int = 20, shape: Shape = SMOL) -> Results:
    """Many schemes, several of them at nearly the same point."""
    recipes = [Recipe(**vars(RECIPES[i % 5]) | {"name": f"{RECIPES[i % 5].name}-{i}"}) for i in range(schemes)]
    shapes = [Shape(**vars(shape) | {"name": f"model-{index}"}) for index in range(models)]
    return results_of([cell for own in shapes for cell in sample_cells(recipes, own)])


def awkward_results() -> Results:
    """Each awkward name as a scheme, and some as a model, task, reason, notice and setting."""
    recipes = [Recipe(name, kl=0.01 * (1 + index)) for index, name in enumerate(AWKWARD_NAMES)]
    everything = " ".join(AWKWARD_NAMES)
    cells = sample_cells(recipes, Shape(AWKWARD_NAMES[0]), tasks=("=a|<b>",))
    cells[1].notices, cells[1].head, cells[1].protocol["model"] = [everything], "<i>|", {"<u>": everything}
    cells.append(Cell(id="=x::<b>", model="=x\n# y", scheme="<b>", status="error", reason=everything))
    return results_of(cells, suite="</title><b>", created="1. <b>", environment={"<b>": everything}, pending=["@a::+b"])
