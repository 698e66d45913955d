"""The options of `qbench compare`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from qbench.cli.options import Context, DataDir, Device, Memory, NoCache, Revision, TrustRemoteCode
from qbench.cli.suites.commands import Show, Verbose

_CANDIDATES = (
    "GGUF files, folders or globs of them, repositories (org/repo, 'org/repo:*Q4*'), quantized checkpoints, "
    "schemes (int8, q4_k_m, int4+gptq) and servers' URLs."
)
_DATA = "Text, records or a data set. Default: a chat model's own replies (self:chat), or else the built-in text."


def compare(
    reference: Annotated[str, Argument(help="The float model: a hub id, a checkpoint's folder or a GGUF file.")],
    candidates: Annotated[list[str], Argument(help=_CANDIDATES)],
    data: Annotated[str | None, Option(metavar="FILE", help=_DATA)] = None,
    tokens: Annotated[int | None, Option(metavar="N", min=2, help="How many tokens to score. Default: 4096.")] = None,
    context: Context = None,
    precision: Annotated[
        str | None, Option(metavar="P%", help="Score until each KL is known this closely, as in 5%, up to --tokens.")
    ] = None,
    tasks: Annotated[list[str] | None, Option(metavar="NAMES", help="lm-eval tasks, as in arc_easy,piqa.")] = None,
    speed: Annotated[bool, Option("--speed", help="Measure speed and memory too.")] = False,
    runtime: Annotated[
        str | None, Option(metavar="NAME", help="torch or llama.cpp. Default: torch, if it can read every file.")
    ] = None,
    kv_cache: Annotated[
        str | None, Option(metavar="TYPE", help="The candidates' KV cache in llama.cpp, as in q8_0 or q8_0/q4_0.")
    ] = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="Leave out larger files, as in 8GB, and choose the best that fits.")
    ] = None,
    drop_downloads: Annotated[
        bool, Option("--drop-downloads", help="Remove each GGUF file that is downloaded once it is scored.")
    ] = False,
    served_model: Annotated[str | None, Option(metavar="NAME", help="Which of a server's models to ask.")] = None,
    api_key_env: Annotated[
        str | None, Option(metavar="NAME", help="The environment variable that holds a server's key.")
    ] = None,
    show: Show = None,
    memory: Memory = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where results go. Default: results/compare.")] = None,
    collect_only: Annotated[
        bool, Option("--collect-only", help="List the candidates with their sizes, and stop.")
    ] = False,
    revision: Revision = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    no_cache: NoCache = False,
    trust_remote_code: TrustRemoteCode = False,
    verbose: Verbose = False,
) -> None:
    """Rank quantized files, checkpoints, schemes and servers by KL against file size.

    It writes suite.toml beside the results, and runs that.
    """
    from qbench.cli.progress import Progress
    from qbench.cli.suites.run import run_suite
    from qbench.comparison.suite import DEFAULT_OUT, Comparison, naming_flags, write_suite
    from qbench.execute.engine import Options
    from qbench_quantizers.common.files import user_path

    scoring = (data, tokens, context, precision, tasks or (), speed)
    serving = (runtime, kv_cache, max_size, drop_downloads, served_model, api_key_env)
    asked = Comparison(reference, candidates, revision, *scoring, *serving)
    options = Options(
        out=user_path(out or DEFAULT_OUT),
        data_dir=data_dir,
        device=device,
        use_cache=not no_cache,
        trust_remote_code=trust_remote_code,
        collect_only=collect_only,
        show=show,
        memory=memory,
    )
    with naming_flags(options.out):
        with Progress() as progress:
            progress.activity("looking at the candidates")
            suite = write_suite(asked, options, progress)
        if suite is not None:
            raise typer.Exit(
                run_suite(str(suite), options, exit_first=False, junit_xml=None, verbose=verbose, is_listed=True)
            )
