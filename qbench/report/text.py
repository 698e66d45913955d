"""Figures, names and tables as text. Rounding never turns a figure into 0, or a share into 100%."""

import math
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

# Controls, direction overrides, surrogates and line separators: each can hide or rearrange the text around it.
_UNPRINTABLE = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_BYTE_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


class Listing(NamedTuple):
    """A table of text that a terminal and a page both show."""

    title: str
    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[int] = ()  # the columns that are flush right


def visible(text: str) -> str:
    """The text on one line, with each character that a terminal or a page would act on written as its escape."""
    if text.isprintable():
        return text
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in _UNPRINTABLE else char for char in text)


def xml_safe(text: str) -> str:
    """As `visible`, and without the two other characters that XML 1.0 has no way to write."""
    return visible(text).replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")


def sentence(text: str) -> str:
    """A stored reason as one line that ends like a sentence."""
    text = " ".join(text.split())
    return text if text.endswith((".", "!", "?")) else f"{text}."


def listed(names: Iterable[str], limit: int | None = None) -> str:
    items = list(names)
    if limit is not None and len(items) > limit + 1:
        items[limit:] = [f"{len(items) - limit} more"]
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def significant(value: float, digits: int = 3) -> str:
    if value == 0:
        return "0"
    if not 1e-4 <= abs(value) < 1e7:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{mantissa}e{int(exponent)}"
    rounded = float(f"{value:.{digits}g}")
    return f"{value:.{max(digits - 1 - math.floor(math.log10(abs(rounded))), 0)}f}"


def decimals(value: float, places: int) -> str:
    """A fixed number of places, so that a column lines up, unless that would lose the figure."""
    if value == 0 or 10**-places <= abs(value) < 1e7:
        return f"{value + 0.0:.{places}f}"  # adding 0.0 drops the sign of -0.0
    return significant(value, 1 if abs(value) < 1 else 3)


def score(value: float) -> str:
    """One just below 1, as a cosine is, gets the digits that show how far."""
    if 0.99 < value < 1:
        return decimals(min(value, 1 - 1e-8), min(1 - math.floor(math.log10(1 - value)), 8))
    return decimals(value, 3 if abs(value) < 10 else 2)


def change(value: float) -> str:
    return "0" if value == 0 else f"{'+' if value > 0 else ''}{score(value)}"


def percent(share: float) -> str:
    if share in (0, 1):
        return f"{abs(share):.0%}"
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def cosine(value: float) -> str:
    return "1" if value == 1 else ">0.9999" if value >= 0.99995 else f"{value:.4f}"


def times(ratio: float) -> str:
    return f"{decimals(ratio, 2)}x"


def byte_unit(nbytes: float) -> tuple[str, float]:
    """Decimal units, as file sizes on a model hub are given."""
    return next(((unit, scale) for unit, scale in _BYTE_UNITS if abs(nbytes) >= scale), ("B", 1))


def size(nbytes: float) -> str:
    unit, scale = byte_unit(nbytes)
    return f"{nbytes / scale:.{0 if scale == 1 else 2 if nbytes < 10 * scale else 1}f} {unit}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s" if seconds >= 9.95 else f"{seconds:.1f}s"


def number_format(name: str) -> Callable[[float], str]:
    """The function for a `MetricSpec.number_format`. A later release's results may name one that is not here."""
    formats: dict[str, Callable[[float], str]] = {"score": score, "percent": percent, "times": times, "size": size}
    formats["size/s"] = lambda rate: f"{size(rate)}/s"
    formats |= {f".{places}f": partial(decimals, places=places) for places in (1, 2, 4)}
    return formats.get(name, significant)
