"""A cell's examples as the terminal, Markdown and HTML all show them."""

from typing import NamedTuple

from qbench.report import text
from qbench.store.examples import CellExamples, ChangedReply, FlippedItem, ReplyText
from qbench.store.results import BASELINE

TITLE = "What changed"


class Passage(NamedTuple):
    """A labelled text, in which one token may be marked."""

    label: str
    before: str
    marked: str = ""
    after: str = ""


class Example(NamedTuple):
    heading: str
    asked: list[Passage]
    answers: list[Passage]  # the baseline's, then the cell's


class Changes(NamedTuple):
    """One cell's examples."""

    summary: str
    examples: list[Example]


def changes(scheme: str, stored: CellExamples) -> Changes:
    said = []
    if stored.replies and stored.replies[0].kl is None:
        said.append("The greedy replies that part soonest from the baseline's.")
    elif stored.replies:
        noun = "conversation" if all(one.is_conversation for one in stored.replies) else "text"
        said.append(f"Greedy replies in the {text.counted(len(stored.replies), noun)} with the highest KL.")
    if stored.no_replies:
        said.append(text.sentence(f"There are no replies, because {stored.no_replies}"))
    if stored.flips:
        shown = f"; {len(stored.flips)} shown" if len(stored.flips) < stored.flipped else ""
        said.append(f"{text.counted(stored.flipped, 'task item')} flipped{shown}.")
    examples = [*(_reply(scheme, one) for one in stored.replies), *(_flip(scheme, one) for one in stored.flips)]
    return Changes(" ".join(said), examples)


def _reply(scheme: str, reply: ChangedReply) -> Example:
    def side(label: str, own: ReplyText) -> Passage:
        return Passage(label, reply.shared, own.token, own.rest + " ..." * own.is_cut)

    if reply.parts:
        outcome = f"they part at token {reply.shared_tokens + 1}"
        answers = [side(BASELINE, reply.baseline), side(scheme, reply.quantized)]
    else:
        outcome = f"the first {reply.shared_tokens} tokens are the same" if reply.baseline.is_cut else "the same reply"
        answers = [side("both", reply.baseline)]
    asked = Passage("question" if reply.is_conversation else "text", reply.question)
    kl = "" if reply.kl is None else f", KL {text.significant(reply.kl)}"
    return Example(f"{reply.place}{kl}: {outcome}", [asked], answers)


def _flip(scheme: str, item: FlippedItem) -> Example:
    asked = [Passage("question", item.question)]
    if item.expected != (item.baseline if item.was_right else item.quantized):
        asked.append(Passage("expected", item.expected))
    heading = f"{item.task} #{item.number}: {'right to wrong' if item.was_right else 'wrong to right'}"
    return Example(heading, asked, [Passage(BASELINE, item.baseline), Passage(scheme, item.quantized)])
