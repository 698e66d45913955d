"""An explanation in words and rows, for the terminal and the page alike."""

from collections.abc import Callable, Sequence

from qbench.explain.findings import Explanation, Item, Move, Offender
from qbench.report import text
from qbench.report.text import Listing

TERMS = (
    ("KL", "The mean KL from the float model, in nats, if this parameter alone were quantized. It is estimated."),
    ("share", "Of the sum of those. Errors interact, so that sum is near the whole scheme's KL, and not equal to it."),
    ("weight error", "The norm of the weight's error over the norm of the weight."),
    ("output error", "The same for the layer's output, on the float model's activations."),
    ("outliers", "The largest weight, and the largest input, as multiples of their root mean square."),
)


def label(one: Offender) -> str:
    """Returns a parameter's name with its aliases, since a tied head is named after the embedding."""
    return f"{one.name} (tied to {', '.join(one.aliases)})" if one.aliases else one.name


def summary(found: Explanation) -> list[str]:
    kl, total, worst = found.kl, sum(one.kl for one in found.parameters), found.parameters[0]
    interval = (
        "" if kl.low is None or kl.high is None else f" ({text.significant(kl.low)} to {text.significant(kl.high)})"
    )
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
            *(_shown(error, lambda share: f"{text.significant(100 * share)}%") for error in _errors(one)),
            *(_shown(peak, lambda times: f"{times:.1f}x") for peak in (one.weight_outlier, one.input_outlier)),
            text.size(one.nbytes),
        ]
        for one in found.parameters[:count]
    ]
    return Listing("Parameters, by the KL that each causes", head, rows, range(3, len(head)))


def tokens(found: Explanation, count: int | None = None, width: int | None = None) -> Listing:
    rows = [
        [
            text.significant(one.kl),
            _quoted(one.context, width),
            _quoted(one.following),
            _move(one.lost),
            _move(one.gained),
        ]
        for one in found.tokens[:count]
    ]
    return Listing("Tokens that changed most", ["KL", "after", "the text has", "fell most", "rose most"], rows, [0])


def items(found: Explanation, count: int | None = None, width: int | None = None) -> Listing:
    rows = [
        [
            *(f"{one.task} #{one.number}", _verdict(one), _shown(one.shift, "{:+.2f}".format)),
            _quoted(one.prompt, width),
            *(_tail(answer, width) for answer in one.answers),
        ]
        for one in found.items[:count]
    ]
    head = ["item", "change", "log-likelihood", "prompt", "float", "quantized"]
    return Listing("Task items that changed most", head, rows, [2])


def _errors(one: Offender) -> Sequence[float | None]:
    return one.weight_error, one.output_error


def _shown(value: float | None, show: Callable[[float], str]) -> str:
    return "-" if value is None else show(value)


def _tail(words: str, width: int | None) -> str:
    words = text.visible(words)
    return words if width is None or len(words) <= width else "..." + words[3 - width :]


def _quoted(words: str, width: int | None = None) -> str:
    return f'"{_tail(words, width)}"'


def _move(move: Move) -> str:
    return f"{_quoted(move[0])} {text.percent(move[1])} to {text.percent(move[2])}"


def _verdict(item: Item) -> str:
    if item.right is None:
        return "-"
    before, after = ("right" if one else "wrong" for one in item.right)
    return f"{before} to {after}" if item.flipped else f"still {before}"
