"""Keeps a server's address, and all else that only its owner should know, out of a leaderboard."""

from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from qbench.store.results import Cell, Results
from qbench_quantizers.planning.endpoint import ENDPOINT_KEYS, EXAMPLE_URL

_PUBLIC_FACTS = ("software", "version", "logprobs", "top_k")
_QUOTES = "the server answered"  # starts a server's own words, which may hold its paths or the user's text


def without_addresses(results: Results) -> Results:
    """Changes the results in place. A scheme that is named for its host is renamed."""
    suite, names = results.resolved_suite, dict[str, str]()
    declared = suite.get("scheme") if isinstance(suite.get("scheme"), dict) else {}
    tables = [*((cell.scheme, cell.protocol.get("scheme")) for cell in results.cells), *dict(declared or {}).items()]
    for name, table in ((name, table) for name, table in tables if isinstance(table, dict) and "url" in table):
        if _host(table["url"]) in name.casefold() and name.casefold() not in ("server", "served"):
            names.setdefault(name, f"unnamed server {len(names) + 1}")
        for key in ENDPOINT_KEYS:
            table.pop(key, None)
        table["url"] = EXAMPLE_URL
    if names and declared:
        suite["scheme"] = {names.get(name, name): table for name, table in declared.items()}
    results.pending = [_renamed(one, names) for one in results.pending]
    for cell in (cell for cell in results.cells if cell.is_served):
        cell.id, cell.scheme = _renamed(cell.id, names), names.get(cell.scheme, cell.scheme)
        cell.protocol["scheme"].pop("url", None)
        _hide_its_words(cell)
    return results


def _host(url: Any) -> str:
    """Its first label, as a name for it would hold at least that."""
    with suppress(ValueError):
        return (urlsplit(str(url)).hostname or "").partition(".")[0]
    return ""


def _renamed(cell_id: str, names: dict[str, str]) -> str:
    model, _, scheme = cell_id.partition("::")
    return f"{model}::{names[scheme]}" if scheme in names else cell_id


def _hide_its_words(cell: Cell) -> None:
    def public(message: str) -> str:
        before, found, _ = message.partition(_QUOTES)
        return f"{before}{found} with an error." if found else message

    if facts := cell.protocol.get("server"):
        cell.protocol["server"] = {key: facts[key] for key in _PUBLIC_FACTS if key in facts}
    if cell.status == "error":
        cell.reason, cell.gates = "the server could not be measured", []
    cell.notices, cell.changes, cell.reason = list(map(public, cell.notices)), None, cell.reason and public(cell.reason)
    for gate in cell.gates:
        gate.message, gate.observed.reason = public(gate.message), gate.observed.reason and public(gate.observed.reason)
    for metric in (metric for metric in cell.metrics.values() if metric.reason):
        metric.reason = cell.reason if cell.status == "error" and metric.value is None else public(str(metric.reason))
