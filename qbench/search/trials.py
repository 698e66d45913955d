"""Measures schemes by running them as a suite, so that each figure is `qbench run`'s own, and is cached for it."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qbench.artifacts.models import ModelRef
from qbench.execute.engine import Options, Run
from qbench.execute.listener import Listener
from qbench.search.recipe import suite_lines
from qbench.search.texts import Lengths, Texts
from qbench.store.results import Cell
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import write_text


@dataclass
class Trials:
    model: ModelRef
    texts: Texts
    lengths: Lengths
    options: Options
    listener: Listener
    tuning: str  # the searched text, without what the held-out one repeats
    spares: list[str]  # further parts of the held-out text, which nothing has been measured on

    def next_held_out(self) -> bool:
        """Switches to an unseen held-out text, since the recipe now depends on this one. False if none is left."""
        if not self.spares:
            return False
        self.texts = replace(self.texts, held_out=self.spares.pop(0), held_out_file=None, is_split=True)
        return True

    def measure(self, schemes: Mapping[str, dict[str, Any]], *, held_out: bool = True) -> dict[str, Cell]:
        """Returns the cells, by scheme. One that could not be measured has no KL."""
        with tempfile.TemporaryDirectory(prefix="qbench-search-") as scratch:
            suite, texts = Path(scratch, "search.toml"), {"fidelity": "scored.txt", "calibration": "calibration.txt"}
            write_text(suite.with_name(texts["fidelity"]), self.texts.held_out if held_out else self.tuning)
            write_text(suite.with_name(texts["calibration"]), self.texts.whole if held_out else self.tuning)
            lengths = self.lengths
            if not held_out and any("method" in table for table in schemes.values()):
                # Calibration leaves out what is scored, so some of the searched text must remain for it.
                lengths = lengths._replace(held_out=min(lengths.held_out, lengths.searched // 2))
            lines = suite_lines(self.model, None, schemes, texts, lengths)
            write_text(suite, "\n".join(lines))
            options = replace(self.options, out=Path(scratch, "results"))
            self.listener.expect([f"{self.model.name}::{name}" for name in ("baseline", *schemes)])
            try:
                with Run(suite, options, self.listener) as run:
                    return {cell.scheme: cell for cell in run.execute().cells}
            except QbenchError as error:
                raise QbenchError(str(error).removeprefix(f"{suite}: ")) from None


def kl_bound(cell: Cell) -> float:
    """Returns the upper end of the cell's KL's interval, which is what a gate judges. Raises if it was not measured."""
    kl = cell.metrics.get("kl")
    if kl is None or kl.value is None:
        raise QbenchError(f"{cell.id} could not be measured: {cell.reason or (kl and kl.reason)}")
    return kl.value if kl.high is None else kl.high
