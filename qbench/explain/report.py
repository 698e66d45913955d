"""An explanation in words and rows for the terminal, and as explain.html and explain.json."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from qbench.explain.findings import Explanation, Item, Offender, Token
from qbench.report import text
from qbench.report.plots.data import HeatMap, Square
from qbench.report.text import Listing
from qbench.report.views.page import render
from qbench.store.cache import digest
from qbench.store.examples import shortened
from qbench.store.files import check_writable, discard_previous, set_aside
from qbench_quantizers.common.atomic import write_text
from qbench_quantizers.common.files import user_path
from qbench_quantizers.planning.scheme import Scheme

TERMS = (
    ("KL", "The mean KL from the float model, in nats, if this parameter alone were quantized. It is estimated."),
    ("share", "Of the sum of those. Errors interact, so that sum is near the whole scheme's KL, and not equal to it."),
    ("weight error", "The norm of the weight's error over the norm of the weight."),
    ("output error", "The same for the layer's output, on the float model's activations."),
    ("outliers", "The largest weight, and the largest input, as multiples of their root mean square."),
)
PAGE, DATA = "explain.html", "explain.json"
_ON_TOP = 15
_SPAN = 1000  # a parameter with a thousandth of the worst one's KL is as harmless as any


def label(one: Offender) -> str:
    """Returns a parameter's name with its aliases, since a tied head is named after the embedding."""
    return f"{one.name} (tied to {', '.join(one.aliases)})" if one.aliases else one.name


def summary(found: Explanation) -> list[str]:
    kl, total, worst = found.kl, sum(one.kl for one in found.parameters), found.parameters[0]
    ends = [text.significant(end) for end in (kl.low, kl.high) if end is not None]
    interval = f" ({ends[0]} to {ends[1]})" if len(ends) == 2 else ""
    lines = [
        f"KL is {text.significant(kl.value)}{interval} on {found.text_tokens:,} tokens of {found.text}, in windows of "
        f"{found.context}. The estimates for {text.counted(len(found.parameters), 'parameter')} sum to "
        f"{text.significant(total)}."
    ]
    if total > 0:
        what = f"the output head, {label(worst)}" if worst.role == "head" else label(worst)
        lines.append(f"The worst is {what}, in {worst.format}, with {text.percent(worst.kl / total)} of that sum.")
    if found.items_scored:
        flips = f"{found.items_flipped} of {text.counted(found.items_scored, 'task item')}"
        lines.append(f"{flips} changed between right and wrong.")
    if (ablation := found.ablation) is not None:
        agreement = "not defined" if ablation.rank_correlation is None else f"{ablation.rank_correlation:.3f}"
        lines.append(
            f"The rank correlation with ablation is {agreement}. The estimate took {found.estimate_seconds:.1f}s, "
            f"and ablation {ablation.seconds:.1f}s."
        )
    return lines


def parameters(found: Explanation, count: int | None = None) -> Listing:
    total, ablated = sum(one.kl for one in found.parameters), found.ablation is not None
    head = ["parameter", "role", "format", "KL", *["ablated"] * ablated, "share"]
    head += ["weight error", "output error", "weight outlier", "input outlier", "size"]
    rows = [
        [
            *(label(one), one.role, one.format + (f", inputs {one.activations}" if one.activations else "")),
            text.significant(one.kl),
            *[_shown(one.ablated_kl, text.significant)] * ablated,
            text.percent(one.kl / total) if total else "-",
            *(_shown(error, _percent) for error in (one.weight_error, one.output_error)),
            *(_shown(peak, lambda times: f"{times:.1f}x") for peak in (one.weight_outlier, one.input_outlier)),
            text.size(one.nbytes),
        ]
        for one in found.parameters[:count]
    ]
    return Listing("Parameters, by the KL that each causes", head, rows, range(3, len(head)))


def tokens(found: Explanation, count: int | None = None, width: int | None = None) -> Listing:
    rows = [
        [text.significant(one.kl), _quoted(one.context, width), _quoted(one.following), *_moves(one)]
        for one in found.tokens[:count]
    ]
    return Listing("Tokens that changed most", ["KL", "after", "the text has", "fell most", "rose most"], rows, [0])


def items(found: Explanation, count: int | None = None, width: int | None = None) -> Listing:
    rows = [
        [
            *(f"{one.task} #{one.number}", _verdict(one), _shown(one.shift, "{:+.2f}".format)),
            f'"{_ends(one.prompt, width)}"',
            *(_ends(answer, width) for answer in one.answers),
        ]
        for one in found.items[:count]
    ]
    head = ["item", "change", "log-likelihood", "question", "float", "quantized"]
    return Listing("Task items that changed most", head, rows, [2])


def _percent(share: float) -> str:
    return f"{text.significant(100 * share)}%"


def _shown(value: float | None, show: Callable[[float], str]) -> str:
    return "-" if value is None else show(value)


def _tail(words: str, width: int | None) -> str:
    words = text.visible(words)
    return words if width is None or len(words) <= width else "..." + words[3 - width :]


def _ends(words: str, width: int | None) -> str:
    return words if width is None else shortened(text.visible(words), width)


def _quoted(words: str, width: int | None = None) -> str:
    return f'"{_tail(words, width)}"'


def _moves(token: Token) -> list[str]:
    moves = token.lost, token.gained
    return [f"{_quoted(word)} {text.percent(before)} to {text.percent(after)}" for word, before, after in moves]


def _verdict(item: Item) -> str:
    if item.right is None:
        return "-"
    before, after = ("right" if one else "wrong" for one in item.right)
    return f"{before} to {after}" if item.flipped else f"still {before}"


def default_folder(model: str, scheme: Scheme, spelling: str) -> Path:
    """Returns where an explanation goes without --out. A hash tells apart tables and suites' schemes of one name."""
    ending = f"-{digest(scheme.to_dict())[:6]}" if re.search("[{]|::", spelling) else ""
    return Path("results", "explain", re.sub(r"[^\w.+]+", "-", f"{model}-{scheme.name}") + ending)


def claim_folder(given: Path) -> Path:
    """Returns the folder, after setting an earlier explanation aside so that it cannot pass for this one."""
    folder = user_path(given)
    set_aside([folder / PAGE, folder / DATA])
    check_writable(folder / PAGE)
    return folder


def write_explanation(found: Explanation, folder: Path) -> None:
    squares = [
        Square(one.layer, one.role, one.kl, text.significant(one.kl, 2), f"{label(one)}, {one.format}")
        for one in found.parameters
    ]
    caption = "Each square is one parameter, and names it when pointed at. What stays float has none."
    heat = HeatMap("KL by layer and role", caption, squares, "KL, nats", _SPAN)
    everything = parameters(found) if len(found.parameters) > _ON_TOP else None
    page = render(
        "explain.html",
        subject=f"{found.model}::{found.scheme}",
        summary=summary(found),
        notices=found.notices,
        worst=parameters(found, _ON_TOP),
        heat=heat,
        examples=[tokens(found), items(found)],
        everything=everything,
        glossary=TERMS,
    )
    document = asdict(found) | {"kl": found.kl._asdict()}
    write_text(folder / DATA, json.dumps(document, indent=1, allow_nan=False) + "\n")
    write_text(folder / PAGE, page)
    discard_previous([folder / PAGE, folder / DATA])
