"""What `qbench ship` needs of a kind of output, and of the data that goes with it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from qbench.artifacts.models import ModelSource
from qbench.execute.listener import Listener
from qbench.search.choosing import Chooser
from qbench.search.space import Space
from qbench.search.subject import Divergence, Schemes
from qbench.shipping.order import Order
from qbench.shipping.outputs import Outputs
from qbench.shipping.plan import Plan
from qbench.store.cache import Cache
from qbench.store.files import relative_to

SHIPPED = "shipped"  # the scheme's name, in the recipe and in the results
MOST_FILES = 3  # that are made for a limit on KL. Each is scored on a part of the held-out data of its own
_OWN_CODE = ("shipping", "search", "standalone", "export")

Table = dict[str, Any]  # a scheme, as in a suite


class Stock(NamedTuple):
    """A scheme that the usual tools would give."""

    name: str
    scheme: Table
    weight_bytes: int
    file_bytes: int


class Description(NamedTuple):
    """A target's own part of the card and of the printed result. It holds no local path and none of the user's text."""

    kind: str  # as in "a GGUF file for llama.cpp"
    calibration: str  # as in "8,192 tokens of plain text"
    held_out: str
    stock: str  # how the stock schemes were made, as a sentence
    usage: list[str]  # the lines of a command or a program that runs the output
    metadata: Mapping[str, Any]  # for the card's front matter


class Target(ExitStack, ABC):
    """One order's model and data. It is used in a `with` block, and its methods are called in the order below."""

    divergence = Divergence()
    unit = "tokens"  # what a plan counts

    def __init__(self, order: Order, source: ModelSource, cache: Cache, listener: Listener) -> None:
        super().__init__()
        self.order, self.source, self.cache, self.listener = order, source, cache, listener
        self.files = 1 if order.budget.max_kl is None else MOST_FILES
        # A run's cells do not depend on these packages, so the code's usual fingerprint leaves them out.
        root = Path(__file__).parents[1]
        self.code = cache.files_digest(root, [file for name in _OWN_CODE for file in root.glob(f"{name}/**/*.py")])

    @abstractmethod
    def check(self) -> Any:
        """Refuses a model, data or outputs that cannot serve, with no weights. Returns the data, for a cache's key."""

    @abstractmethod
    def space(self) -> Space:
        """Returns the tensors, with their sizes in every format that some plan may give them."""

    @abstractmethod
    def overhead(self, space: Space) -> int:
        """Returns about how many bytes the output has besides its weights."""

    @abstractmethod
    def plan(self, seconds: float) -> Plan:
        """Returns the best plan for this time, or else the quickest."""

    @abstractmethod
    def chooser(self, plan: Plan) -> Chooser:
        """Prices the formats. What it measures must be cached, for a run that resumes."""

    @abstractmethod
    def file_bytes(self, scheme: Table) -> int:
        """Returns the size of the scheme's output, without calibrating."""

    def shortened(self, plan: Plan, seconds: float, done: str, slowness: float) -> Plan:
        """Returns a quicker plan, if the steps after `done` no longer fit the time that is left.

        `slowness` is how many times as long as planned the steps so far have taken.
        """
        return plan

    @abstractmethod
    def stock(self, overhead: int) -> list[Stock]:
        """Returns the stock schemes. Of two that have the same size, the better one comes later."""

    @abstractmethod
    def data_files(self, outputs: Outputs, plan: Plan, part: int) -> dict[Path, str]:
        """Returns the files beside `outputs` that its suites read, with one part of the held-out data.

        Every later suite is for that part.
        """

    @abstractmethod
    def suite_lines(self, folder: Path, outputs: Outputs, schemes: Schemes, plan: Plan, *, is_stock: bool) -> list[str]:
        """Returns a suite in `folder` for the schemes. With `is_stock`, those that calibrate are stock schemes."""

    @abstractmethod
    def write(self, recipe: Path, out: Path, resume: Path) -> list[str]:
        """Exports the recipe's scheme, keeping finished work in `resume`. Returns the notices."""

    @abstractmethod
    def loading(self, path: str) -> Table:
        """Returns the scheme that loads the output back from this path."""

    @abstractmethod
    def describe(self, plan: Plan) -> Description: ...

    def model_entry(self, folder: Path) -> Table:
        """Returns the model as a suite in `folder` lists it, pinned to its commit."""
        model = self.order.model
        path = model.path if model.folder is None else relative_to(folder, model.folder)
        return {"path": path, "name": model.name, "revision": self.source.commit}
