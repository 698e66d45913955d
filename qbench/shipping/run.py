"""Runs `qbench ship`: checks, plans, searches, rounds, writes, scores, and only then puts the file in its place."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from qbench.artifacts.models import check_unchanged, locate
from qbench.data.hub import Hub
from qbench.execute import engine, identity
from qbench.execute.listener import Listener
from qbench.report import text
from qbench.search.choosing import Chooser
from qbench.search.space import Choice, rounded_up
from qbench.shipping import card, outputs
from qbench.shipping.language import CompressedTensors, Gguf
from qbench.shipping.onnx import Onnx
from qbench.shipping.order import USUAL_SECONDS, Order
from qbench.shipping.outputs import CARD, MARK, RECIPE, RESULTS, SUITE, Outputs
from qbench.shipping.plan import ROUNDING, SEARCHING, Plan, search_method, undistilled
from qbench.shipping.shipment import Scored, Shipment
from qbench.shipping.target import SHIPPED, Stock, Table, Target
from qbench.store.cache import Cache, digest
from qbench.store.files import relative_to
from qbench.store.housekeeping import in_use
from qbench.store.results import Results
from qbench.suite.writing import toml_table
from qbench.system.machine import runtime_settings
from qbench.workers.client import one_server
from qbench_quantizers.common.atomic import write_files, write_text
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats.base import COMPRESSED_TENSORS, GGUF, ONNX
from qbench_quantizers.planning.methods import NEAREST

_TARGETS: dict[str, Callable[..., Target]] = {GGUF: Gguf, COMPRESSED_TENSORS: CompressedTensors, ONNX: Onnx}
_FILLED = 0.99  # of a size
_SIZE_TRIES = 6
_FIRST_AIM, _AIM, _NEAR_ENOUGH = 0.7, 0.88, 0.75  # shares of a KL limit
_OVERRUN = 2  # times --time. A quickest plan that takes longer is refused
_LEAST_REFUSED_SECONDS = 120
# Notices that every rotation gives, and that are of no use to someone who did not ask for one.
_OF_ROTATION = re.compile("the residual stream is not rotated|weights are rotated")
_CLEAR_LEAD = 0.5  # times the nearest stock scheme's figure. No smaller one comes near a file that is below it
# By default glibc returns a large tensor's pages as it is freed, and faulting them in again takes a sixth of the time.
_KEEP_PAGES = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={128 << 20}:glibc.malloc.trim_threshold={512 << 20}"


def run_order(order: Order, listener: Listener) -> Shipment:
    started, cache = time.monotonic(), Cache(reuse=order.options.use_cache)
    listener.activity("checking the model and the data")
    source, tunables = locate(order.model, cache, Hub()), os.environ.get("GLIBC_TUNABLES", _KEEP_PAGES)
    environment = {} if order.memory else {"GLIBC_TUNABLES": tunables}
    with (
        in_use(cache.folder),
        one_server(environment),
        _TARGETS[order.outputs.target](order, source, cache, listener) as target,
    ):
        return _Shipping(target, started).run()


@dataclass(frozen=True)
class _Made:
    """An output in the cache, and how it measured."""

    draft: Outputs
    scheme: Table
    is_stock: bool
    part: int  # of the held-out data
    shipped: Scored
    stock: list[tuple[Stock, Scored]]  # the nearest in size comes first
    notices: list[str]


class _Shipping:
    """One run of the command. All that it finishes goes into the cache, where a run after a kill finds it."""

    _key: str  # of everything that the output depends on, besides the plan
    _plan: Plan

    def __init__(self, target: Target, started: float) -> None:
        self._target, self._started, self._notices = target, started, list[str]()
        self._order, self._cache, self._listener = target.order, target.cache, target.listener
        self._options, self._divergence = target.order.options, target.divergence

    def run(self) -> Shipment:
        order, target = self._order, self._target
        self._check_replaceable(None)
        asked = [order.model.name, asdict(order.budget), order.outputs.target, order.seconds, order.memory]
        asked += [
            order.workload,
            order.method,
            order.tokens,
            order.held_out_tokens,
            order.context,
            order.outputs.partial,
        ]
        machine = identity.code_fingerprint(self._cache), target.code, runtime_settings(), self._options.device
        self._key = digest(
            "ship", target.source.fingerprint, asked, target.check(), machine, self._options.trust_remote_code
        )
        self._check_replaceable(self._key)
        before = time.monotonic()
        target.source.fetch(trust_remote_code=self._options.trust_remote_code)
        self._started += time.monotonic() - before  # a download is not counted
        self._space = target.space()
        self._budget = replace(order.budget, overhead=target.overhead(self._space))
        with _without_formats_flag():
            self._budget.check_reachable(self._space.smallest, self._space.parameters)
        with self._work_folder() as self._work:
            self._plan, self._planned = self._first_plan(), time.monotonic()
            self._step("Searching")
            chooser = target.chooser(self._plan)
            made = self._within_size(chooser) if order.budget.max_kl is None else self._within_kl(chooser)
            self._notices += [*chooser.space.notices, *chooser.costs.notices, *chooser.notices]
            return self._publish(self._or_stock(made))

    def _check_replaceable(self, key: str | None) -> None:
        """Refuses to replace an output, unless this very order wrote it. With no key, unless some order did."""
        path = self._order.outputs.path
        if not self._order.outputs.overwrite and path.exists() and outputs.files_of(path):
            writers = self._cache.get(digest("shipped by", self._content(path)))
            if writers is None or key not in (None, writers):
                raise QbenchError(f"{path}: it already exists. Choose another name, or pass --overwrite to replace it.")

    def _content(self, path: Path) -> str:
        return self._cache.files_digest(path, outputs.files_of(path))

    @contextmanager
    def _work_folder(self) -> Iterator[Path]:
        """Yields the order's folder in the cache, which stays only if the run does not finish."""
        folder = self._cache.folder / "unfinished" / self._key
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not self._options.use_cache:
                shutil.rmtree(folder, ignore_errors=True)
            yield folder
            shutil.rmtree(folder, ignore_errors=True)

    def _seconds_left(self) -> float:
        return (self._order.seconds or USUAL_SECONDS) - (time.monotonic() - self._started)

    def _step(self, words: str) -> None:
        self._listener.announce(f"[{text.duration(time.monotonic() - self._started)}] {words}.")

    def _stored_plan(self, stage: str, make: Callable[[], Plan]) -> tuple[Plan, bool]:
        """Returns a plan, and whether it is an earlier run's. A plan depends on timings, and the file on the plan."""
        if (stored := self._cache.get(key := digest(stage, self._key))) is not None:
            return Plan(**stored), True
        self._cache.put(key, asdict(plan := make()))
        return plan, False

    def _first_plan(self) -> Plan:
        def make() -> Plan:
            plan, allowed = self._target.plan(self._seconds_left()), self._order.seconds
            needed = plan.total + time.monotonic() - self._started
            if needed <= (allowed or USUAL_SECONDS):
                return plan
            cause = f"the quickest plan takes about {text.duration(needed)} on this machine"
            if allowed and needed > max(_OVERRUN * allowed, _LEAST_REFUSED_SECONDS):
                raise QbenchError(
                    f"--time is {text.duration(allowed)}, and {cause}. Give --time {needed / 50 + 1:.0f}m."
                )
            late = (
                f"The time is {text.duration(allowed or USUAL_SECONDS)}, and {cause}. More --time gives a better file"
            )
            return replace(plan, notices=(*plan.notices, late))

        plan, is_earlier = self._stored_plan("first plan", make)
        lead = "Resuming an earlier run's plan" if is_earlier else f"The plan, for about {text.duration(plan.total)}"
        self._listener.announce(f"{lead}: {plan.words(self._target.unit)}")
        for notice in plan.notices:
            self._listener.notice(text.sentence(notice))
        return plan

    def _keep_time(self, done: str) -> None:
        """Shortens the plan if the steps so far, of which `done` is the last, were slower than it allows."""
        plan = self._plan
        expected = sum(map(plan.seconds.__getitem__, list(plan.seconds)[: list(plan.seconds).index(done) + 1]))
        slowness = (time.monotonic() - self._planned) / expected
        shorten = partial(self._target.shortened, plan, self._seconds_left(), done, slowness)
        self._plan = self._stored_plan(f"plan after {done}", shorten)[0]
        if (self._plan.method, self._plan.tokens) != (plan.method, plan.tokens):
            self._step(f"To end in time, it rounds by {self._plan.method} on {self._plan.tokens:,} {self._target.unit}")

    def _within_size(self, chooser: Chooser) -> _Made:
        choice, nbytes = self._fitted(chooser)
        self._keep_time(SEARCHING)
        if (size := self._budget.size) is not None and nbytes < _FILLED * size:
            why = "the largest formats take no more" if choice.nbytes >= chooser.space.largest else "no mix is nearer"
            self._notices.append(f"The output takes {text.percent(nbytes / size)} of --size, since {why}")
        if (rounder := undistilled(self._plan.method)) != self._plan.method and not self._order.method:
            # Rounding comes first by itself, so that distillation can be cut to the time that is left.
            if "method" in choice.scheme and self._cache.get(digest(f"plan after {ROUNDING}", self._key)) is None:
                shutil.rmtree(self._write(self._under_method(choice) | {"method": rounder}, 0, False)[0].path.parent)
            self._keep_time(ROUNDING)
        return self._make(self._under_method(choice), 0)

    def _fitted(self, chooser: Chooser) -> tuple[Choice, int]:
        """Returns the choice for a size, and the size of its output. The header may depend on the formats."""
        budget, size = self._budget, self._budget.size
        with _without_formats_flag():
            choice, fitting = chooser.choose(budget, self._plan.runs), []
        for _ in range(_SIZE_TRIES):
            nbytes = self._target.file_bytes(self._under_method(choice))
            if size is None or _FILLED * size <= nbytes <= size:
                return choice, nbytes
            fitting += [(choice, nbytes)] * (nbytes <= size)
            # Once one was too large, the next must be smaller, whatever its header.
            most = size - (nbytes - choice.nbytes)
            if (choice := chooser.allocate(most, most - int((1 - _FILLED) * size))) in [one for one, _ in fitting]:
                break
        if not fitting:
            with _without_formats_flag():
                replace(budget, overhead=nbytes - choice.nbytes).check_reachable(
                    choice.nbytes, chooser.space.parameters
                )
            raise QbenchError(f"{budget}: no mix of formats was found that fits. Raise it a little.")
        return max(fitting, key=lambda pair: pair[1])

    def _within_kl(self, chooser: Chooser) -> _Made:
        """Returns the smallest of a few outputs that is measured to meet the limit. Each corrects the next's aim."""
        self._keep_time(SEARCHING)
        limit, best, tried = self._budget.max_kl, None, list[Choice]()
        assert limit is not None
        aim = _FIRST_AIM * limit
        for part in range(self._target.files):
            if (choice := chooser.allocate_within_kl(aim)) in tried or not choice.packs:
                break
            tried.append(choice)
            made = self._make(self._under_method(choice), part)
            if (bound := self._divergence.bound(made.shipped.cell)) <= limit:
                best = made if best is None or made.shipped.nbytes < best.shipped.nbytes else best
                if bound >= _NEAR_ENOUGH * limit or not bound:
                    break
            is_last_chance = best is None and part == self._target.files - 2
            aim = choice.estimate * (_FIRST_AIM if is_last_chance else _AIM) * limit / bound
        if not tried:
            raise QbenchError(f"{self._budget}: only the float model is expected to meet it. Raise it.")
        if best is None:
            raise QbenchError(
                f"{self._budget} was not met, so nothing was written. The last file that was tried has "
                f"{text.size(made.shipped.nbytes)}, and its interval reaches {rounded_up(bound)}. Raise --max-kl, or "
                "give more --time or held-out data."
            )
        return best

    def _under_method(self, choice: Choice) -> Table:
        """Returns the scheme with the plan's method, unless the search found that it has nothing to act on."""
        method = self._plan.method
        acts = "method" in choice.scheme or (method != NEAREST and search_method(method) is None)
        rules = {"rules": choice.scheme["rules"]} if "rules" in choice.scheme else {}
        keys = {key: value for key, value in choice.scheme.items() if key not in rules}
        return keys | ({"method": method} if acts else {}) | rules

    def _make(self, scheme: Table, part: int, *, is_stock: bool = False) -> _Made:
        """Writes a scheme's output into the cache, loads it back, and scores it beside the stock schemes."""
        draft, record = self._write(scheme, part, is_stock)
        nbytes = outputs.size_on_disk(draft.path)
        if self._budget.size is not None and nbytes > self._budget.size:
            raise RuntimeError(f"the output takes {nbytes} bytes, more than was planned")
        return _Made(draft, scheme, is_stock, part, *self._scored(draft, nbytes), record["notices"])

    def _write(self, scheme: Table, part: int, is_stock: bool) -> tuple[Outputs, dict[str, Any]]:
        """Returns the output in the cache, with its digest and its notices. An earlier run may have written it."""
        target, plan, final = self._target, self._plan, self._order.outputs
        name, method = digest(self._key, scheme, plan.tokens, is_stock), scheme.get("method", "")
        draft = Outputs(self._work / name / f"model{'' if final.is_folder else '.' + final.target}", final.target)
        write_files({path: one.encode() for path, one in self._files(draft, scheme, part, is_stock, []).items()})
        if (record := self._cache.get(name)) is None or not self._recover(draft.path, record["content"]):
            # The rounded blocks serve any distillation.
            resume = self._work / digest(scheme | {"method": undistilled(method)}, plan.tokens, is_stock)
            doing = f"Rounding by {method} on {plan.tokens:,} {target.unit}" if method and not is_stock else "Writing"
            self._step(
                "Distilling" if resume.exists() and method != undistilled(method) and not self._order.method else doing
            )
            notices = target.write(draft.beside(RECIPE), draft.path, resume)
            check_unchanged(target.source, self._cache)
            self._cache.put(name, record := {"content": self._content(draft.path), "notices": notices})
        return draft, record

    def _scored(self, draft: Outputs, nbytes: int) -> tuple[Scored, list[tuple[Stock, Scored]]]:
        """Scores an output beside the nearest stock scheme, and unless it is far better, the largest that fits."""
        rivals, value = self._rivals(nbytes), self._divergence.value
        for stock in (rivals[:1], rivals)[: max(len(rivals), 1)]:
            self._step("Scoring the file" + "".join(f" beside the stock {one.name}" for one in stock[-1:]))
            with self._scoring(draft, stock, self._options, self._listener) as run:
                run.start()
                cells = {spec.scheme_name: run.result(spec) for spec in run.selected}
            self._divergence.bound(own := cells[SHIPPED])
            if not own.sound:
                raise QbenchError(f"the file was not shipped, since it fails when it is loaded back: {own.reason}")
            if stock and (value(own) or 0) < _CLEAR_LEAD * (value(cells[stock[0].name]) or 0):
                break
        return Scored(SHIPPED, nbytes, own), [(one, Scored(one.name, one.file_bytes, cells[one.name])) for one in stock]

    def _recover(self, draft: Path, content: str) -> bool:
        """Whether an earlier run's output is still there. One that has been put in its place is taken from there."""
        final = self._order.outputs.path
        if not draft.exists() and final.exists() and self._content(final) == content:
            outputs.link_or_copy(final, draft)
        return draft.exists() and self._content(draft) == content

    def _rivals(self, nbytes: int) -> list[Stock]:
        """Returns the stock scheme nearest to this size, and the largest that fits if that is another."""
        stock = self._target.stock(self._budget.overhead)[::-1]
        nearest = min(stock, key=lambda one: abs(one.file_bytes - nbytes), default=None)
        largest = max((one for one in stock if self._fits(one, nbytes)), key=lambda one: one.file_bytes, default=None)
        return [one for one in (nearest, largest if largest is not nearest else None) if one]

    def _fits(self, stock: Stock, nbytes: int) -> bool:
        """Under a limit on KL, it must be no larger than the file, which has so many bytes."""
        if self._budget.bits is not None:
            return stock.weight_bytes <= (self._budget.nbytes(self._space.parameters) or 0)
        return stock.file_bytes <= (self._budget.size or nbytes)

    def _scoring(self, place: Outputs, stock: list[Stock], options: engine.Options, listener: Listener) -> engine.Run:
        """Writes the suite that scores an output, and returns its run."""
        folder = place.beside(RESULTS)
        schemes = {SHIPPED: self._target.loading(relative_to(folder, place.path))} | {
            one.name: one.scheme for one in stock
        }
        lines = self._target.suite_lines(folder, place, schemes, self._plan, is_stock=True)
        write_text(folder / SUITE, "\n".join([f"# {MARK}. It scores the output beside stock schemes.", "", *lines, ""]))
        run = engine.Run(folder / SUITE, replace(options, out=folder), listener)
        listener.expect([spec.id for spec in run.selected])
        return run

    def _or_stock(self, made: _Made) -> _Made:
        """Returns a stock scheme's output instead, if that fits and measured better."""
        value, limit = self._divergence.value, self._budget.max_kl
        own = value(made.shipped.cell) or 0
        for stock, scored in sorted(made.stock, key=lambda pair: value(pair[1].cell) or 0):
            if (figure := value(scored.cell)) is None:
                self._notices.append(f"The stock {stock.name} could not be measured: {scored.cell.reason}")
            elif figure < own and self._fits(stock, made.shipped.nbytes):
                is_within = limit is None or self._divergence.bound(scored.cell) <= limit
                if is_within and self._fits(
                    stock._replace(file_bytes=self._target.file_bytes(stock.scheme)), made.shipped.nbytes
                ):
                    self._notices = [
                        f"The output is the stock {stock.name}, which measured better than the searched file "
                        f"({self._divergence.label} {text.significant(own)}). More --data or --time may do better"
                    ]
                    return self._make(stock.scheme, made.part, is_stock=True)
        return made

    def _files(self, place: Outputs, scheme: Table, part: int, is_stock: bool, remarks: list[str]) -> dict[Path, str]:
        """Returns the recipe and the data that it reads."""
        recipe, limit = place.beside(RECIPE), self._budget.max_kl
        data = self._target.data_files(place, self._plan, part)
        lines = self._target.suite_lines(recipe.parent, place, {SHIPPED: scheme}, self._plan, is_stock=is_stock)
        lines += [] if limit is None else toml_table("[gates]", self._divergence.gate(limit))
        head = [f"# {text.visible(one)}" for one in (f"{MARK} for {self._budget}.", *remarks)]
        return {recipe: "\n".join([*head, "", *lines, ""])} | data

    def _publish(self, made: _Made) -> Shipment:
        target, final = self._target, self._order.outputs
        notices = [*self._notices, *made.notices, *made.shipped.cell.notices]
        notices = [one for one in notices if self._order.method or not _OF_ROTATION.search(one)]
        shipment = Shipment(
            path=final.path,
            recipe=final.beside(RECIPE),
            card=final.beside(CARD),
            report=final.beside(RESULTS) / "report.html",
            method=made.scheme.get("method"),
            shipped=made.shipped,
            stock=[scored for _, scored in made.stock],
            notices=list(dict.fromkeys(map(text.sentence, notices))),
            size_limit=self._budget.size,
            divergence=self._divergence,
            description=target.describe(self._plan),
        )
        remarks = [
            "On the same machine, this makes the same output again:",
            f"  {card.export_command(target, local=True)}",
        ]
        files = self._files(final, made.scheme, made.part, made.is_stock, remarks)
        files[shipment.card] = card.card_text(shipment, target, made.is_stock)
        self._cache.put(digest("shipped by", self._content(made.draft.path)), self._key)
        self._check_replaceable(self._key)  # the work may have taken hours
        final.publish(made.draft.path, files)
        # Every figure is in the cache, and this run only writes them beside the output.
        options = replace(self._options, use_cache=True)
        with self._scoring(final, [stock for stock, _ in made.stock], options, Listener()) as run:
            results: Results = run.execute()
        return replace(shipment, results=results, seconds=time.monotonic() - self._started)


@contextmanager
def _without_formats_flag() -> Iterator[None]:
    """The search's errors suggest an option that this command does not have."""
    try:
        yield
    except QbenchError as error:
        message = str(error).replace(", or add smaller --formats", "").replace("mix of these formats", "output")
        raise QbenchError(message) from None
