"""The table of built-in metrics. Statistics, gates, reports and leaderboards all read it: a new metric is one entry."""

import math
from typing import NamedTuple

from qbench.stats.parts import part_of
from qbench.stats.spec import Detail, Exact, MetricSpec, Place, Share, Timed, WindowMean
from qbench.store.samples import KL_PERCENTILES

_OVERVIEW, _BRIEF, _FULL = Detail


class WeightTotals(NamedTuple):
    """Sums over a plan's rows, from which the weight metrics are read."""

    numel: int
    nbytes: int
    packed: int  # parameters
    squared_error: float
    squared_weight: float
    unknown_error: str | None  # why some packed rows have no error
    seconds: float | None
    file_bytes: int | None


def _mse(totals: WeightTotals) -> float | str:
    return totals.unknown_error or (totals.squared_error / totals.packed if totals.packed else 0.0)


def _sqnr(totals: WeightTotals) -> float | str:
    if not totals.unknown_error and totals.squared_error > 0 and totals.squared_weight > 0:
        return 10 * math.log10(totals.squared_weight / totals.squared_error)
    return totals.unknown_error or ("the weights have no error" if totals.packed else "nothing is packed")


def _above_idle(peak: int, idle: int) -> int | str:
    return peak - idle if peak > idle else "the peak is no higher than the idle worker's memory"


def percentile(name: str, at: float) -> MetricSpec:
    heading = {100.0: "maximum", 50.0: "median", 0.0: "minimum"}.get(at, f"{at:g}%")
    read = Exact(lambda windows: windows.kl_p99 if at == 99 else windows.kl_percentiles.get(name))
    place = Place("percentiles", -at, _BRIEF if at >= 50 else _FULL)
    return MetricSpec(name, "lower", read, heading, unit="nats", place=place)


# By the measurement that takes the samples, in the order of results.json. A comment says what `Exact.read` is given.
# fmt: off
TABLE = {
    "weights": (  # WeightTotals
        MetricSpec("weight_bytes", "lower", Exact(lambda totals: totals.nbytes),
                   "size", "size", "bytes", Place("size", 1, _OVERVIEW)),
        MetricSpec("bits_per_weight", "lower", Exact(lambda totals: 8 * totals.nbytes / totals.numel),
                   "bits per weight", ".2f", "bits", Place("size", 3, _OVERVIEW)),
        MetricSpec("coverage", "higher", Exact(lambda totals: totals.packed / totals.numel),
                   "coverage", "percent", "", Place("size", 4, _BRIEF)),
        MetricSpec("weight_mse", "lower", Exact(_mse),
                   "weight MSE", "significant", "", Place("fidelity", 7)),
        MetricSpec("weight_sqnr_db", "higher", Exact(_sqnr),
                   "weight SQNR (dB)", ".1f", "dB", Place("fidelity", 6, _BRIEF)),
        MetricSpec("quantize_seconds", "lower",
                   Exact(lambda totals: "the file came quantized" if totals.seconds is None else totals.seconds),
                   "seconds to quantize", ".1f", "s", Place("size", 5)),
    ),
    "file": (  # WeightTotals
        MetricSpec("file_bytes", "lower", Exact(lambda totals: totals.file_bytes),
                   "file", "size", "bytes", Place("size", 2, _OVERVIEW)),
    ),
    "fidelity": (  # WindowSamples
        MetricSpec("kl", "lower", WindowMean("kl", "divergence"),
                   "KL", "significant", "nats", Place("fidelity", 1, _OVERVIEW)),
        MetricSpec("kl_p99", "lower", Exact(lambda windows: windows.kl_p99),
                   "KL, 99th percentile", "significant", "nats", Place("fidelity", 2)),
        MetricSpec("top1_agreement", "higher", WindowMean("top1", "share"),
                   "top-1 agreement", "percent", "", Place("fidelity", 3, _OVERVIEW)),
        MetricSpec("perplexity", "lower", WindowMean("nll", "exp"),
                   "perplexity", ".2f", "", Place("fidelity", 4, _OVERVIEW)),
        MetricSpec("perplexity_ratio", "lower", WindowMean("nll", "ratio"),
                   "perplexity ratio", ".4f", "", Place("fidelity", 5)),
    ),
    "percentiles": tuple(percentile(name, at) for name, at in KL_PERCENTILES.items()),
    "noise floor": (
        MetricSpec("kl_noise_floor", "lower", WindowMean("kl", "divergence"),
                   "KL of bfloat16 alone", "significant", "nats", Place("fidelity", 1.5, _BRIEF)),
    ),
    "top tokens": (  # TopTokenSamples
        MetricSpec("kl_topk", "lower", WindowMean("kl", "divergence"),
                   "KL at least", "significant", "nats", Place("server", 1, _OVERVIEW)),
    ),
    "replies": (  # ReplySamples
        MetricSpec("reply_agreement", "higher", Share("agrees"),
                   "same reply", "percent", "", Place("server", 2, _OVERVIEW)),
        MetricSpec("unfinished_replies", "lower", Share("unfinished"),
                   "fails to stop", "percent", "", Place("server", 3, _BRIEF)),
        MetricSpec("template_agreement", "higher", Share("same_template"),
                   "same template", "percent", "", Place("server", 4, _BRIEF)),
    ),
    "runtime": (
        MetricSpec("runtime_kl", "lower", WindowMean("kl", "divergence"),
                   "KL from exact decode", "significant", "nats", Place("runtime", 1, _OVERVIEW)),
    ),
    "speed": (
        MetricSpec("prefill_tps", "higher", Timed("prefill"),
                   "prefill tok/s", "significant", "tok/s", Place("speed", 7)),
        MetricSpec("decode_tps", "higher", Timed("decode"),
                   "decode tok/s", "significant", "tok/s", Place("speed", 4, _BRIEF)),
        MetricSpec("ttft_ms", "lower", Timed("first_token"),
                   "first token (ms)", "significant", "ms", Place("speed", 9)),
        MetricSpec("prefill_speedup", "higher", Timed("prefill", "speedup"),
                   "prefill speed-up", "times", "", Place("speed", 8, _BRIEF)),
        MetricSpec("decode_speedup", "higher", Timed("decode", "speedup"),
                   "decode speed-up", "times", "", Place("speed", 5, _OVERVIEW)),
        MetricSpec("decode_bandwidth", "higher", Timed("decode", "bandwidth"),
                   "weights read", "size/s", "bytes/s", Place("speed", 6, _BRIEF)),
    ),
    "forward": (  # a model that answers in one forward pass, which is stored as a single decode step
        MetricSpec("items_per_second", "higher", Timed("decode"),
                   "items a second", "significant", "items/s", Place("speed", 1, _OVERVIEW)),
        MetricSpec("latency_ms", "lower", Timed("first_token"),
                   "latency (ms)", "significant", "ms", Place("speed", 3, _BRIEF)),
        MetricSpec("forward_speedup", "higher", Timed("decode", "speedup"),
                   "speed-up", "times", "", Place("speed", 2, _OVERVIEW)),
    ),
    "warm-up": (  # SpeedSamples. They are read once, before the timing rounds
        MetricSpec("compile_seconds", "lower", Exact(lambda speed: speed.compile_seconds),
                   "seconds to compile", ".1f", "s", Place("speed", 14)),
        MetricSpec("joules_per_token", "lower", Exact(lambda speed: speed.joules_per_token),
                   "joules a token", "significant", "J", Place("speed", 10, _BRIEF)),
    ),
    "memory": (  # MemorySamples, and the index of the batch size
        MetricSpec("peak_memory_bytes", "lower", Exact(lambda memory, at: memory.peak_bytes[at]),
                   "peak memory", "size", "bytes", Place("speed", 12, _BRIEF)),
        MetricSpec("model_memory_bytes", "lower",
                   Exact(lambda memory, at: _above_idle(memory.peak_bytes[at], memory.idle_bytes)),
                   "model memory", "size", "bytes", Place("speed", 11, _OVERVIEW)),
        MetricSpec("peak_reserved_bytes", "lower",
                   Exact(lambda memory, at: memory.reserved_bytes[at] if memory.reserved_bytes else None),
                   "peak reserved", "size", "bytes", Place("speed", 13, _BRIEF)),
    ),
}
# fmt: on
SPECS = {spec.name: spec for specs in TABLE.values() for spec in specs}
_MEASUREMENTS = {spec.name: measurement for measurement, specs in TABLE.items() for spec in specs}


def names_of(*measurements: str) -> tuple[str, ...]:
    return tuple(spec.name for measurement in measurements for spec in TABLE[measurement])


def _stem(metric: str) -> str:
    return "kl" if part_of(metric) is not None else metric.partition("@")[0]


def spec_of(metric: str) -> MetricSpec | None:
    """The entry of a built-in metric, which may end in a batch size as "decode_tps@8" does."""
    return SPECS.get(_stem(metric))


def measurement_of(metric: str) -> str | None:
    """A built-in metric's key in `TABLE`."""
    return _MEASUREMENTS.get(_stem(metric))


def is_speedup(metric: str) -> bool:
    return (spec := spec_of(metric)) is not None and spec.is_speedup
