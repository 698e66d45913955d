"""`qbench formats`."""

from qbench.cli.progress import make_console
from qbench.report.text import visible
from qbench_quantizers.activations.formats import activation_names
from qbench_quantizers.formats import all_formats, needs_importance
from qbench_quantizers.planning.methods import METHODS
from qbench_quantizers.planning.mixes import ALIASES, MIXES
from qbench_quantizers.planning.scheme import W8A8

_WIDTH = 4096  # the side of a typical matrix, over which its scales are spread


def show_formats() -> None:
    console, formats = make_console(), all_formats()
    width = max(len(format.name) for format in formats)
    console.print(f"{'format':<{width}}   bits  fallback  importance  stores", style="bold")
    for format in formats:
        columns = max(_WIDTH // format.block, 1) * format.block
        bits = 8 * format.nbytes(_WIDTH, columns) / (_WIDTH * columns)
        importance = "needed" if needs_importance(format) else "used" if format.uses_importance else "-"
        facts = f"{bits:5.2f}  {format.fallback or '-':<8}  {importance:<10}"
        console.print(visible(f"{format.name:<{width}}  {facts}  {format.summary}"))
    console.print("\nmixes, as llama-quantize chooses them", style="bold")
    console.print(", ".join(sorted(name for name, mix in MIXES.items() if not mix.needs_importance)))
    calibrated = sorted(name for name, mix in MIXES.items() if mix.needs_importance)
    console.print(f'only with method = "imatrix": {", ".join(calibrated)}')
    console.print(", ".join(f"{alias} = {mix}" for alias, mix in ALIASES.items()))
    console.print("\nschemes that round activations too", style="bold")
    console.print(", ".join(W8A8))
    console.print("\nformats for activations, kv_cache and matmuls", style="bold")
    console.print(f"{', '.join(activation_names())}; scaled for each token or block, or static, as in int8:static")
    console.print("\nmethods", style="bold")
    console.print(visible(", ".join(METHODS.names())))
    console.print(
        "\nAs a scheme, a mix's name means the mix. Any other format's name packs every matmul weight but the head."
        "\nOptions follow a colon: int4:group=64, fp8:scale=block, mx4:element=e3m0, q4_k_m:effort=high."
    )
