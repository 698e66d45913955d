"""The `match` language, which selects parameters by their own name or by the modules above them."""

import fnmatch
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from qbench_quantizers.errors import QbenchError


@dataclass(frozen=True)
class Location:
    """One place where a parameter sits. A tied parameter has several."""

    name: str
    # The class names, bases included, of each module from the root down to the one that holds the parameter.
    classes: tuple[tuple[str, ...], ...] = ()

    def names(self) -> list[str]:
        """The parameter's dotted name, then those of the modules above it, nearest first."""
        parts = self.name.split(".")
        return [".".join(parts[:end]) for end in range(len(parts), 0, -1)]


@dataclass(frozen=True)
class Pattern:
    """A glob, `re:` or `class:` pattern, perhaps with `!` in front."""

    text: str
    negated: bool = field(compare=False)
    on_class: bool = field(compare=False)
    body: str = field(compare=False)
    regex: re.Pattern[str] = field(compare=False, repr=False)

    def holds(self, locations: Sequence[Location]) -> bool:
        """Whether the pattern is true of a parameter. With `!`, none of its names or modules may match."""
        return any(self._finds(location, nearest_only=False) for location in locations) != self.negated

    def points_at(self, locations: Sequence[Location]) -> bool:
        """Whether the pattern matches the parameter itself or the module that holds it."""
        return not self.negated and any(self._finds(location, nearest_only=True) for location in locations)

    def alternatives(self) -> "list[Pattern]":
        """A pattern for each plain glob that the braces stand for, without the `!`."""
        positive = self.text.removeprefix("!")
        prefix = positive.removesuffix(self.body)
        bodies = [self.body] if prefix == "re:" else filter(str.strip, _expand_braces(self.body))
        return [parse_pattern(prefix + body) for body in bodies if not body.startswith("!")]

    def _finds(self, location: Location, *, nearest_only: bool) -> bool:
        if self.on_class:
            modules = location.classes[-1:] if nearest_only else location.classes
            subjects = [name for names in modules for name in names]
        else:
            subjects = location.names()[: 2 if nearest_only else None]
        return any(self.regex.fullmatch(subject) for subject in subjects)


def parse_pattern(text: str) -> Pattern:
    negated = text.startswith("!")
    rest = text.removeprefix("!")
    prefix = next((prefix for prefix in ("re:", "class:") if rest.startswith(prefix)), "")
    body = rest.removeprefix(prefix)
    if not body.strip():
        raise QbenchError(f'the pattern "{text}" is empty. Write a name or a glob, such as "*.mlp.*".')
    if rest.startswith("!"):
        raise QbenchError(f'the pattern "{text}" is negated twice. Write one "!" or none.')
    if prefix == "re:":
        try:
            regex = re.compile(body)
        except (re.error, OverflowError) as error:
            raise QbenchError(
                f'"{body}" is not a valid regular expression: {error}. Correct it, or drop "re:" to write a glob.'
            ) from None
    else:
        regex = glob_regex(body)
    return Pattern(text, negated, prefix == "class:", body, regex)


def glob_regex(glob: str) -> re.Pattern[str]:
    """A glob as in `fnmatch`, with `{a,b}` for alternatives."""
    return re.compile("|".join(fnmatch.translate(plain) for plain in _expand_braces(glob)))


# A character class is skipped whole, so that "[{]" is a literal brace.
_BRACE_TOKEN = re.compile(r"\[!?+\]?+[^\]]*\]|[{},]")


def _expand_braces(glob: str) -> list[str]:
    """The plain globs that `glob` stands for: "a.{b,c{d,e}}" gives "a.b", "a.cd" and "a.ce"."""
    depth = 0
    cuts: list[int] = []
    for token in _BRACE_TOKEN.finditer(glob):
        if token[0] == "{":
            depth += 1
        if depth == 1 and token[0] in ("{", ",", "}"):
            cuts.append(token.start())
        if token[0] == "}":
            depth -= 1
            if depth < 0:
                break
            if depth == 0:
                before, tails = glob[: cuts[0]], _expand_braces(glob[token.end() :])
                choices = [glob[start + 1 : end] for start, end in itertools.pairwise(cuts)]
                return [before + middle + tail for one in choices for middle in _expand_braces(one) for tail in tails]
    if depth:
        raise QbenchError(f'the braces in "{glob}" do not pair up. Write alternatives as "{{a,b}}".')
    return [glob]
