"""The options of `qbench ship`."""

from typing import Annotated

from typer import Option

from qbench.cli import options
from qbench.cli.output import listing_lines, print_lines

_DATA = "Text, records or a data set. Default: a chat model's own replies (self:chat), or else the built-in text."


def ship(
    model: options.Model,
    out: Annotated[str, Option("-o", "--out", metavar="PATH", help="The file or the folder to write.")],
    size: Annotated[
        str | None, Option("--size", metavar="SIZE", help="The most bytes of the whole output: 100MB, 4GiB.")
    ] = None,
    bits: Annotated[float | None, Option(metavar="N", help="The most bits per weight, over all parameters.")] = None,
    max_kl: Annotated[float | None, Option(metavar="KL", help="The most KL from the float model.")] = None,
    to: Annotated[
        str | None, Option(metavar="TARGET", help="gguf, compressed-tensors or onnx. Default: by the ending of -o.")
    ] = None,
    data: Annotated[str | None, Option(metavar="FILE", help=_DATA)] = None,
    time: Annotated[
        str | None, Option("--time", metavar="TIME", help="How long it may take: 90s, 2h. Default: 30m.")
    ] = None,
    memory: options.Memory = None,
    held_out: Annotated[str | None, Option(metavar="FILE", help="Score on this. Default: a part of --data.")] = None,
    method: Annotated[str | None, Option(metavar="NAME", help="Such as gptq. Default: the best for the time.")] = None,
    tokens: Annotated[
        int | None, Option(metavar="N", min=2, help="Tokens to calibrate on. Default: by the time.")
    ] = None,
    held_out_tokens: Annotated[
        int | None, Option(metavar="N", min=2, help="Tokens to score. Default: by the time.")
    ] = None,
    context: options.Context = None,
    workload: Annotated[
        str | None, Option(metavar="NAME", help="For onnx. Default: by the checkpoint's class.")
    ] = None,
    partial: Annotated[
        bool, Option("--partial", help="Leave out what is not measured, such as a vision tower or another head.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier output.")] = False,
    revision: options.Revision = None,
    data_dir: options.DataDir = None,
    device: options.Device = "auto",
    no_cache: options.NoCache = False,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Write the best standard file for a budget, and score it on held-out data beside the stock mix of that size.

    It leaves a recipe and a model card beside the file. After a kill, the same command resumes.
    """
    from qbench.cli.progress import LoggedProgress, print_notices
    from qbench.execute.engine import Options
    from qbench.shipping.order import make_order
    from qbench.shipping.run import run_order

    run = Options(
        data_dir=data_dir, device=device, use_cache=not no_cache, trust_remote_code=trust_remote_code, memory=memory
    )
    choices = (data, held_out, workload, method, tokens, held_out_tokens, context)
    order = make_order(model, revision, (bits, size, max_kl), (out, to, overwrite, partial), run, time, *choices)
    with LoggedProgress() as progress:
        shipment = run_order(order, progress)
    print_notices(shipment.notices)
    print_lines([*listing_lines(shipment.listing()), "", *shipment.summary()])
