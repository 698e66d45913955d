"""Greedy decoding of a fixed number of tokens, by the model's own forward pass."""

import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from qbench.backends.torch.clocks import Clock, idle_clock
from qbench.backends.torch.decode import static_cache
from qbench.backends.torch.decode.compiling import CompiledStep, eager_layers
from qbench.backends.torch.kernel_log import rounds_activations
from qbench.compat.transformers import compiles_whole, has_plain_cache
from qbench.protocols.inputs import Round
from qbench.system.errors import ran_out
from qbench_quantizers.common.errors import QbenchError, first_line
from qbench_quantizers.layers.stored_dtypes import usual_dtype

_REMEDY = "Remove `compile = true` from [speed]."
_WIDEN = ' For float layers it may be enough to give the model `dtype = "float32"`.'
# As shares of the logits' norm. Reordered sums stay far below these, and a wrong mask or position far above.
_TOLERANCE, _HALF_TOLERANCE = 0.01, 0.15


class Generated(NamedTuple):
    tokens: Tensor  # [batch, 1 + steps]
    seconds: Round


class Loop(Protocol):
    name: str

    def run(self, ids: Tensor, steps: int) -> Generated:
        """Generates one token from the prompt and one for each step, and never stops at an end-of-text token."""


def eager_loop(model: Any) -> Loop:
    """The uncompiled loop. The architecture alone decides it, so a cell and its baseline get the same."""
    return StaticLoop(model) if takes_static_cache(model) else GenerateLoop(model)


def takes_static_cache(model: Any) -> bool:
    plain_inputs = type(model).prepare_inputs_for_generation is GenerationMixin.prepare_inputs_for_generation
    return bool(
        model.__module__.startswith("transformers.models.")
        and (plain_inputs or compiles_whole(model))
        and has_plain_cache(model)
        and {"cache", "past_key_values"} & inspect.signature(model.forward).parameters.keys()
        and static_cache.holds_only_keys_and_values(model.config)
    )


class _Ticker:
    """A streamer. `generate` hands it the prompt and then each token, on the CPU, so the device has finished."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.ticks: list[Any] = []

    def put(self, _: Tensor) -> None:
        self.ticks.append(self._clock.mark())

    def end(self) -> None:
        pass


class GenerateLoop:
    """transformers' `generate`, which knows every architecture's state."""

    name = "generate"

    def __init__(self, model: Any) -> None:
        self._model = model

    @torch.inference_mode()
    def run(self, ids: Tensor, steps: int) -> Generated:
        model, clock, forwards = self._model, idle_clock(ids.device), []
        ticker = _Ticker(clock)
        # The checkpoint's own settings would bring an end-of-text token, and perhaps sampling or beams.
        own_settings, model.generation_config = model.generation_config, GenerationConfig()
        try:
            with model.register_forward_pre_hook(lambda *_: forwards.append(clock.mark())):
                start = clock.mark()
                text = model.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=steps + 1,
                    do_sample=False,
                    use_cache=True,
                    streamer=ticker,
                )
        finally:
            model.generation_config = own_settings
        first, *rest = ticker.ticks[1:]
        if len(rest) != steps:
            raise RuntimeError(f"the model generated {len(rest)} tokens after its first, where {steps} were asked for")
        return Generated(text[:, ids.shape[1] :], _round(clock, start, forwards[0], first, rest[-1]))


class StaticLoop:
    """A forward pass and an argmax for each token, over a cache that is allocated once."""

    name = "static"

    def __init__(self, model: Any) -> None:
        self._model = model
        accepted = inspect.signature(model.forward).parameters
        self._cache_keyword = "cache" if "cache" in accepted else "past_key_values"
        self._takes_positions = "position_ids" in accepted
        self._options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in accepted else {})

    @torch.inference_mode()
    def run(self, ids: Tensor, steps: int) -> Generated:
        clock = idle_clock(ids.device)
        start = clock.mark()
        cache = self._empty_cache(ids.shape[1] + steps)
        forward = clock.mark()
        tokens = [greedy(self._logits(ids, cache))]
        tokens[0].cpu()  # waits for the device
        first = clock.mark()
        step = self._stepper(tokens[0], cache)
        for _ in range(steps):
            tokens.append(step(tokens[-1]))
        tokens[-1].cpu()
        last = clock.mark()
        return Generated(torch.cat(tokens, 1), _round(clock, start, forward, first, last))

    def each_logits(self, ids: Tensor, steps: int) -> Iterator[Tensor]:
        """The [batch, vocabulary] logits from which the eager loop chooses each token."""
        cache = self._empty_cache(ids.shape[1] + steps)
        for _ in range(1 + steps):
            yield (logits := self._logits(ids, cache))
            ids = greedy(logits)

    def _logits(self, ids: Tensor, cache: Any, **inputs: Tensor) -> Tensor:
        logits: Tensor = self._model(input_ids=ids, **{self._cache_keyword: cache}, **self._options, **inputs).logits
        return logits[:, -1]

    def _empty_cache(self, length: int) -> Any:
        return static_cache.filling_cache(self._model.config, length)

    def _stepper(self, first: Tensor, cache: Any) -> Callable[[Tensor], Tensor]:
        return lambda token: greedy(self._logits(token, cache))


class FixedLoop(StaticLoop):
    """A step whose shapes and addresses never change, for prompts of the shape of `ids` and at most `steps` steps."""

    _replay: Callable[[], Tensor]  # does what `_step` does, faster

    def __init__(self, model: Any, ids: Tensor, steps: int, sharing: "FixedLoop | None" = None) -> None:
        super().__init__(model)
        self._length = ids.shape[1] + steps
        if sharing is None:
            self._cache: Any = static_cache.filling_cache(model.config, self._length, whole=True)
            self._token: Tensor = greedy(self._logits(ids, self._cache))
            self._position: Tensor = torch.tensor(ids.shape[1], device=ids.device)
        else:
            self._cache, self._token, self._position = sharing._cache, sharing._token, sharing._position
        self._fixed = static_cache.fixed_cache(self._cache, self._position)

    def _step(self) -> Tensor:
        logits = self._step_logits()
        self._token.copy_(greedy(logits))
        self._position.add_(1)
        return logits

    def _step_logits(self) -> Tensor:
        # Left to make these itself, a model may size them by the position, which the graph cannot read.
        inputs = {"attention_mask": self._token.new_ones(len(self._token), self._length)}
        if self._takes_positions:
            inputs["position_ids"] = self._position.expand_as(self._token)
        return self._logits(self._token, self._fixed, **inputs)

    def _rewind_to(self, ids: Tensor) -> None:
        """Leaves the state as it is before the first step after this prompt."""
        cache = self._empty_cache(self._length)
        self._stepper(greedy(self._logits(ids, cache)), cache)

    def _empty_cache(self, length: int) -> Any:
        if length > self._length:
            raise ValueError(f"the step was prepared for {self._length} positions, not {length}")
        static_cache.rewind(self._cache)
        return self._cache

    def _stepper(self, first: Tensor, cache: Any) -> Callable[[Tensor], Tensor]:
        self._token.copy_(first)
        self._position.fill_(cache.get_seq_length())

        def step(_: Tensor) -> Tensor:
            self._replay()
            return self._token.clone()

        return step


class CompiledLoop(FixedLoop):
    """An eager prefill and a compiled step."""

    name = "compiled"

    @torch.inference_mode()
    def __init__(self, model: Any, ids: Tensor, steps: int, backend: str = "inductor") -> None:
        if not takes_static_cache(model):
            raise QbenchError(
                f'speed.compile: "{model.config.model_type}" cannot decode over a static cache, which compiling needs. '
                + _REMEDY
            )
        super().__init__(model, ids, steps)
        with eager_layers(model):
            self._compile(model, backend)

    def _compile(self, model: Any, backend: str) -> None:
        expected = self._logits(self._token, self._cache).float()
        start = time.perf_counter()
        try:
            self._replay = self.replay = CompiledStep(self._step, backend)
        except Exception as error:  # dynamo, inductor and the C++ compiler each have their own
            if ran_out(error):
                raise
            cause = first_line(getattr(error, "inner_exception", error))
            wide = _WIDEN if usual_dtype(model) else ""
            raise QbenchError(f"speed.compile: the decode step cannot be compiled: {cause}. {_REMEDY}{wide}") from None
        self.compile_seconds = time.perf_counter() - start
        difference = self.replay.first_result.float() - expected
        if expected.isfinite().all() and not difference.norm() <= tolerance(model) * expected.norm():
            raise QbenchError(f"speed.compile: the compiled step's logits differ from the model's own. {_REMEDY}")


def tolerance(model: Any) -> float:
    return _TOLERANCE if model.dtype.itemsize >= 4 and not rounds_activations(model) else _HALF_TOLERANCE


def greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1, keepdim=True)


def _round(clock: Clock, start: Any, forward: Any, first: Any, last: Any) -> Round:
    return Round(clock.between(start, first), clock.between(forward, first), clock.between(first, last))
