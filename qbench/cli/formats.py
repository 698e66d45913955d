"""`qbench formats`."""

from qbench.cli.progress import make_console
from qbench.report.text import visible
from qbench_quantizers.formats import all_formats
from qbench_quantizers.mixes import ALIASES, MIXES
from qbench_quantizers.scheme import scheme_names

_WIDTH = 4096  # a typical row, over which a per-channel scale is spread


def show_formats() -> None:
    console, formats = make_console(), all_formats()
    width = max(len(format.name) for format in formats)
    console.print(f"{'format':<{width}}   bits  fallback  stores", style="bold")
    for format in formats:
        columns = max(_WIDTH // format.block, 1) * format.block
        bits = 8 * format.nbytes(1, columns) / columns
        console.print(visible(f"{format.name:<{width}}  {bits:5.2f}  {format.fallback or '-':<8}  {format.summary}"))
    mixes = [name for name in scheme_names() if name in MIXES]
    console.print("\nmixes, as llama-quantize chooses them", style="bold")
    console.print(", ".join(mixes))
    console.print(", ".join(f"{alias} = {mix}" for alias, mix in ALIASES.items()))
    console.print(
        "\nAs a scheme, a mix's name means the mix. Any other format's name packs every matmul weight but the head."
        "\nOptions follow a colon: int4:group=64."
    )
