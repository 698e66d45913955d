"""Times one prefill, and the decode steps that follow it."""

from typing import Any

import torch

from qbench.backends.torch.clocks import idle_clock
from qbench.backends.torch.decode import energy
from qbench.backends.torch.decode.graph_loop import CannotCaptureError, FusedLoop, GraphLoop
from qbench.backends.torch.decode.loops import CompiledLoop, Loop, eager_loop
from qbench.backends.torch.decode.traffic import weight_bytes_per_step
from qbench.backends.torch.loading.placement import is_spread
from qbench.protocols.inputs import Round, TimingSetup
from qbench.store.suite_schema import Speed
from qbench_kernels import gpu

_WATCHED_STEPS = 4


def time_generation(model: Any, speed: Speed, batch: int, steps: int) -> Round:
    """Times one round. The first call for a shape compiles and captures, untimed; do not change the model after."""
    # Kept on the model, to go when it does. A baseline that serves several cells compiles only for the first.
    prepared: dict[object, tuple[Loop, TimingSetup]] = vars(model).setdefault("_qbench_loops", {})
    ids = _prompt(model, speed, batch)
    key = batch, speed.prompt, speed.generate, speed.compile, speed.cuda_graph, speed.fused_step
    if key not in prepared:
        prepared[key] = _prepare(model, speed, ids)
    loop, setup = prepared[key]
    return loop.run(ids, steps).seconds._replace(setup=setup)


def forget_loops(model: Any) -> None:
    """Frees the caches and graphs that timing has kept."""
    vars(model).pop("_qbench_loops", None)


def generate_eagerly(model: Any, speed: Speed, batch: int, steps: int | None = None) -> None:
    """Generates once, for peak memory. It never compiles: the compiler stays resident, and can outweigh a model."""
    eager_loop(model).run(_prompt(model, speed, batch), steps or speed.generate)


def prompt_ids(config: Any, speed: Speed, batch: int) -> torch.Tensor:
    vocabulary, seeded = config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    return torch.randint(vocabulary, (batch, speed.prompt), generator=seeded)


def _prompt(model: Any, speed: Speed, batch: int) -> torch.Tensor:
    return prompt_ids(model.config, speed, batch).to(model.device)


def _prepare(model: Any, speed: Speed, ids: torch.Tensor) -> tuple[Loop, TimingSetup]:
    eager = eager_loop(model)
    if ids.is_cuda:
        eager.run(ids, 1)  # kernels are compiled, checked and tuned here, with nothing watching their calls
    step_bytes = weight_bytes_per_step(model, lambda: eager.run(ids, min(speed.generate, _WATCHED_STEPS)))
    compiled = CompiledLoop(model, ids, speed.generate) if speed.compile else None
    loop: Loop = compiled or eager
    uncaptured = unfused = joules = None
    if ids.is_cuda and speed.cuda_graph and is_spread(model):
        uncaptured = "it is not all on one GPU"
    elif ids.is_cuda and speed.cuda_graph:
        fused = speed.fused_step and not compiled and gpu.serves(ids.device)
        try:
            loop = (FusedLoop if fused else GraphLoop)(model, ids, speed.generate, compiled)
        except CannotCaptureError as error:
            unfused, uncaptured = (str(error), None) if fused else (None, str(error))
    if ids.is_cuda and not (uncaptured or unfused or is_spread(model)):
        joules = energy.joules_per_call(ids.device, lambda: loop.run(ids, speed.generate))
    return loop, TimingSetup(
        loop.name,
        step_bytes,
        compiled.compile_seconds if compiled else None,
        idle_clock(ids.device).name,
        uncaptured,
        unfused=unfused,
        joules_per_token=None if joules is None else joules / (len(ids) * (1 + speed.generate)),
    )
