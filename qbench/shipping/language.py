"""The targets for a causal language model: a GGUF file, and a compressed-tensors folder."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from qbench.artifacts.models import has_chat_template
from qbench.data.conversations import Corpus, as_file
from qbench.data.sources import data_roots
from qbench.data.text import TextRequest
from qbench.execute.engine import checked_data_dir
from qbench.execute.replies import Replier
from qbench.export import Output
from qbench.export.run import export_checkpoint
from qbench.protocols.inputs import DataAccess, LoadOptions
from qbench.report import text
from qbench.search import space as search_space
from qbench.search.cached import CachedWorker
from qbench.search.choosing import Chooser
from qbench.search.language import LanguageModel
from qbench.search.recipe import scheme_lines
from qbench.search.run import Search
from qbench.search.space import Budget, Space, parse_settings
from qbench.search.subject import Schemes
from qbench.shipping.outputs import Outputs, size_on_disk
from qbench.shipping.plan import Amount, Plan, Planner, Speed, search_method, step_names, stock_tokens, undistilled
from qbench.shipping.target import SHIPPED, Description, Stock, Table, Target
from qbench.shipping.texts import MOST_SCORED, MOST_TOKENS, Texts, read_texts
from qbench.standalone.models import find_quantizing, start_worker
from qbench.standalone.request import as_flags, make_request
from qbench.stats.intervals import MIN_UNITS
from qbench.store.cache import digest
from qbench.store.files import as_argument, relative_to
from qbench.store.suite_schema import BUILTIN_TEXT, SELF_CHAT, Calibration, Fidelity
from qbench.suite.load import Suite
from qbench.suite.writing import toml_table, toml_value
from qbench.workers.calls import LazyModule
from qbench_quantizers.common.atomic import scratch_folder
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.planning.methods import IMATRIX
from qbench_quantizers.planning.scheme import Scheme, parse_scheme

if TYPE_CHECKING:
    from qbench.shipping import worker as in_worker
    from qbench.standalone import worker as request_worker
else:
    in_worker, request_worker = LazyModule("qbench.shipping.worker"), LazyModule("qbench.standalone.worker")

_T = TypeVar("_T")
_CALIBRATION, _HELD_OUT = ".calibration", ".held-out"
_LEAST_CALIBRATION, _LEAST_CONTEXT, _WANTED_WINDOWS = 128, 32, 8
_LATE = 1.05  # times the planned seconds
# llama-quantize's k-quant and IQ mixes. Its older types are far worse for their size.
_MIXES = (
    *(
        "iq1_s",
        "iq1_m",
        "iq2_xxs",
        "iq2_xs",
        "iq2_s",
        "iq2_m",
        "q2_k_s",
        "q2_k",
        "iq3_xxs",
        "iq3_xs",
        "q3_k_s",
        "iq3_s",
    ),
    *("iq3_m", "q3_k_m", "q3_k_l", "iq4_xs", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k", "q8_0"),
)


class LanguageTarget(Target):
    """What the two targets share: the texts, the plan, the search and the export."""

    _PLAIN: ClassVar[Table]  # a scheme that the target can hold for any model that it can hold at all
    _DRAFTS: ClassVar[int] = 0  # about how many outputs `file_bytes` writes

    _texts: Texts
    _context: int  # of a window of plain text

    def check(self) -> Any:
        order, outputs = self.order, self.order.outputs
        usual = SELF_CHAT if order.data is None and has_chat_template(order.model) else BUILTIN_TEXT
        self._texts = texts = read_texts(order, usual, self.files, self._read_dataset)
        outputs.check_beside([_CALIBRATION + as_file(texts.calibration)[0], _HELD_OUT + as_file(texts.held_out[0])[0]])
        self._context = self._check_export(self._PLAIN, "config")
        if order.method is not None:
            with at("--method"):
                self._check_export(self._PLAIN | {"method": order.method}, "config")
        self._check_amounts(*self._amounts())
        return texts

    def space(self) -> Space:
        self._worker.close()  # it was made before the weights were there, which give the dtypes
        with self._worker:  # and show what else the checkpoint holds
            self._check_export(self._PLAIN, "weights")
        with self._search(self.order.method or "gptq", 2, 2) as search:
            return search.space()

    def plan(self, seconds: float) -> Plan:
        self.listener.activity("timing this machine")
        self._speed(fresh=True)
        planner = self._planner()
        names = (one for one in planner.methods() if one != IMATRIX or self._takes_importance())
        allowed = dict.fromkeys(names, planner.calibration.tokens)
        plan = wanted = planner.best(seconds, allowed)
        why = self._why_too_large(plan.method, plan.tokens)
        while why:
            method, least = self.order.method or "+".join(step_names(plan.method)), self.order.tokens or MOST_SCORED
            if plan.tokens > least and not self._why_too_large(plan.method, least):
                allowed[method] = max(plan.tokens * 3 // 4, least)
            elif len(allowed) > 1:
                del allowed[method]
            else:
                raise QbenchError(why)
            why = self._why_too_large((plan := planner.best(seconds, allowed)).method, plan.tokens)
        if lost := [one for one in step_names(wanted.method) if one not in plan.method]:
            notice = f"The plan leaves out {text.listed(lost)} for lack of memory. With more, the file would be better"
            return replace(plan, notices=(notice,))
        return plan

    def chooser(self, plan: Plan) -> Chooser:
        self._worker.close()
        self._answer(plan)
        searched = min(plan.searched, self._amounts()[0].tokens)
        # It scores nothing, but takes as many tokens for its gradients as it would hold out.
        search = self.enter_context(self._search(plan.method, searched, max(plan.scored, plan.searched)))
        self._worker.close()
        return search.chooser(Budget(size=search.space().largest))

    def shortened(self, plan: Plan, seconds: float, done: str, slowness: float) -> Plan:
        with self._worker as worker:
            if slowness > _LATE:  # Either the machine has become slower, or one step was misjudged.
                now, then = worker.made().speed(self._context), self._speed()
                slowness = slowness**0.25 * (now.forward / then.forward) ** 0.75
            return self._planner().shortened(plan, seconds, done, max(slowness, 1))

    def data_files(self, outputs: Outputs, plan: Plan, part: int) -> dict[Path, str]:
        contents = as_file(self._texts.calibration)[1], as_file(self._texts.held_out[part])[1]
        return dict(zip(self._data_paths(outputs), contents, strict=True))

    def suite_lines(self, folder: Path, outputs: Outputs, schemes: Schemes, plan: Plan, *, is_stock: bool) -> list[str]:
        calibration, held_out = (relative_to(folder, path) for path in self._data_paths(outputs))
        scored = {"text": held_out, "tokens": plan.scored, "context": self._scored_context(plan), "noise_floor": False}
        lines = [f"models = {toml_value([self.model_entry(folder)])}", *scheme_lines(schemes)]
        lines += toml_table("fidelity", scored)
        if not any(parse_scheme(table).takes_calibration for table in schemes.values() if "method" in table):
            return lines
        tokens, context = self._calibrated_on(stock_tokens(plan) if is_stock else plan.tokens)
        return lines + toml_table("calibration", {"text": calibration, "tokens": tokens, "context": context})

    def write(self, recipe: Path, out: Path, resume: Path) -> list[str]:
        self._worker.close()
        scheme, suite = find_quantizing(f"{recipe}::{SHIPPED}", None, self.order.options.trust_remote_code)
        return self._export(scheme, suite, out, resume)

    def _check_export(self, table: Table, known: str) -> int:
        """Returns the context of plain text. `known` says how much of the model is on disk."""
        given = table, self.order.outputs.target, self.order.outputs.partial, self.order.context
        return self._ask(int, ["check", known, given], lambda one: one.check(*given))

    def _export(self, scheme: Scheme, suite: Suite | None, out: Path, resume: Path | None = None) -> list[str]:
        order, options = self.order, self.order.options
        model = replace(order.model, revision=self.source.commit)
        request = make_request(model, scheme, suite, options.device, None, options.trust_remote_code)
        final = order.outputs
        output = Output(str(final.path), out, final.target, True, final.partial, True, order.memory, resume)
        return list(export_checkpoint(request, output, self.listener.activity).notices)

    def _describe_texts(self, plan: Plan) -> tuple[str, str]:
        texts = self._texts
        calibration = (
            f"{self._calibrated_on(plan.tokens)[0]:,} tokens of {_kind(texts.calibration, texts.calibration_name)}"
        )
        return calibration, _kind(texts.held_out[0], texts.held_out_name)

    def _calibrated_on(self, wanted: int) -> tuple[int, int | None]:
        """Returns the tokens and the context. Replies may be shorter than was planned, and text is cut into windows."""
        tokens = min(wanted, self._amounts()[0].tokens)
        if not isinstance(self._texts.calibration, str):
            return tokens, self.order.context
        context = min(self._context, tokens)
        return tokens - tokens % context, context

    def _data_paths(self, outputs: Outputs) -> list[Path]:
        texts = {_CALIBRATION: self._texts.calibration, _HELD_OUT: self._texts.held_out[0]}
        return [outputs.beside(stem + as_file(one[:0])[0]) for stem, one in texts.items()]

    def _scored_context(self, plan: Plan) -> int | None:
        """A short text gets short windows, since an interval takes several."""
        if self.order.context or not isinstance(self._texts.held_out[0], str):
            return self.order.context
        return min(self._context, max(plan.scored // _WANTED_WINDOWS, _LEAST_CONTEXT))

    @contextmanager
    def _search(self, method: str, searched: int, scored: int) -> Iterator[Search]:
        order, (calibration, held_out, *_) = self.order, self._texts
        texts = search_space.Texts(calibration, calibration, held_out[0], None)
        subject = LanguageModel(order.model, texts, (searched, scored), order.context, order.options, self.listener)
        settings = parse_settings(None, search_method(method), None, order.outputs.target)
        with subject:
            yield Search(subject, settings, order.options, self.listener)

    def _amounts(self) -> tuple[Amount, Amount]:
        """Returns how much there is to calibrate on, and how much the smallest held-out part gives."""
        order, texts = self.order, self._texts

        def amount(option: str, corpus: Corpus, most: int) -> Amount:
            given = option, corpus, most, order.context
            return self._ask(Amount, ["amount", given], lambda one: one.amount(*given))

        parts = (amount("--held-out", one, order.held_out_tokens or MOST_SCORED) for one in texts.held_out)
        return amount("--data", texts.calibration, order.tokens or MOST_TOKENS), min(parts, key=lambda one: one.tokens)

    def _check_amounts(self, calibration: Amount, held_out: Amount) -> None:
        order, context = self.order, self.order.context or min(self._context, _LEAST_CONTEXT)
        units = held_out.tokens // context if held_out.records is None else held_out.records
        if units < MIN_UNITS:
            what = f"windows of {context} tokens" if held_out.records is None else "records"
            each = f" in each of {self.files} parts" * (self.files > 1)
            if held_out.tokens == order.held_out_tokens:
                raise QbenchError(
                    f"--held-out-tokens: it gives {units} {what}, and an interval takes {MIN_UNITS}. Raise it."
                )
            source = "--held-out: it gives" if order.held_out else "--data: the third of it that can be held out gives"
            raise QbenchError(f"{source} {units} {what}{each}, and an interval takes {MIN_UNITS}. Give more data.")
        if calibration.tokens < min(_LEAST_CALIBRATION, order.tokens or _LEAST_CALIBRATION):
            raise QbenchError(
                f"--data: without what is held out or repeats that, it gives {calibration.tokens} tokens to calibrate "
                f"on, and the least is {_LEAST_CALIBRATION}. Give more data."
            )

    def _answered_shares(self) -> tuple[float, float]:
        first, second = (
            sum(not record.is_answered for record in one) / len(one) if isinstance(one, list) else 0.0
            for one in (self._texts.calibration, self._texts.held_out[0])
        )
        return first, second

    def _planner(self) -> Planner:
        order, (calibration, held_out) = self.order, self._amounts()
        scored = order.held_out_tokens and min(order.held_out_tokens, held_out.tokens)
        sizes = calibration, held_out.tokens, self._context, self._answered_shares(), self.files, self._DRAFTS
        return Planner(self._speed(), *sizes, order.method, order.tokens, scored)

    def _speed(self, *, fresh: bool = False) -> Speed:
        """It is timed anew for each plan, and kept in case that plan must be shortened."""
        key = digest("speed", self.code, self.source.fingerprint, self._context, self.order.options.device)
        if fresh or (stored := self.cache.get(key)) is None:
            self.cache.put(key, stored := self._worker.made().speed(self._context))
        return Speed(*stored)

    def _why_too_large(self, method: str, tokens: int) -> str | None:
        """Returns why memory does not allow a method, or the rounding that comes before its distillation."""
        tables = (self._PLAIN | {"method": one} for one in dict.fromkeys((method, undistilled(method))))
        reasons = (self._worker.made().why_too_large(table, tokens, self._context) for table in tables)
        return next((one.replace("a `context`", "--context") for one in reasons if one), None)

    def _takes_importance(self) -> bool:
        return True

    def _answer(self, plan: Plan) -> None:
        """Has the model answer the texts' prompts."""
        order, options, texts = self.order, self.order.options, self._texts
        worker = partial(start_worker, order.model)
        replier = Replier(self.cache, options.device, options.trust_remote_code, worker, self.listener.activity)
        replier.memory, context = order.memory, {"context": order.context} if order.context else {}
        wanted = Calibration.model_validate({"tokens": max(plan.tokens, plan.searched), **context})
        scored = Fidelity.model_validate({"tokens": plan.scored, **context})
        with as_flags("calibration"), as_flags("fidelity"):
            held_out = [replier.answered(self.source, one, scored) for one in texts.held_out]
            calibration = replier.answered(self.source, texts.calibration, wanted)
        self._texts = texts._replace(calibration=calibration, held_out=held_out)

    @cached_property
    def _access(self) -> DataAccess:
        return DataAccess(data_roots(checked_data_dir(self.order.options.data_dir), None), self.cache.datasets, {})

    def _read_dataset(self, request: TextRequest) -> Any:
        with start_worker(self.order.model) as worker:
            return worker.call(request_worker.required_data, request, self._access)

    @cached_property
    def _worker(self) -> "CachedWorker[in_worker.Inspector]":
        order, options, trust = self.order, self.order.options, self.order.options.trust_remote_code

        def make(worker: Any) -> "in_worker.Inspector":
            folder = self.source.fetch(weights=False, trust_remote_code=trust).absolute()
            load = LoadOptions(order.model, folder, None, options.device, trust, self.cache, self._access)
            inspector: in_worker.Inspector = worker.create(in_worker.Inspector, load._replace(memory=order.memory))
            return inspector

        return self.enter_context(CachedWorker(self.source, options, self.cache, make))

    def _ask(self, kind: type[_T], parts: list[Any], ask: Callable[["in_worker.Inspector"], _T]) -> _T:
        return self._worker.answer(kind, ["ship", self.order.model.name, self.code, parts], ask)


class Gguf(LanguageTarget):
    _PLAIN: ClassVar[Table] = {"mix": "q4_0"}

    def overhead(self, space: Space) -> int:
        reference = space.references["q8_0"]
        return self.file_bytes(reference.scheme) - reference.nbytes

    def file_bytes(self, scheme: Table) -> int:
        return self._file_sizes({SHIPPED: scheme})[SHIPPED]

    def stock(self, overhead: int) -> list[Stock]:
        tables = {mix: {"mix": mix} | ({} if mix == "q8_0" else {"method": IMATRIX}) for mix in _MIXES}
        with self._worker:
            sizes = self._file_sizes(tables)
        return [Stock(mix.upper(), tables[mix], nbytes - overhead, nbytes) for mix, nbytes in sizes.items()]

    def loading(self, path: str) -> Table:
        return {"file": path}

    def describe(self, plan: Plan) -> Description:
        is_chat, name = has_chat_template(self.order.model), as_argument(Path(self.order.outputs.path.name))
        command = ["llama-cli", "-m", name] if is_chat else ["llama-completion", "-m", name, "-p", "Once upon a time"]
        tokens = self._calibrated_on(stock_tokens(plan))[0]
        stock = f"A stock mix is llama-quantize's, with an imatrix from {tokens:,} calibration tokens."
        metadata = {"library_name": "gguf", "pipeline_tag": "text-generation", "tags": ["gguf"]}
        return Description(
            "a GGUF file for llama.cpp", *self._describe_texts(plan), stock, [shlex.join(command)], metadata
        )

    def _file_sizes(self, tables: Mapping[str, Table]) -> dict[str, int]:
        tokenizer = self._ask(int, ["tokenizer bytes"], lambda one: one.gguf_tokenizer_bytes(self._PLAIN))
        sizes = self._ask(dict[str, int], ["gguf bytes", tables], lambda one: one.gguf_bytes(tables))
        return {name: tokenizer + sizes[name] for name in tables if name in sizes}


class CompressedTensors(LanguageTarget):
    _PLAIN: ClassVar[Table] = {"weights": "int8"}
    _DRAFTS = 3

    def overhead(self, space: Space) -> int:
        return self.file_bytes(self._PLAIN) - self._weight_bytes({SHIPPED: self._PLAIN})[SHIPPED]

    def file_bytes(self, scheme: Table) -> int:
        """The config and the headers depend on the formats, so it writes the folder, rounded to nearest."""
        plain = {key: value for key, value in scheme.items() if key != "method"}

        def weigh(_: object) -> int:
            with scratch_folder(self.cache.folder / "unfinished") as scratch:
                self._export(parse_scheme(plain), None, scratch / "model")
                return size_on_disk(scratch / "model")

        return self._ask(int, ["folder bytes", plain], weigh)

    def stock(self, overhead: int) -> list[Stock]:
        tables = {name: {"weights": name} for name in ("int4:group=128", "int4:group=32", "int8")}
        with self._worker:
            sizes = self._weight_bytes(tables)
        return [Stock(name, tables[name], nbytes, nbytes + overhead) for name, nbytes in sizes.items()]

    def loading(self, path: str) -> Table:
        return {"checkpoint": path}

    def describe(self, plan: Plan) -> Description:
        usage = [shlex.join(["vllm", "serve", f"./{self.order.outputs.path.name}"])]
        stock = "A stock scheme gives every layer one format, and rounds to nearest."
        metadata = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["compressed-tensors"]}
        kind = "a compressed-tensors checkpoint for vLLM and transformers"
        return Description(kind, *self._describe_texts(plan), stock, usage, metadata)

    def _takes_importance(self) -> bool:
        return False

    def _weight_bytes(self, tables: Mapping[str, Table]) -> dict[str, int]:
        return self._ask(dict[str, int], ["weight bytes", tables], lambda one: one.weight_bytes(tables))


def _kind(corpus: Corpus, name: str | None) -> str:
    """Says what a text is, and names it only if it is public."""
    if name is not None:
        return "the model's own replies to built-in prompts" if name.lower() == SELF_CHAT else text.visible(name)
    if isinstance(corpus, str):
        return "the given text"
    return "the given conversations" if any(one.messages for one in corpus) else "the given documents"
