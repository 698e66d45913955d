"""The `qbench gguf` commands and their options."""

import importlib
import importlib.util
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

commands = typer.Typer(help="Make, quantize and inspect GGUF files.", rich_markup_mode=None)

if importlib.util.find_spec("qbench.cli.checkpoints"):
    checkpoints = importlib.import_module("qbench.cli.checkpoints")
    commands.command("convert")(checkpoints.convert)
    commands.command("imatrix")(checkpoints.imatrix)


class _KeepsItsWords(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["typed"] = list(args)
        return super().parse_args(ctx, args)


Words = list[str] | None


@commands.command(cls=_KeepsItsWords, context_settings={"ignore_unknown_options": True})
def quantize(
    context: typer.Context,
    arguments: Annotated[Words, Argument(metavar="IN.gguf [OUT.gguf] TYPE [THREADS]", hidden=True)] = None,
    imatrix: Annotated[str | None, Option(metavar="FILE", help="An importance matrix, GGUF or legacy.")] = None,
    include_weights: Annotated[
        Words, Option(metavar="TEXT", help="Use only the entries with this in their name.")
    ] = None,
    exclude_weights: Annotated[Words, Option(metavar="TEXT", help="Use all entries but those.")] = None,
    pure: Annotated[bool, Option("--pure", help="Give every tensor the mix's base type.")] = False,
    leave_output_tensor: Annotated[bool, Option("--leave-output-tensor", help="Copy output.weight as it is.")] = False,
    output_tensor_type: Annotated[str | None, Option(metavar="TYPE", help="The head's type.")] = None,
    token_embedding_type: Annotated[str | None, Option(metavar="TYPE", help="The token embedding's type.")] = None,
    tensor_type: Annotated[Words, Option(metavar="REGEX=TYPE", help="The type of the tensors that match.")] = None,
    tensor_type_file: Annotated[Words, Option(metavar="FILE", help="More of those, between spaces or lines.")] = None,
    prune_layers: Annotated[Words, Option(metavar="N,N...", help="Drop these layers, and renumber the rest.")] = None,
    override_kv: Annotated[Words, Option(metavar="KEY=TYPE:VALUE", help="Set metadata: int, float, bool, str.")] = None,
    keep_split: Annotated[bool, Option("--keep-split", help="Write a shard for each of the input's.")] = False,
    allow_requantize: Annotated[bool, Option("--allow-requantize", help="Accept a quantized input.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the types and sizes, and write nothing.")] = False,
    mem: Annotated[str, Option(metavar="SIZE", help="The most memory to use for tensors.")] = "4G",
    device: Annotated[str, Option(metavar="D", help="auto, cpu, cuda or mps.")] = "auto",
) -> None:
    """Quantize a file, with llama-quantize's arguments and its bytes.

    OUT is ggml-model-TYPE.gguf beside IN by default. TYPE is one of these in any case, or its number:

    \b
    Q2_K Q2_K_S Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K
    Q3_K Q4_K Q5_K (the same as their _M)
    Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 MXFP4_MOE TQ1_0 TQ2_0
    IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ3_XXS IQ3_XS IQ3_S IQ3_M IQ4_XS IQ4_NL
    F16 BF16 F32 COPY
    """
    from qbench.cli.gguf_quantize import run_quantize

    run_quantize(context.params, context.meta["typed"])


@commands.command()
def info(
    file: Annotated[Path, Argument(help="A GGUF file, or a model's first shard.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every value in full.")] = False,
) -> None:
    """List a file's metadata and tensors. Reads only its header."""
    from qbench.cli.gguf_info import show_info

    show_info(file, as_json=as_json)
