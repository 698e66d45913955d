"""The `qbench gguf` commands and their options."""

import importlib
import importlib.util
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

commands = typer.Typer(help="Make, quantize and inspect GGUF files.", rich_markup_mode=None)

if importlib.util.find_spec("qbench.cli.checkpoints"):
    checkpoints = importlib.import_module("qbench.cli.checkpoints")
    commands.command("convert")(checkpoints.convert)
    commands.command("imatrix")(checkpoints.imatrix)


@commands.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
def quantize(words: Annotated[list[str] | None, Argument()] = None) -> None:
    """Quantize a file, with llama-quantize's arguments and its bytes."""
    from qbench.cli.gguf_quantize import run_quantize

    run_quantize(words or [])


@commands.command()
def info(
    file: Annotated[Path, Argument(help="A GGUF file, or a model's first shard.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every value in full.")] = False,
) -> None:
    """List a file's metadata and tensors. Reads only its header."""
    from qbench.cli.gguf_info import show_info

    show_info(file, as_json=as_json)
