"""The model card. It is for publishing, and so holds no local path and none of the user's text."""

import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from qbench._version import __version__
from qbench.artifacts.models import ModelSource
from qbench.report import text
from qbench.report.content import plans
from qbench.report.views.markdown import escape, table_text
from qbench.shipping.outputs import MARK, RECIPE
from qbench.shipping.shipment import Shipment
from qbench.shipping.target import SHIPPED, Target
from qbench.store.files import as_argument, read_text, relative_to

_README = "README.md"
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)
_LICENCE_KEYS = {"license": r"[\w.+ -]{1,80}", "license_name": r"[\w.+ -]{1,80}", "license_link": r"https://\S{1,300}"}


def card_text(shipment: Shipment, target: Target, is_stock: bool) -> str:
    source, about, listing = target.source, shipment.description, shipment.listing()
    model, licence = source.ref, _licence(source) or (_licence(source.base) if source.base else {})
    base = model.name if model.folder else model.path
    origin = {} if model.folder else {"base_model": model.path, "base_model_relation": "quantized"}
    pinned = f" at commit {source.commit[:7]}" if source.commit else ""
    if named := licence.get("license_name") or licence.get("license"):
        terms = f"The base model's licence is {named}, and it applies to these weights."
    else:
        terms = "The base model's licence was not found in its card. Look it up before you share these weights."
    formats = [
        [name, str(len(rows)), text.percent(plans.share_of_parameters(rows, shipment.shipped.cell.plan))]
        for name, rows in plans.by_format(shipment.shipped.cell.plan).items()
    ]
    chosen = "The formats are those of a stock scheme." if is_stock else "A search chose each tensor's format."
    rounded = f"rounded by {shipment.method}" if shipment.method else "rounded to nearest"
    calibrated = f", calibrated on {about.calibration}" * bool(shipment.method and not is_stock)
    parts = [
        f"---\n{yaml.safe_dump({**origin, **licence, **about.metadata}, sort_keys=False)}---",
        f"# {escape(shipment.path.name)}",
        escape(f"This is {base}{pinned}, quantized as {about.kind}: {shipment.headline()} {terms}"),
        "## Running it",
        _code(about.usage),
        "## Figures",
        escape(
            f"The {shipment.divergence.label} is measured from the float model's outputs, so lower is better. The "
            f"output was loaded back and scored on {shipment.held_out()}, which had no part in making it. {about.stock}"
        ),
        _table(listing.head, listing.rows),
        *map(escape, shipment.comparisons()),
        "## How it was made",
        f"{MARK}, version {__version__}. " + escape(f"{chosen} The weights were {rounded}{calibrated}."),
        _table(["format", "tensors", "share of parameters"], formats),
        "With the recipe and the data that it names, this makes it again:",
        _code([export_command(target, local=False)]),
    ]
    return "\n\n".join(parts) + "\n"


def export_command(target: Target, *, local: bool) -> str:
    """Returns the command that makes the output again, in the recipe's folder. Only a `local` one gives a path."""
    model, outputs = target.order.model, target.order.outputs
    recipe = outputs.beside(RECIPE)
    path = (
        model.path if model.folder is None else relative_to(recipe.parent, model.folder) if local else f"./{model.name}"
    )
    scheme, out = (
        f"{as_argument(Path(recipe.name))}::{SHIPPED}",
        "again" + ("" if outputs.is_folder else f".{outputs.target}"),
    )
    options = target.order.options
    flags = ["--trust-remote-code"] * options.trust_remote_code + ["--partial"] * outputs.partial
    flags += ["--memory", str(options.memory)] * bool(options.memory) + ["--device", options.device] * (
        options.device != "auto"
    )
    return shlex.join(["qbench", "export", path, scheme, "--to", outputs.target, "-o", out, *flags])


def _code(lines: Iterable[str]) -> str:
    """An indented block, which no character in a name can end."""
    return "\n".join(f"    {text.visible(line)}".rstrip() for line in lines)


def _table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    titles = list(map(escape, head))
    return table_text([titles, ["---", *["--:"] * (len(titles) - 1)], *(map(escape, row) for row in rows)])


def _licence(source: ModelSource) -> dict[str, str]:
    """Returns the keys of the model's own card that give its licence."""
    stated: Any = None
    with suppress(Exception):  # a card that is missing, out of reach or malformed only leaves the licence unknown
        if source.ref.folder is not None:
            path = source.ref.folder / _README
        else:
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(source.ref.path, _README, revision=source.commit, etag_timeout=3))
        if found := _FRONT_MATTER.match(read_text(path, 1 << 16)):
            stated = yaml.safe_load(found[1])
    values = {key: stated.get(key) for key in _LICENCE_KEYS} if isinstance(stated, dict) else {}
    return {key: one for key, one in values.items() if isinstance(one, str) and re.fullmatch(_LICENCE_KEYS[key], one)}
