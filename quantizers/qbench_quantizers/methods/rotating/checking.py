"""Keeps the guesses about a model's structure under which random changes leave its outputs as they were."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from qbench_quantizers.layers.blocks import blocks_of, find_stacks
from qbench_quantizers.methods.calibration import Batch, run_batch
from qbench_quantizers.methods.rotating.changes import Changes
from qbench_quantizers.methods.rotating.fixed import stream_rotation
from qbench_quantizers.methods.rotating.structure import Heads, Hidden, Norm, Stream, Structure, guess_structure
from qbench_quantizers.methods.stages import agree, tensors_in

TOLERANCE = 3e-4  # of the outputs' norm, in float32
_PAST_CLAMPS = 4096.0  # a factor that makes values run into any clamp

_Place = TypeVar("_Place", Norm, Heads, Hidden)


class Checker:
    """Runs a model in float32 on one batch, as if changes had been made. The model stays as it is."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self._model, self._batch = model, batch
        self._expected = self._outputs(Changes())
        self._random = torch.Generator().manual_seed(0)

    @property
    def is_finite(self) -> bool:
        return all(one.isfinite().all() for one in self._expected)

    def holds(self, changes: Changes) -> bool:
        return agree(self._outputs(changes), self._expected, TOLERANCE)

    def structure(self) -> Structure:
        guesses, refused = guess_structure(self._model, self._batch), list[str]()
        norms = self._sound(guesses.norms, self._try_norm, refused)
        heads = self._sound(guesses.heads, self._try_heads, refused)
        hidden = self._sound(guesses.hidden, self._try_hidden, refused)
        notices = [
            f"{len(refused)} places, such as {name}, are not rotated or scaled, as the model's outputs would change"
            for name in refused[:1]
        ]
        if cause := self._obstacle(guesses.stream, norms):
            notices.append(f"the residual stream is not rotated: {cause}")
        return Structure(norms, heads, hidden, None if cause else guesses.stream, notices)

    def _sound(
        self, places: Iterable[Sequence[_Place]], change: Callable[[Changes, _Place], None], refused: list[str]
    ) -> list[_Place]:
        """Tries the like places of all layers together, in each of their ways."""
        kinds: dict[tuple[str, int], list[Sequence[_Place]]] = defaultdict(list)
        for ways in places:
            kinds[re.sub(r"\.\d+\.", ".", ways[0].name), len(ways)].append(ways)
        sound: list[_Place] = []
        for kind in kinds.values():
            for way in zip(*kind, strict=True):
                changes = Changes()
                for place in way:
                    change(changes, place)
                if self.holds(changes):
                    sound += way
                    break
            else:
                refused += [ways[0].name for ways in kind]
        return sound

    def _obstacle(self, stream: Stream | None, norms: Sequence[Norm]) -> str | None:
        """Why the stream cannot be rotated, if it cannot."""
        if stream is None:
            return "not all the weights that use it are known"
        if (last := stream.tied_norm) and (last.gain != last.gain[0]).any():
            return "the head is tied to the embedding, which only the option untie changes"
        changes, gains = Changes(), {one: torch.ones_like(one.gain) for one in norms if one in stream.norms}
        changes.stream(stream, stream_rotation(stream), gains)
        return None if self.holds(changes) else "the model's outputs would change"

    def _try_norm(self, changes: Changes, norm: Norm) -> None:
        changes.norm(norm, _PAST_CLAMPS * self._factors(norm.gain.shape, norm.weight))

    def _try_heads(self, changes: Changes, heads: Heads) -> None:
        count, size = heads.rows.shape
        turns = torch.linalg.qr(torch.randn(count, size, size, generator=self._random)).Q
        changes.heads(heads, _PAST_CLAMPS * turns.to(heads.rows.device))

    def _try_hidden(self, changes: Changes, hidden: Hidden) -> None:
        factors = self._factors((*hidden.output.shape[:-2], hidden.output.shape[-1]), hidden.output.parameter)
        changes.hidden(hidden, factors / _PAST_CLAMPS if hidden.scales else factors.argsort())

    def _factors(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return (1 + 3 * torch.rand(*shape, generator=self._random)).to(like.device)

    def _outputs(self, changes: Changes) -> list[Tensor]:
        """Only one block at a time has its new values, so a check takes little memory."""
        model, split = self._model, blocks_of(self._model)
        holders = {one for one in model.modules() if one._parameters}
        blocks = [*split.stacked, *split.others] if split else [one for it in find_stacks(model, holders) for one in it]
        inside = {parameter for block in blocks for parameter in block.parameters()}
        with ExitStack() as stack:
            current = stack.enter_context(ExitStack())

            def enter(block: nn.Module, *_: object) -> None:
                current.enter_context(_changed(block.parameters(), changes))

            stack.enter_context(_changed((one for one in model.parameters() if one not in inside), changes))
            for block in blocks:
                stack.enter_context(block.register_forward_pre_hook(enter))
                stack.enter_context(block.register_forward_hook(lambda *_: current.close()))
            outputs = run_batch(model, self._batch._replace(kwargs=_widened(self._batch.kwargs)))
        if torch.is_tensor(logits := getattr(outputs, "logits", None)) and logits.shape[-1] > 1:
            return [logits - logits.mean(-1, keepdim=True)]  # GPT-2's are all near -100, which would hide a change
        return [one for one in tensors_in(outputs) if one.is_floating_point()]


def _widened(arguments: dict[str, object]) -> dict[str, object]:
    halves = (torch.float16, torch.bfloat16)
    return {key: one.float() if torch.is_tensor(one) and one.dtype in halves else one for key, one in arguments.items()}


@contextmanager
def _changed(parameters: Iterable[nn.Parameter], changes: Changes) -> Iterator[None]:
    with ExitStack() as stack:
        for parameter in (one for one in parameters if one.is_floating_point()):
            stack.callback(partial(setattr, parameter, "data", parameter.data))
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = changes.values(parameter)
        yield
