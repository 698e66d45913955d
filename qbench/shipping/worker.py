"""What a worker does for `qbench ship` before the work starts: checks, counts, sizes, and timing this machine."""

import functools
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from qbench.backends.torch.clocks import wait_for
from qbench.backends.torch.loading import causal, checkpoints, splitting
from qbench.data.conversations import Corpus
from qbench.data.prompts import has_prompts
from qbench.protocols.inputs import FLOAT, Artifact, CalibrationWindows, LoadOptions
from qbench.shipping.plan import Amount, Speed
from qbench.store.suite_schema import Calibration
from qbench.system.errors import OutOfMemoryError
from qbench.workloads.text.replies import Prompts
from qbench.workloads.text.sequences import take_sequences
from qbench.workloads.text.tokens import first_tokens
from qbench.workloads.text.windows import longest_record, usual_context, worded_as_flags
from qbench_quantizers.common.devices import resolve_device
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.export.api import check_export
from qbench_quantizers.export.sizes import gguf_size
from qbench_quantizers.formats import get_format
from qbench_quantizers.layers.blocks import blocks_of, find_blocks, matrices
from qbench_quantizers.methods.calibration import calibrating
from qbench_quantizers.methods.distilling.student import quick_dtype
from qbench_quantizers.packed import encode
from qbench_quantizers.planning.methods import Gptq
from qbench_quantizers.planning.scheme import parse_scheme

Table = Mapping[str, Any]

_FLOAT32_LEARNING, _TIMED_SECONDS = 1.7, 0.1
_REPLY_TOKENS = 300  # about as many as a model answers a prompt with
_TIMED_TOKENS, _TIMED_BLOCKS, _TIMED_COLUMNS, _TIMED_FORMAT = 512, 4, 256, "q4_k"


class Inspector:
    """Answers questions about a causal language model. Only `speed` reads its weights."""

    def __init__(self, options: LoadOptions) -> None:
        self._options = options
        self._skeleton = checkpoints.load_skeleton(options.folder, None, options.trust_remote_code)
        self._skeleton.config.name_or_path = str(options.folder)
        checkpoints.check_causal_config(self._skeleton.config)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return checkpoints.load_tokenizer(self._options.folder, self._options.trust_remote_code, "this model")

    def check(self, table: Table, target: str, partial: bool, context: int | None) -> int:
        """Refuses a model that the target cannot hold under this scheme. Returns the context of plain text."""
        check_export(self._skeleton, parse_scheme(table), target, partial=partial)
        with worded_as_flags("calibration", self._skeleton, context):
            return usual_context(context, self._skeleton)

    def amount(self, option: str, text: Corpus, most: int, context: int | None) -> Amount:
        """Returns how much the text gives, up to `most` tokens. A prompt counts as if it had a usual reply."""
        if isinstance(text, str):
            return Amount(len(first_tokens(self._tokenizer, text, most)), None)
        section = "calibration" if option == "--data" else "fidelity"
        prompts, answered = [one for one in text if not one.is_answered], [one for one in text if one.is_answered]
        try:
            if has_prompts(text):
                Prompts(self._tokenizer, text, Calibration(context=context), self._skeleton)
            sizes = most, context, longest_record(self._skeleton, calibration=section == "calibration")
            found = take_sequences(self._tokenizer, answered, *sizes, (), None, section) if answered else None
        except QbenchError as error:
            message = str(error).replace("calibration.text", option).replace("fidelity.text", option)
            raise QbenchError(message.replace("`context`", "--context")) from None
        reply = min(_REPLY_TOKENS, usual_context(context, self._skeleton))
        tokens = (found.tokens if found else 0) + reply * len(prompts)
        return Amount(min(tokens, most), len(found.ids if found else ()) + len(prompts))

    def weight_bytes(self, tables: Mapping[str, Table]) -> dict[str, int]:
        """Returns the bytes of each scheme's weights. One that does not suit the model is left out."""
        return self._each(tables, lambda table: plan_model(self._skeleton, parse_scheme(table)).nbytes)

    def gguf_bytes(self, tables: Mapping[str, Table]) -> dict[str, int]:
        """Likewise, the size of each scheme's GGUF file without its tokenizer."""
        name = self._options.ref.name
        return self._each(tables, lambda table: gguf_size(self._skeleton, parse_scheme(table), name))

    def gguf_tokenizer_bytes(self, table: Table) -> int:
        """Returns what the tokenizer adds to a file. Any scheme gives the same."""
        size = functools.partial(gguf_size, self._skeleton, parse_scheme(table), self._options.ref.name)
        return size(self._options.folder) - size(None)

    def _each(self, tables: Mapping[str, Table], find: Callable[[Table], int]) -> dict[str, int]:
        found = {}
        for name, table in tables.items():
            with suppress(*[QbenchError] * (len(tables) > 1)):
                found[name] = find(table)
        return found

    def why_too_large(self, table: Table, tokens: int, context: int) -> str | None:
        """Returns why memory does not allow a scheme on so many tokens, whole or block by block. None if it does."""
        windows = CalibrationWindows([range(context)] * math.ceil(tokens / context), "", [])
        artifact = Artifact(FLOAT, self._options.folder, None, parse_scheme(table), windows)
        try:
            # With no bound, a run would try what is not expected to fit.
            options = self._options._replace(longest=context, memory=self._options.memory or sys.maxsize)
            causal.is_packed_whole(artifact, options, self._device)
        except OutOfMemoryError as error:
            return str(error)
        return None

    @functools.cached_property
    def _device(self) -> torch.device:
        return resolve_device(self._options.device)

    def speed(self, context: int) -> Speed:
        """Times a window in the model's first blocks, and the rounding of a small weight. It takes a second or two."""
        blocks = find_blocks(self._skeleton)[0] or [self._skeleton]
        shapes = [one.shape for block in blocks for one in matrices(block)]
        head = self._skeleton.get_output_embeddings().weight.shape
        tokens, parameters = min(context, _TIMED_TOKENS), sum(one.numel() for one in self._skeleton.parameters())
        rows, generator = max(head[1], _TIMED_COLUMNS), torch.Generator().manual_seed(0)
        weight, inputs = (
            torch.randn(count, _TIMED_COLUMNS, generator=generator).to(self._device) for count in (rows, 512)
        )
        square, hessian = weight @ weight.T, inputs.T @ inputs
        with calibrating(self._skeleton):
            product = self._timed(lambda: square @ square) / rows**3
            rounding = self._timed(lambda: Gptq().encode(weight, get_format(_TIMED_FORMAT), hessian)) / weight.numel()
            encoding = self._timed(lambda: encode(weight, _TIMED_FORMAT, hessian.diagonal())) / weight.numel()
        block, loading = self._time_blocks(tokens)
        # A token reaches several experts, whose few rows multiply at half the speed.
        routed = 2 * getattr(self._skeleton.config.get_text_config(), "num_experts_per_tok", 1)
        return Speed(
            forward=max(block * len(blocks) / tokens, product * sum(one[-2:].numel() for one in shapes)),
            head=product * head.numel(),
            squares=product * sum(one[-1] ** 2 * (routed if len(one) == 3 else 1) for one in shapes),
            factoring=product * sum(one[:-2].numel() * one[-1] ** 3 for one in shapes),
            rounding=rounding * parameters,
            encoding=encoding * parameters,
            loading=loading * len(blocks),
            learning=1 if quick_dtype(self._device) == torch.bfloat16 else _FLOAT32_LEARNING,
            parameters=parameters,
            blocks=len(blocks),
            width=max(one[-1] for one in shapes),
        )

    def _timed(self, work: Callable[[], object]) -> float:
        """Returns the mean seconds of a few runs, after one that sets things up."""
        marks: list[float] = []
        while len(marks) < 2 or marks[-1] - marks[0] < _TIMED_SECONDS:
            work()
            wait_for(self._device)
            marks.append(time.perf_counter())
        return (marks[-1] - marks[0]) / (len(marks) - 1)

    def _time_blocks(self, tokens: int) -> tuple[float, float]:
        """Returns the seconds in which one block runs a window, and in which it is loaded. 0 if it cannot go alone."""
        if splitting.obstacle(self._skeleton, None):
            return 0, 0
        with at("timing the model"):
            model = splitting.load_split(self._options, None, self._device)
        blocks, marks = blocks_of(model), list[float]()
        assert blocks is not None
        timed = blocks.stacked[:_TIMED_BLOCKS]

        def mark(*_: object) -> None:
            wait_for(self._device)
            marks.append(time.perf_counter())
            if len(marks) % (3 * len(timed)) == 0:
                raise _TimedError

        ids = torch.arange(tokens, device=self._device)[None] % model.get_input_embeddings().num_embeddings
        with ExitStack() as hooks, calibrating(model):
            for block in timed:  # the split model's own hook, which loads the block, lies between the first two
                hooks.enter_context(block.register_forward_pre_hook(mark, prepend=True))
                hooks.enter_context(block.register_forward_pre_hook(mark))
                hooks.enter_context(block.register_forward_hook(mark))
            for _ in range(2 * bool(timed)):
                with suppress(_TimedError):
                    model(input_ids=ids, use_cache=False)
        spans: Sequence[Any] = list(zip(marks[::3], marks[1::3], marks[2::3], strict=False))[len(timed) :]
        return (
            sum(end - loaded for _, loaded, end in spans) / max(len(spans), 1),
            min((loaded - start for start, loaded, _ in spans), default=0),
        )


class _TimedError(Exception):
    """Ends a pass once its blocks have been timed."""
