"""Generates replies to many prompts at once, each as `model.generate` would give it alone.

A prompt is read alone, so no padding passes through a layer. Its keys and values then join a batch, padded on the left
and masked, which decodes one token for every row in a pass. A finished row leaves, and the next prompt takes its place.
"""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer, StoppingCriteria, StoppingCriteriaList
from transformers.generation import GenerationMode

from qbench.backends.torch.kernel_log import scales_across_tokens
from qbench.backends.torch.scoring.continuations import LogitsModel
from qbench.backends.torch.scoring.logits import differ_only_by_rounding, logits_at, next_logits, uniform_rope_length
from qbench.system.errors import NotFiniteError, ran_out
from qbench.workers.calls import Progress
from qbench_quantizers.activations.attaching import disable_quantization
from qbench_quantizers.activations.places import is_quantizer

# Only `limit_cache` follows the memory that happens to be free: a batch's size moves the last bits of its logits.
_CPU_ROWS, _GPU_ROWS = 32, 128
_CPU_CACHE_BYTES = 1 << 30
_GPU_CACHE_SHARE = 0.2  # of what the weights leave. Two caches exist while rows change
_LIMIT = "_qbench_cache_bytes"
_TRIAL_LENGTHS = (24, 3)

Until = Callable[[list[int]], bool]  # whether a reply that holds these tokens is complete
_States = list[tuple[torch.Tensor, torch.Tensor]]  # each layer's keys and values, [heads, tokens, width]


@torch.inference_mode()
def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    settings: Mapping[str, Any] | None = None,
    seeds: Sequence[int] | None = None,
    until: Until | None = None,
    progress: Progress = lambda _: None,
) -> list[list[int]]:
    """Each prompt's reply, with the token that ended it. Raises NotFiniteError on NaN logits.

    `settings` are `model.generate`'s, such as `do_sample`, `temperature` and `eos_token_id`, and override the model's
    generation config. A sampled prompt draws from its own seed alone, which by default is its index.
    """
    rows = [
        _Row(list(prompt), seed, max_new_tokens, settings or {}, until)
        for prompt, seed in zip(prompts, range(len(prompts)) if seeds is None else seeds, strict=True)
    ]
    # Beyond this length, a row's rope would depend on the longest row beside it.
    longest = uniform_rope_length(model.config) - max_new_tokens
    together = sorted((row for row in rows if len(row.prompt) <= longest), key=lambda row: -len(row.prompt))
    if len(together) < 2 or not _can_batch(model, together):
        together = []

    def finished() -> Iterator[_Row]:
        yield from _decode_together(model, deque(together))
        yield from (_decode_alone(model, row) for row in rows if not row.reply)

    for count, _ in enumerate(finished(), 1):
        progress(count / len(rows))
    return [row.reply for row in rows]


@dataclass(eq=False)
class _Row:
    prompt: list[int]
    seed: int
    room: int
    settings: Mapping[str, Any]
    until: Until | None
    reply: list[int] = field(default_factory=list)

    def arguments(self, model: Any) -> dict[str, Any]:
        """What `model.generate` takes to answer this prompt alone."""
        ids = torch.tensor([self.prompt], device=model.device)
        # A causal model's output starts with the prompt, and an encoder-decoder's with one token of its own.
        given = 1 if model.config.is_encoder_decoder else len(self.prompt)
        return {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "stopping_criteria": StoppingCriteriaList([_Complete(self.until, given)] if self.until else []),
            "max_length": given + self.room,
            "max_new_tokens": None,
            "use_cache": True,
            **self.settings,
        }


class _Complete(StoppingCriteria):  # type: ignore[misc]
    def __init__(self, until: Until, given: int) -> None:
        self._until, self._given = until, given

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        return torch.tensor([self._until(ids) for ids in input_ids[:, self._given :].tolist()], device=input_ids.device)


def _decode_alone(model: Any, row: _Row) -> _Row:
    torch.manual_seed(row.seed)
    with model.register_forward_hook(lambda _model, _args, output: _refuse_nan(output.logits[:, -1])):
        output = model.generate(**row.arguments(model))
    row.reply = output[0, 1 if model.config.is_encoder_decoder else len(row.prompt) :].tolist()
    return row


def _refuse_nan(logits: torch.Tensor) -> None:
    if logits.isnan().any():
        raise NotFiniteError("the logits are NaN while generating")


class _Chooser:
    """Picks one row's tokens. Its logits processors and stopping criteria see that row alone, with no padding."""

    def __init__(self, model: Any, row: _Row) -> None:
        def keep(
            _: Any, ids: torch.Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **__: Any
        ) -> None:
            self._ids, self._process, self._stop = ids, logits_processor, stopping_criteria
            self.mode = generation_config.get_generation_mode()

        # transformers settles the settings, and hands them to `keep` in place of its own loop.
        model.generate(**row.arguments(model) | {"use_cache": False}, custom_generate=keep)
        self.row, self._random = row, torch.Generator(model.device).manual_seed(row.seed)

    def goes_on(self, logits: torch.Tensor) -> bool:
        """Adds a token to the reply, from [vocabulary] logits. False if it is the last."""
        scores = self._process(self._ids, logits[None].to(self._ids.device, torch.float32, copy=True))
        if self.mode == GenerationMode.SAMPLE:
            token = torch.multinomial(scores.softmax(1), 1, generator=self._random)
        else:
            token = scores.argmax(1, keepdim=True)
        self._ids = torch.cat([self._ids, token], 1)
        self.row.reply.append(int(token))
        return not self._stop(self._ids, None)


def _decode_together(model: Any, waiting: deque[_Row]) -> Iterator[_Row]:
    """Yields each row as it finishes. They come longest first, so that rows of a like length meet."""
    live: dict[_Chooser, _States] = {}
    while waiting or live:
        while waiting and _has_room(model, live):
            chooser = _Chooser(model, waiting.popleft())
            logits, states = _read(model, chooser.row.prompt)
            _refuse_nan(logits)
            if chooser.goes_on(logits):
                live[chooser] = states
            else:
                yield chooser.row
        if not live:
            continue
        choosers, batch = list(live), _Batch(model, list(live.values()), next(iter(live)).row.room)
        live.clear()  # frees the last batch
        going = [True]
        while all(going):
            _refuse_nan(logits := batch.step([one.row.reply[-1] for one in choosers]))
            going = [one.goes_on(own) for one, own in zip(choosers, logits, strict=True)]
        live = {one: batch.states(number) for number, one in enumerate(choosers) if going[number]}
        yield from (one.row for one in choosers if one not in live)


def limit_cache(model: Any, nbytes: int) -> None:
    """Has the model answer fewer prompts at once, where their keys and values would take more than this."""
    vars(model)[_LIMIT] = nbytes


def _has_room(model: Any, live: dict[_Chooser, _States]) -> bool:
    """Whether one more row fits, if each grows as long as the longest may."""
    if not live:
        return True
    rows, budget = _CPU_ROWS, float(_CPU_CACHE_BYTES)
    if model.device.type == "cuda":
        left = torch.cuda.get_device_properties(model.device).total_memory - model.get_memory_footprint()
        rows, budget = _GPU_ROWS, max(budget, _GPU_CACHE_SHARE * left)
    budget = min(budget, vars(model).get(_LIMIT, budget))
    token_bytes = sum(part[:, 0].nbytes for layer in next(iter(live.values())) for part in layer)
    tokens = max(len(one.row.prompt) + len(one.row.reply) + one.row.room for one in live)
    return len(live) < rows and (len(live) + 1) * tokens * token_bytes <= budget


def _read(model: Any, prompt: list[int]) -> tuple[torch.Tensor, _States]:
    """The [vocabulary] logits after a prompt, and what it leaves in the cache."""
    ids, cache = torch.tensor([prompt], device=model.device), DynamicCache()
    last = torch.arange(len(prompt), device=ids.device)[None] == len(prompt) - 1
    logits = logits_at(model, ids, last, use_cache=True, **{_cache_argument(model): cache})[0]
    if {layer.keys.shape[-2] for layer in cache.layers} != {len(prompt)}:
        raise ValueError("a layer does not cache every token")
    return logits, [(layer.keys[0], layer.values[0]) for layer in cache.layers]


def _cache_argument(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class _Batch:
    """Rows of different lengths in one cache, aligned at their last token."""

    def __init__(self, model: Any, rows: list[_States], room: int) -> None:
        self._model, self._cache = model, DynamicCache()
        self._lengths = [states[0][0].shape[1] for states in rows]
        self._cache.layers = [_Layer(layer, room) for layer in zip(*rows, strict=True)]
        self._inputs = {_cache_argument(model): self._cache, "use_cache": True}
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters

    def step(self, tokens: list[int]) -> torch.Tensor:
        """The [rows, vocabulary] logits after one more token in each row."""
        ids, lengths = (torch.tensor(part, device=self._model.device)[:, None] for part in (tokens, self._lengths))
        width = max(self._lengths)
        mask = torch.arange(width + 1, device=ids.device) >= width - lengths
        positions = {"position_ids": lengths} if self._takes_positions else {}
        output = self._model(input_ids=ids, attention_mask=mask.long(), **positions, **self._inputs)
        self._lengths = [length + 1 for length in self._lengths]
        logits: torch.Tensor = output.logits[:, -1]
        return logits

    def states(self, row: int) -> _States:
        own = slice(-self._lengths[row], None)
        return [(layer.keys[row, :, own], layer.values[row, :, own]) for layer in self._cache.layers]


class _Layer(DynamicLayer):  # type: ignore[misc]
    """One layer's keys and values, with room to grow. transformers' own layer is copied whole for every token."""

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, rows: Sequence[tuple[torch.Tensor, torch.Tensor]], room: int) -> None:
        super().__init__()
        width = max(keys.shape[1] for keys, _ in rows)
        self._buffers = [_left_padded(parts, width, room) for parts in zip(*rows, strict=True)]
        self.lazy_initialization(*self._buffers)
        self.keys, self.values = (buffer[:, :, :width] for buffer in self._buffers)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        width = self.keys.shape[2] + 1
        if width > self._buffers[0].shape[2]:  # a task's own `max_length` may allow more than the room
            self._buffers = [torch.cat([buffer, torch.empty_like(buffer)], 2) for buffer in self._buffers]
        self.keys, self.values = (buffer[:, :, :width] for buffer in self._buffers)
        self.keys[:, :, -1:], self.values[:, :, -1:] = keys, values
        return self.keys, self.values


def _left_padded(rows: Sequence[torch.Tensor], width: int, room: int) -> torch.Tensor:
    """[rows, heads, width + room, size]. The padding repeats a row's first token, so it widens no range."""
    heads, _, size = rows[0].shape
    buffer = rows[0].new_empty(len(rows), heads, width + room, size)
    for own, row in zip(buffer, rows, strict=True):
        start = width - row.shape[1]
        own[:, :start], own[:, start:width] = row[:, :1], row
    return buffer


def _can_batch(model: Any, rows: list[_Row]) -> bool:
    """Whether these settings and this model allow batches. A model may ignore masks, positions or the cache."""
    if isinstance(model, LogitsModel) or model.config.is_encoder_decoder or scales_across_tokens(model):
        return False
    # Distinct tokens, since a run of one token looks the same under any mask.
    tokens = list(dict.fromkeys(token for row in rows for token in row.prompt)) * max(_TRIAL_LENGTHS)
    trials = [tokens[:length] for length in _TRIAL_LENGTHS]
    try:
        if _Chooser(model, rows[0]).mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            return False
        # Rounded activations would turn a difference in a sum's last bit into a whole step.
        with disable_quantization(model, weights=False) if any(map(is_quantizer, model.modules())) else nullcontext():
            batch = _Batch(model, [_read(model, ids[:-1])[1] for ids in trials], 1)
            pairs = zip(trials, batch.step([ids[-1] for ids in trials]), strict=True)
            return all(differ_only_by_rounding(next_logits(model, ids), own, model.dtype) for ids, own in pairs)
    except Exception as error:  # a model that wants another cache can fail in any way
        if ran_out(error):
            raise
        return False
