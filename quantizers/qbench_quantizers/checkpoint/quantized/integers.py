"""The layouts of GPTQ and AWQ: integers in 32-bit words, with a scale and a zero point for each group of inputs."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from qbench_quantizers.checkpoint.quantized.layout import WIDE_FLOATS, CodedWeight, Layout
from qbench_quantizers.checkpoint.quantized.matrices import Encoding, Matrix, grouped_by, unpack_bits
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.granularity import ROW, Tile

_WORDS = ("I32",)
# Where each of eight neighbouring outputs lies in one of AWQ's words.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_OVERFLOW = (
    "Some of the checkpoint's zero points are 0, which GPTQ's first format cannot hold, and runtimes read those "
    "differently. The figures are for GPTQModel's reading."
)


class Gptq(Layout):
    """`qweight` [in * bits / 32, out] has a stream of bits down each column, and `qzeros` one along each row.

    `scales` and `qzeros` have a row for each group, and `g_idx` gives each input's group.
    """

    _BITS: tuple[int, ...] = (4, 2, 3, 8)

    def configure(self) -> None:
        self.setting("pack_dtype", ("int32",), final=True)  # transformers passes neither on to the library
        self.setting("is_marlin_format", (False,), final=True)
        self._configure_groups()
        formats = {self.setting(key, ("", "gptq", "gptq_v2")) for key in ("checkpoint_format", "format")} - {""}
        if len(formats) > 1:
            raise self.refusal("a format and a checkpoint_format that differ", "Correct config.json.")
        self.stores_one_less = formats != {"gptq_v2"}
        is_gptqmodel = "gptqmodel" in str(self.settings.get("meta")).lower()
        if self.bits == 3 and self.stores_one_less and is_gptqmodel and not self.is_symmetric:
            # Its versions differ in what they subtract.
            raise self.unknown("GPTQModel's 3-bit zero points in the first format", 'Save it as "gptq_v2".')

    def _configure_groups(self) -> None:
        for key in ("adapter", "rotation"):
            if self.settings.get(key):
                raise self.refusal(f"the setting {key}")
        self.bits, self.group = self.setting("bits", self._BITS), self.settings.get("group_size", 128)
        if type(self.group) is not int or not (self.group > 0 or self.group == -1):
            raise self.refusal(f"group_size = {self.group!r:.80}", "It reads a positive number, or -1.")
        # Either gives some layers other settings, which their tensors' shapes then tell.
        self.is_mixed = bool(self.settings.get("dynamic") or self.settings.get("extra_config"))
        self.is_symmetric = self.settings.get("sym") is True and not self.is_mixed

    @property
    def has_integers(self) -> bool:
        return True

    def weights(self) -> Iterator[CodedWeight]:
        for module in self.ending(".qweight"):
            groups, rows = self.need(f"{module}.scales", WIDE_FLOATS, axes=2)
            words = self.need(f"{module}.qzeros", _WORDS, axes=2)[1]
            bits = 32 * words // rows if self.is_mixed and 32 * words // rows in self._BITS else self.bits
            self.need(f"{module}.qzeros", _WORDS, (groups, -(-rows * bits // 32)))
            cols = self._width(module, rows, bits)
            group = cols if self.group == -1 else self.group
            if self.is_mixed and -(-cols // group) != groups:
                group = cols // groups if cols % groups == 0 else 1 << (cols // groups).bit_length()
            self.need(f"{module}.scales", WIDE_FLOATS, (-(-cols // group), rows))
            if self.present(f"{module}.g_idx") or (self.settings.get("desc_act") and groups > 1):
                self.need(f"{module}.g_idx", ("I32", "I64"), (cols,))
            encoding = Encoding(bits, ROW if groups == 1 else Tile(1, group), symmetric=False)
            parts = self.present(*(f"{module}.{part}" for part in ("qweight", "qzeros", "scales", "g_idx")))
            read = partial(self._matrices, module, encoding, rows, cols)
            yield CodedWeight(f"{module}.weight", (rows, cols), encoding, parts, read)

    def _width(self, module: str, rows: int, bits: int) -> int:
        words = self.need(f"{module}.qweight", _WORDS, axes=2)[0]
        self.need(f"{module}.qweight", _WORDS, (words, rows))
        return 32 * words // bits

    def _matrices(self, module: str, encoding: Encoding, rows: int, cols: int) -> Iterator[Matrix]:
        codes, zero = self._unpack(module, encoding.bits, rows, cols)
        matrix = Matrix(encoding, codes, self.read(f"{module}.scales").float().T, zero.float())
        in_order = torch.arange(cols) // (encoding.tile.cols or cols)
        yield grouped_by(matrix, self.read(f"{module}.g_idx") if self.present(f"{module}.g_idx") else in_order)

    def _unpack(self, module: str, bits: int, rows: int, cols: int) -> tuple[Tensor, Tensor]:
        """The codes [out, in] and the zero points [out, groups]."""
        words, top = self.read(f"{module}.qzeros"), (1 << bits) - 1
        zero = unpack_bits(words, bits, rows)
        if self.stores_one_less and (zero == top).any():
            self.notices[_OVERFLOW] = None
        if self.stores_one_less and bits == 3:
            zero = zero + 1 & top
        elif self.stores_one_less:  # a word at a time, which gives back what a zero point of 0 borrowed
            zero = unpack_bits(words + 0xFFFFFFFF // top, bits, rows)
        if self.is_symmetric and (zero != 1 << bits - 1).any():
            raise QbenchError(
                "its zero points are not those of the symmetric weights that config.json declares. Check that its "
                'checkpoint_format, "gptq" or "gptq_v2", is the one that it was saved in.'
            )
        return unpack_bits(self.read(f"{module}.qweight").T, bits, cols), zero.T


class Awq(Gptq):
    """The GEMM packing: `qweight` [in, out / 8] has eight outputs in a word, interleaved, as `qzeros` does."""

    _BITS = (4,)

    def configure(self) -> None:
        self._configure_groups()
        for key in ("version", "format"):
            self.setting(key, ("gemm",))
        if self.settings.get("backend") == "llm-awq":
            raise self.unknown('backend = "llm-awq"', "It reads AutoAWQ's GEMM packing.")

    def _width(self, module: str, rows: int, bits: int) -> int:
        cols = self.need(f"{module}.qweight", _WORDS, axes=2)[0]
        self.need(f"{module}.qweight", _WORDS, (cols, rows // 8))
        self.need(f"{module}.qzeros", _WORDS, (self.headers[f"{module}.scales"].shape[0], rows // 8))
        return cols

    def _unpack(self, module: str, bits: int, rows: int, cols: int) -> tuple[Tensor, Tensor]:
        codes, zero = (
            unpack_bits(self.read(f"{module}.{part}"), bits, rows).reshape(-1, rows // 8, 8)[..., _AWQ_PLACES]
            for part in ("qweight", "qzeros")
        )
        return codes.flatten(1).T.contiguous(), zero.flatten(1).T


class AutoRound(Gptq):
    """AutoRound's own name for GPTQ's layout. Its `packing_format` says which kind of zero points it has."""

    def configure(self) -> None:
        self._configure_groups()
        self.setting("data_type", ("int", "int_sym", "int_asym"))
        self.setting("act_bits", (16, 32))
        if self.settings.get("rotation_config") or self.settings.get("hadamard_config"):
            raise self.unknown("rotations")
        key = "packing_format" if "packing_format" in self.settings else "backend"
        packings = ("auto_round:auto_gptq", "auto_round", "auto_round:gptqmodel")
        self.stores_one_less = self.setting(key, packings) == packings[0]


class AutoRoundAwq(Awq):
    """AutoRound's own name for AWQ's layout."""

    def configure(self) -> None:
        self._configure_groups()
        self.setting("act_bits", (16, 32))
