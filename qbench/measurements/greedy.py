"""A model's greedy replies to some of the scored conversations, or its continuations of some of the scored windows."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from qbench.backends.torch.scoring.continuations import LogitsModel
from qbench.backends.torch.scoring.generation import generate
from qbench.data.conversations import TextRecord
from qbench.protocols.inputs import Windows
from qbench.protocols.models import TorchModule
from qbench.store.examples import shortened
from qbench.store.measurement_result import GreedyReply, MeasurementResult
from qbench.workers.calls import Progress
from qbench.workloads.text.chat import Chat
from qbench.workloads.text.tokens import max_positions
from qbench_kernels.errors import QbenchError

_REPLY_TOKENS = 48
_START_TOKENS = 48  # of a text that is continued
_QUESTION_CHARACTERS = 600
# A checkpoint's generation config may ask for sampling or penalties, which would hide where the top token changes.
_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
_INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to


class Prompt(NamedTuple):
    ids: list[int]
    place: str
    question: str
    is_conversation: bool
    record: TextRecord | None = None  # the turns that the chat template made `ids` of


def greedy_replies(model: Any, windows: Windows, numbers: Sequence[int], progress: Progress) -> MeasurementResult:
    """A reply of a `LoadedModel` for each of the windows of these numbers."""
    arguments = windows.settings.get("chat_template_kwargs")
    prompts = {number: prompt_of(model.tokenizer(), windows, number, arguments) for number in numbers}
    return answer(model, prompts, _REPLY_TOKENS, arguments, progress)


def answer(
    model: Any, numbered: Mapping[int, Prompt], most: int, arguments: Mapping[str, Any] | None, progress: Progress
) -> MeasurementResult:
    """Replies of at most `most` tokens. `arguments` are the chat template's."""
    module = model.torch_module() if isinstance(model, TorchModule) else LogitsModel(model)
    tokenizer, prompts = model.tokenizer(), list(numbered.values())
    endings = Chat(tokenizer, arguments).endings(module.generation_config.eos_token_id)
    settings = _GREEDY | {"eos_token_id": endings or None}
    limit = max_positions(module.config)
    rooms = [min(most, limit - len(one.ids)) if limit else most for one in prompts]
    model.reset()
    written: dict[int, list[int]] = {}
    for room in set(rooms):
        alike = [index for index, own in enumerate(rooms) if own == room]
        found = generate(module, [prompts[index].ids for index in alike], room, settings=settings, progress=progress)
        written.update(zip(alike, found, strict=True))
    replies = [
        GreedyReply(
            window=number,
            place=prompt.place,
            question=shortened(prompt.question, _QUESTION_CHARACTERS),
            is_conversation=prompt.is_conversation,
            ids=written[index],
            pieces=token_texts(tokenizer, prompt.ids, written[index]),
            has_ended=written[index][-1] in endings,
        )
        for index, (number, prompt) in enumerate(numbered.items())
    ]
    return MeasurementResult(replies=replies)


def prompt_of(tokenizer: Any, windows: Windows, number: int, arguments: Mapping[str, Any] | None) -> Prompt:
    """A conversation up to its last scored reply, or else the start of the window."""
    ids, record = list(windows.ids[number]), windows.records[number] if windows.records else None
    in_text = windows.order[number] if windows.order else number
    place = record.place if record and record.place else f"{'record' if record else 'window'} {in_text + 1}"
    turns = record.messages if record else []
    for index in reversed([index for index, turn in enumerate(turns) if index and turn["role"] == "assistant"]):
        assert record is not None
        question = next((turn for turn in turns[index - 1 :: -1] if turn["role"] == "user"), turns[index - 1])
        if not tokenizer.chat_template:  # a prompt and its completion, which are read as one text
            return Prompt(ids[: windows.scored[number][0] + 1], place, question["content"], True)
        with suppress(QbenchError):  # a template may refuse a conversation that stops here
            asked = Chat(tokenizer, arguments).prompt(so_far := record._replace(messages=turns[:index]))
            if len(asked) < len(ids):  # the window may end before this turn
                is_only = sum(turn["role"] == "assistant" for turn in turns) == 1
                place += "" if is_only else f", turn {index + 1}"
                return Prompt(asked, place, question["content"], True, so_far)
    start = ids[: min(_START_TOKENS, len(ids) // 2)]
    return Prompt(start, place, tokenizer.decode(start, skip_special_tokens=True).rstrip(_INCOMPLETE), False)


def token_texts(tokenizer: Any, prompt: Sequence[int], reply: Sequence[int]) -> list[str]:
    """The text that each token adds. A character that takes several tokens goes to the last of them.

    Decoded alone, a token may lose its leading space, so each is decoded with what comes before it.
    """

    def up_to(count: int) -> str:
        return str(tokenizer.decode([*prompt[-_START_TOKENS:], *reply[:count]], clean_up_tokenization_spaces=False))

    pieces, done = [], len(up_to(0).rstrip(_INCOMPLETE))
    for count in range(1, len(reply) + 1):
        text = up_to(count)
        pieces.append("" if text.endswith(_INCOMPLETE) and count < len(reply) else text[done:])
        done += len(pieces[-1])
    return pieces
