"""`qbench cache`."""

from typing import Annotated

import typer
from typer import Argument

from qbench.cli.output import aligned, print_lines
from qbench.report.text import size
from qbench.store import housekeeping
from qbench.store.housekeeping import KINDS, entries, size_of
from qbench_kernels.folders import cache_folder
from qbench_quantizers.common.errors import QbenchError, did_you_mean

commands = typer.Typer(help="Show the cache, or clear it.", rich_markup_mode=None)


@commands.callback(invoke_without_command=True)
def _show_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        show()


@commands.command()
def show() -> None:
    """List what the cache holds, by kind."""
    folder = cache_folder()
    sizes = {kind: found for kind in KINDS if (found := [size_of(entry) for entry in entries(folder, kind)])}
    rows = [(kind, f"{len(own):,}", size(sum(own)), KINDS[kind]) for kind, own in sizes.items()]
    total = sum(map(sum, sizes.values()))
    table = aligned([("kind", "entries", "size", "holds"), *rows], right=(1, 2)) if rows else ()
    print_lines([f"{folder}: {size(total) if rows else 'empty'}", *table])


@commands.command()
def clear(kinds: Annotated[list[str] | None, Argument(help="Only these kinds. Default: all.")] = None) -> None:
    """Remove it. Downloaded models are in Hugging Face's own cache, and stay."""
    chosen, folder = {kind.lower() for kind in kinds or KINDS}, cache_folder()
    if unknown := sorted(chosen - KINDS.keys()):
        hint = did_you_mean(unknown[0], KINDS)
        raise QbenchError(f'unknown kind "{unknown[0]}".{hint} The kinds are {", ".join(KINDS)}.')
    freed = sum(size_of(entry) for kind in chosen for entry in entries(folder, kind))
    housekeeping.clear(folder, chosen)
    print_lines([f"Removed {size(freed)} from {folder}."])
