"""The `qbench gguf` commands and their options."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from qbench.cli import checkpoints

commands = typer.Typer(help="Make, quantize and inspect GGUF files.", rich_markup_mode=None)
commands.command("convert", short_help="Write a Hugging Face checkpoint as a GGUF file.")(checkpoints.convert)
commands.command("imatrix", short_help="Measure an importance matrix on a text.")(checkpoints.imatrix)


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
