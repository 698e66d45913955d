"""The `qbench gguf` commands and their options."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from qbench.cli.options import Context, Device, Model, Revision, TrustRemoteCode

commands = typer.Typer(help="Make, quantize and inspect GGUF files.", rich_markup_mode=None)

Out = Annotated[str, Option("-o", "--out", metavar="FILE", help="The file to write.")]


@commands.command(short_help="Write a Hugging Face checkpoint as a GGUF file.")
def convert(
    model: Model,
    out: Out,
    outtype: Annotated[
        str, Option(metavar="TYPE", help="The matrices' type: f16, bf16, f32, or auto for the checkpoint's.")
    ] = "f16",
    no_tokenizer: Annotated[bool, Option("--no-tokenizer", help="Write a file that takes only token ids.")] = False,
    partial: Annotated[
        bool, Option("--partial", help="Leave out what the model does not run, such as a head.")
    ] = False,
    converter: Annotated[
        str | None, Option(metavar="DIR", help="Convert with the script in this folder of llama.cpp's source.")
    ] = None,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write a checkpoint as a GGUF file. For an architecture that qbench lacks, llama.cpp's converter does."""
    from qbench.cli.progress import Progress, finish
    from qbench.export import Conversion
    from qbench.export.run import convert_to_gguf
    from qbench.standalone.models import find_model

    ref = find_model(model, revision=revision)
    asked = Conversion(outtype, not no_tokenizer, partial, converter, trust_remote_code)
    with Progress() as progress:
        written = convert_to_gguf(ref, out, asked, progress.activity)
    finish(f"Wrote {out}: {written.description}.", written.notices)


@commands.command(short_help="Download llama.cpp's converter, for further architectures.")
def setup_converter(
    to: Annotated[str | None, Option(metavar="DIR", help="A new folder for it, in place of qbench's cache.")] = None,
) -> None:
    """Download a pinned copy of llama.cpp's converter with pip. qbench then runs it for architectures that it lacks."""
    from qbench.cli.progress import Progress, finish
    from qbench.runtimes.converter.installing import RELEASE, install, pinned_folder
    from qbench.runtimes.converter.running import VARIABLE
    from qbench.store.cache import Cache
    from qbench_quantizers.common.files import user_path

    folder = pinned_folder(Cache()) if to is None else user_path(to)
    with Progress() as progress:
        state = "now" if install(folder, progress.activity) else "already"
    use = "" if to is None else f" To use it, name that folder in {VARIABLE}."
    finish(f"llama.cpp's converter, from {RELEASE}, is {state} in {folder}.{use}", [])


@commands.command(short_help="Measure an importance matrix on a text.")
def imatrix(
    model: Model,
    text: Annotated[str, Option(metavar="FILE", help="Text or conversations, self:chat or builtin:python-docs.")],
    out: Out = "imatrix.gguf",
    context: Context = None,
    chunks: Annotated[int | None, Option(metavar="N", min=1, help="Use only the first N windows.")] = None,
    process_output: Annotated[bool, Option("--process-output", help="Measure output.weight too.")] = False,
    parse_special: Annotated[bool, Option("--parse-special", help="Read chat markers in the text as tokens.")] = False,
    device: Device = "auto",
    revision: Revision = None,
) -> None:
    """Measure an importance matrix on a text, for `qbench gguf quantize` or llama-quantize."""
    from qbench.cli.progress import Progress, finish
    from qbench.export.run import measure_imatrix
    from qbench.standalone.models import find_model

    ref = find_model(model, revision=revision)
    with Progress() as progress:
        written = measure_imatrix(
            ref, out, text, context, chunks, process_output, parse_special, device, progress.activity
        )
    finish(f"Wrote {out}: {written.description}.", written.notices)


@commands.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
def quantize(words: Annotated[list[str] | None, Argument()] = None) -> None:
    """Quantize a file, with llama-quantize's arguments and its bytes."""
    from qbench.cli.gguf.quantize import run_quantize

    run_quantize(words or [])


@commands.command()
def info(
    file: Annotated[Path, Argument(help="A GGUF file, or a model's first shard.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every value in full.")] = False,
) -> None:
    """List a file's metadata and tensors. Reads only its header."""
    from qbench.cli.gguf.info import show_info

    show_info(file, as_json=as_json)
