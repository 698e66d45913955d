"""Chooses which prompts a model answers, and with what settings, to give a section its tokens."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

from qbench.data.conversations import TextRecord
from qbench.data.prompts import reply_limit, reply_seed, with_reply
from qbench.store.suite_schema import BUILTIN_TEXT, Calibration, Fidelity
from qbench.workers.calls import Progress
from qbench.workloads.text.chat import Chat
from qbench.workloads.text.sequences import encode_record
from qbench.workloads.text.tokens import max_positions
from qbench.workloads.text.windows import longest_record
from qbench_quantizers.common.errors import QbenchError, at

# Sampled, since greedy replies of small models repeat themselves, and repeated text hides what quantizing changes.
_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 1.0, "num_beams": 1}
_USUAL_SHARE = 0.75  # of the limit, which a reply is expected to fill until some have been seen

Generate = Callable[..., list[list[int]]]  # takes what the torch backend's `generate` does after the model


class Prompts:
    """Records of which some have no reply. Building it refuses a model that cannot answer, and needs no weights."""

    def __init__(self, tokenizer: Any, records: Sequence[TextRecord], section: Fidelity | Calibration, model: Any):
        self._tokenizer, self._records, self._tokens = tokenizer, records, section.tokens
        self._is_calibration = isinstance(section, Calibration)
        self._name = "calibration.text" if self._is_calibration else "fidelity.text"
        self._context = section.given_context if isinstance(section, Fidelity) else section.context
        self._longest = longest_record(model, calibration=self._is_calibration)
        self._room = self._context or self._longest
        self._chat = Chat(tokenizer, section.template_arguments)
        if (limit := max_positions(model.config)) and self._room > limit:
            name = self._name.replace("text", "context")
            raise QbenchError(f"{name} is {self._room}, but the model holds {limit} tokens. Lower it.")
        if not tokenizer.chat_template and any(not (one.is_answered or one.is_pair) for one in records):
            raise QbenchError(
                f"{self._name}: the model has no chat template, so it cannot answer prompts. Name an "
                f'instruction-tuned model, or another text, such as "{BUILTIN_TEXT}".'
            )

    def answered(self, generate: Generate, end_ids: Any, progress: Progress) -> list[TextRecord]:
        """The records with replies, up to the section's tokens. The prompts that it does not need are dropped.

        `end_ids` are the tokens that end a reply in the model's generation config.
        """
        ends, limit = self._chat.endings(end_ids), reply_limit(self._tokens)
        settings = _SAMPLING | ({"eos_token_id": ends, "pad_token_id": ends[0]} if ends else {})
        waiting, taken, lengths, total = deque(self._records), [], list[int](), 0

        def show(share: float) -> None:
            progress(min((total + share * (hoped - total)) / self._tokens, 1))

        while waiting and total < self._tokens:
            batch, hoped, usual = [], float(total), fmean(lengths or [_USUAL_SHARE * limit])
            while waiting and hoped < self._tokens:
                batch.append(record := waiting.popleft())
                hoped += self._count(record) + (0 if record.is_answered else min(usual, self._left(record)))
            for record in self._answer(batch, limit, generate, settings, show):
                lengths += [len(record.generated_ids)] if record.generated_ids else []
                if total < self._tokens or not record.generated_ids:
                    taken.append(record)
                    total += self._count(record)
        return taken + [one for one in waiting if one.is_answered]

    def _answer(
        self, batch: list[TextRecord], limit: int, generate: Generate, settings: dict[str, Any], progress: Progress
    ) -> Iterator[TextRecord]:
        """The same records, answered. A prompt that fills the context stays as it is."""
        by_room, replies = defaultdict(list), dict[str, list[int]]()
        for record in batch:
            if not record.is_answered and (room := min(limit, self._left(record))):
                by_room[room].append(record)
        for room, records in by_room.items():
            prompts, seeds = list(map(self._prompt, records)), list(map(reply_seed, records))
            found = generate(prompts, room, settings=settings, seeds=seeds, progress=progress)
            replies |= {record.key: ids for record, ids in zip(records, found, strict=True)}
        for record in batch:
            ids = replies.get(record.key)
            yield with_reply(record, self._chat.reply_text(ids), ids) if ids else record

    def _prompt(self, record: TextRecord) -> list[int]:
        with at(self._name, record.place):
            return self._chat.prompt(record)

    def _left(self, record: TextRecord) -> int:
        """The tokens of the context that a prompt leaves for its reply."""
        return max(self._room - len(self._prompt(record)), 0)

    def _count(self, record: TextRecord) -> int:
        """What a record adds to the section's tokens: all that calibration reads, or those that fidelity scores."""
        with at(self._name, record.place):
            ids, scored, _ = encode_record(self._tokenizer, self._chat, record, self._context, self._longest, ())
        return len(ids if self._is_calibration else scored)
