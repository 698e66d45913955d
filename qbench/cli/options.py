"""The arguments and options that several commands have."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[str, Argument(help="A hub id or a folder.")]
Scheme = Annotated[
    str,
    Argument(help="""A name, a table such as '{weights="int8", head="int8"}', or SUITE::NAME for a suite's scheme."""),
]
Method = Annotated[str | None, Option(metavar="NAME", help="How to choose the codes: gptq, awq, imatrix...")]
Revision = Annotated[str | None, Option(metavar="NAME", help="A branch, tag or commit on the hub.")]
Context = Annotated[int | None, Option("-c", "--context", metavar="N", min=2, help="Tokens in a window. Default: 512.")]
DataDir = Annotated[Path | None, Option(metavar="DIR", help="Data sets, laid out as <org>/<name>/.")]
Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")]
Dtype = Annotated[str | None, Option(metavar="TYPE", help="Default: the checkpoint's, computed in float32 on a CPU.")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run code from a hub, or from outside the suite's folder.")
]
Memory = Annotated[
    str | None, Option(metavar="SIZE", help="Go block by block to stay within this, as in 4GB. Default: what is free.")
]
NoCache = Annotated[bool, Option("--no-cache", help="Measure everything again.")]
