"""The `match` language, which selects parameters by their own name or by the modules above them."""

import difflib
import fnmatch
import functools
import itertools
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from qbench_quantizers.common.errors import QbenchError, at, described, did_you_mean
from qbench_quantizers.compat.re_parser import expanded_size

_SECONDS = 2.0  # for all the slow matches of one expression together
_SLOW_SECONDS = 0.002  # a sound expression takes microseconds on a name
_MAX_PARTS = 20_000
MAX_LENGTH, MAX_ALTERNATIVES = 4096, 4096
_MAX_BRACES = 64
_NO_ONES_NAME = "qzqzq"


@dataclass(init=False, unsafe_hash=True)
class Expression:
    """A user's regular expression, with bounded time and memory. Building one raises what `re.compile` raises."""

    pattern: str

    def __init__(self, pattern: str) -> None:
        import regex  # Few commands need it.

        re.compile(pattern)
        if expanded_size(pattern) > _MAX_PARTS:
            raise re.error(f"its repeats come to over {_MAX_PARTS:,} parts")
        try:
            self._compiled = regex.compile(pattern)
        except regex.error as error:
            raise re.error(str(error)) from None
        self.pattern, self._seconds_left = pattern, _SECONDS

    def fullmatch(self, name: str) -> bool:
        return self._timed(self._compiled.fullmatch, name)

    def search(self, name: str) -> bool:
        return self._timed(self._compiled.search, name)

    def _timed(self, match: Callable[..., object], name: str) -> bool:
        started = time.thread_time()
        try:
            found = match(name, timeout=max(self._seconds_left, _SLOW_SECONDS))
        except (TimeoutError, MemoryError):
            raise self._too_slow(name) from None
        if (taken := time.thread_time() - started) > _SLOW_SECONDS:
            self._seconds_left -= taken
            if self._seconds_left <= 0:
                raise self._too_slow(name)
        return found is not None

    def _too_slow(self, name: str) -> QbenchError:
        return QbenchError(
            f'the regular expression "{self.pattern[:200]}" takes too long on names such as "{name[:200]}". '
            'Write it without a repeat inside a repeat, as in "(a+)+", or use a glob.'
        )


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
    regex: re.Pattern[str] | Expression = field(compare=False, repr=False)

    def holds(self, locations: Sequence[Location]) -> bool:
        """Whether the pattern is true of a parameter. With `!`, none of its names or modules may match."""
        return any(self._finds(location, nearest_only=False) for location in locations) != self.negated

    def points_at(self, locations: Sequence[Location]) -> bool:
        """Whether the pattern matches the parameter itself or the module that holds it."""
        return not self.negated and any(self._finds(location, nearest_only=True) for location in locations)

    def names(self, locations: Sequence[Location]) -> bool:
        """Whether it picks the parameter by its own name, and would not take any other of the same module."""
        if self.negated or self.on_class:
            return False
        for location in locations:
            module, dot, _ = location.name.rpartition(".")
            if self.regex.fullmatch(location.name) and not self.regex.fullmatch(f"{module}{dot}{_NO_ONES_NAME}"):
                return True
        return False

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


def parse_match(value: object, place: str) -> tuple[Pattern, ...]:
    """A pattern, or a list of patterns that must all hold. Errors start with `place`."""
    if isinstance(value, list | tuple) and value:
        texts = {f"{place}[{index}]": text for index, text in enumerate(value)}
    else:
        texts = {place: value}
    patterns = []
    for where, text in texts.items():
        if not isinstance(text, str):
            raise QbenchError(f'{where}: expected a pattern such as "*.mlp.*", not {described(text)}.')
        with at(where):
            patterns.append(parse_pattern(text))
    return tuple(patterns)


def parse_pattern(text: str) -> Pattern:
    negated = text.startswith("!")
    rest = text.removeprefix("!")
    prefix = next((prefix for prefix in ("re:", "class:") if rest.startswith(prefix)), "")
    body = rest.removeprefix(prefix)
    if not body.strip():
        raise QbenchError(f'the pattern "{text}" is empty. Write a name or a glob, such as "*.mlp.*".')
    if len(body) > MAX_LENGTH:
        raise _too_large(text, f"{MAX_LENGTH:,} characters")
    if rest.startswith("!"):
        raise QbenchError(f'the pattern "{text}" is negated twice. Write one "!" or none.')
    regex: re.Pattern[str] | Expression
    if prefix == "re:":
        try:
            regex = Expression(body)
        except (re.error, OverflowError, RecursionError) as error:
            raise QbenchError(
                f'"{body[:200]}" is not a valid regular expression: {error}. Correct it, or drop "re:" to write a glob.'
            ) from None
    else:
        regex = glob_regex(body)
    return Pattern(text, negated, prefix == "class:", body, regex)


def glob_regex(glob: str) -> re.Pattern[str]:
    """A glob as in `fnmatch`, with `{a,b}` for alternatives. Its translation does not backtrack."""
    return re.compile("|".join(fnmatch.translate(plain) for plain in _expand_braces(glob)))


# A character class is skipped whole, so that "[{]" is a literal brace.
_BRACE_TOKEN = re.compile(r"\[!?+\]?+[^\]]*\]|[{},]")


def _expand_braces(glob: str) -> list[str]:
    """The plain globs that `glob` stands for: "a.{b,c{d,e}}" gives "a.b", "a.cd" and "a.ce"."""
    if len(glob) > MAX_LENGTH or glob.count("{") > _MAX_BRACES:
        raise _too_large(glob, f"{MAX_LENGTH:,} characters or {_MAX_BRACES} pairs of braces")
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
                found = (before + middle + tail for one in choices for middle in _expand_braces(one) for tail in tails)
                globs = list(itertools.islice(found, MAX_ALTERNATIVES + 1))
                if len(globs) > MAX_ALTERNATIVES or sum(map(len, globs)) > _MAX_BRACES * MAX_LENGTH:
                    raise _too_large(glob, f"{MAX_ALTERNATIVES:,} alternatives, or over 256 KiB of them")
                return globs
    if depth:
        raise QbenchError(f'the braces in "{glob}" do not pair up. Write alternatives as "{{a,b}}".')
    return [glob]


def _too_large(pattern: str, limit: str) -> QbenchError:
    return QbenchError(f'the pattern "{pattern[:40]}..." has over {limit}. Use wildcards, or several patterns.')


def explain_no_match(match: Sequence[Pattern], candidates: Sequence[Sequence[Location]]) -> str:
    """Why nothing was found. Each candidate is given by all of its locations."""
    locations = [location for candidate in candidates for location in candidate]
    idle = next((one for one in match if not any(map(one.holds, candidates))), None)
    if idle is None:
        return f'no parameter matches all of {quote(match)}. A list means all of them; write "{{a,b}}" for either.'
    if idle.negated:
        return f'"{idle.text}" excludes every parameter. Narrow the pattern.'
    if idle.on_class:
        classes = sorted({names[0] for location in locations for names in location.classes})
        hint = did_you_mean(idle.body, classes, count=3) or f" The model's classes are {', '.join(classes)}."
        return f'"{idle.text}" matches no module that has parameters.{hint}'
    names = dict.fromkeys(name for location in locations for name in location.names() if name)
    nearest = ", ".join(f'"{name}"' for name in _nearest_names(idle.body, list(names)))
    message = f'"{idle.text}" matches no parameter or module. The nearest names are {nearest}.'
    anything = "re:.*" if idle.text.startswith("re:") else "*"
    if idle.text.startswith(anything):
        return message
    return f'{message} A pattern must match a whole dotted name, so most start with "{anything}".'


def _nearest_names(pattern: str, names: Sequence[str]) -> list[str]:
    """Compares the pattern's literal text with the end of each name, since a wildcard stands for the start."""
    wanted = re.findall(r"\w+", re.sub(r"\\[a-zA-Z]", "", pattern).lower())
    matcher = difflib.SequenceMatcher(b=".".join(wanted), autojunk=False)

    @functools.cache
    def likeness(text: str) -> float:
        matcher.set_seq1(text)
        return matcher.ratio()

    def score(name: str) -> float:
        parts = name.lower().split(".")
        size = min(max(len(wanted), 1), len(parts))
        return likeness(".".join(parts[-size:]))

    return sorted(names, key=score, reverse=True)[:3]


def quote(patterns: Sequence[Pattern]) -> str:
    return " and ".join(f'"{pattern.text}"' for pattern in patterns)
