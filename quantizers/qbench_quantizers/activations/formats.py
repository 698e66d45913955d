"""The formats that activations are rounded to. It imports no torch."""

from dataclasses import dataclass

from qbench_kernels.elements import E2M1, E2M3, E3M2, E4M3, E5M2, Element
from qbench_kernels.rounding import OCP_RULES
from qbench_quantizers.common.errors import QbenchError, described, did_you_mean
from qbench_quantizers.common.options import canonical_name, family_of, given_options, require_choice
from qbench_quantizers.granularity import ROW, TENSOR, Tile, parse_tile

# In place of a format: the input must arrive quantized, and is not rounded again.
UPSTREAM = "upstream"

_INTEGERS = {f"int{bits}": bits for bits in range(8, 1, -1)}
# Each family's default comes first.
_FLOATS = {"fp8": (E4M3, E5M2), "mxfp8": (E4M3, E5M2), "mxfp6": (E2M3, E3M2), "mxfp4": (E2M1,)}
_MX_BLOCK = 32


@dataclass(frozen=True)
class ActivationFormat:
    """How a [tokens, channels] activation is rounded. A dynamic scale covers one token, and a static one all."""

    name: str  # canonical: `activation_format(name)` gives this format
    family: str
    bits: int
    element: Element | None  # None: integers
    tile: Tile
    symmetric: bool = True
    rule: str | None = None  # MX: how a block's peak becomes a power of two
    axis: int | None = None  # the channels', on a module's input or output. None: what suits the module

    @property
    def static(self) -> bool:
        return self.tile.rows is None

    @property
    def code_range(self) -> tuple[float, float]:
        if self.element:
            return -self.element.largest, self.element.largest
        if not self.symmetric:
            return 0, 2**self.bits - 1
        top = 2 ** (self.bits - 1) - 1
        return (-top if self.bits == 8 else -top - 1), top

    @property
    def steps(self) -> float:
        """The scale is the largest magnitude divided by this; with a zero point, the width of the range."""
        lowest, highest = self.code_range
        return (highest - lowest) / 2 if self.symmetric else highest

    def __str__(self) -> str:
        cols = self.tile.cols
        words = [{None: "per-tensor" if self.static else "per-token", 1: "per-channel"}.get(cols, f"blocks of {cols}")]
        if self.element and self.element != _FLOATS[self.family][0]:
            words.insert(0, self.element.name)
        words += ["static"] * self.static + ["asymmetric"] * (not self.symmetric)
        words += [self.rule] if self.rule and self.rule != OCP_RULES[0] else []
        words += [] if self.axis is None else [f"axis {self.axis}"]
        return f"{self.family}[{', '.join(words)}]"


def activation_names() -> list[str]:
    return [*_INTEGERS, *_FLOATS]


def activation_format(text: object) -> ActivationFormat:
    """The format that a text such as "fp8", "int8:static" or "int4:scale=32" names."""
    if not isinstance(text, str):
        raise QbenchError(f'expected a format such as "int8", not {described(text)}.')
    family = family_of(text)
    if family not in activation_names():
        hint = did_you_mean(family, activation_names())
        raise QbenchError(f'unknown activation format "{text}".{hint} Use one of: {", ".join(activation_names())}.')
    return _microscaling(family, text) if family.startswith("mx") else _scaled(family, text)


def is_static(name: str | None) -> bool:
    """Whether a canonical format name has a static range. False for None, "keep" and "upstream"."""
    return name is not None and family_of(name) in activation_names() and activation_format(name).static


def _scaled(family: str, text: str) -> ActivationFormat:
    own: dict[str, object] = {"symmetric": True} if family in _INTEGERS else {"element": "e4m3"}
    given = given_options(text, {"static": True, "scale": "token", "group": 32, "axis": 1, **own})
    if "group" in given and "scale" in given:
        raise QbenchError(f"{family}: group and scale say the same thing. Keep one.")
    tile = _tile(family, str(given["group"]) if "group" in given else given.get("scale"), given.get("static"))
    static, bits = tile.rows is None, _INTEGERS.get(family, 8)
    element = None if family in _INTEGERS else _element(family, given)
    # As for weights, narrow integers have a zero point unless they are told otherwise.
    symmetric = given.get("symmetric", bits == 8)
    name = canonical_name(
        family,
        element=(element.name if element else "e4m3", "e4m3"),
        symmetric=(symmetric, bits == 8),
        scale=("channel" if tile.cols == 1 else tile.cols, None),
        static=(static, False),
        axis=(given.get("axis"), None),
    )
    return ActivationFormat(name.lower(), family, bits, element, tile, symmetric, axis=given.get("axis"))


def _tile(family: str, scale: str | None, static: bool | None) -> Tile:
    if scale is None:
        return TENSOR if static else ROW
    try:
        tile = Tile(None, 1) if scale == "channel" else parse_tile(scale, "token")
    except QbenchError:
        raise QbenchError(
            f'{family}: unknown scale "{scale}". Use token, tensor, channel, or a block such as 32.'
        ) from None
    if tile.rows not in (None, 1) or (tile.rows is None and static is False):
        raise QbenchError(
            f"{family}: with scale={scale}, a dynamic scale would let a token's result depend on later tokens and on "
            f'the rest of the batch. Write "{family}" for a scale per token, or "{family}:static".'
        )
    if static and tile == ROW:
        raise QbenchError(f"{family}: a static scale serves every token. Remove scale=token or static.")
    if tile == Tile(1, 1) and not static:
        raise QbenchError(f"{family}: a dynamic block of 1 would have a scale for each value. Use a larger block.")
    return Tile(None, tile.cols) if static else tile


def _microscaling(family: str, text: str) -> ActivationFormat:
    default = _FLOATS[family][0].name
    given = given_options(text, {"element": default, "scale": OCP_RULES[0], "static": False, "axis": 1})
    if given.get("static"):
        raise QbenchError(
            f'{family}: MX scales come from each block\'s own values. Remove static, or use "fp8:static".'
        )
    element, rule = _element(family, given), given.get("scale", OCP_RULES[0])
    require_choice(family, "scale", rule, OCP_RULES)
    axis = given.get("axis")
    name = canonical_name(family, element=(element.name, default), scale=(rule, OCP_RULES[0]), axis=(axis, None))
    return ActivationFormat(name, family, element.bits, element, Tile(1, _MX_BLOCK), rule=rule, axis=axis)


def _element(family: str, given: dict[str, str]) -> Element:
    elements = {element.name: element for element in _FLOATS[family]}
    name = given.get("element", next(iter(elements)))
    require_choice(family, "element", name, elements)
    return elements[name]
