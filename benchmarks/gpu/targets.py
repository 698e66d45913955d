"""The figures that the kernels aim for on an H100."""

EIGHT_BIT = "int8", "fp8", "mxfp8", "q8_0"
FOUR_BIT = "int4", "mxfp4", "mx4", "nvfp4", "q4_k", "q4_0"
_WIDE_16 = {"shape": [14336, 4096], "batch": 16}

# What, the rows that it is about, their formats (None for all), the key of the figure, its unit, and the least.
TARGETS = [
    ("decode, share of copy bandwidth", {"kernel": "decode"}, None, "of_copy", 1, 0.8),
    ("batch 1, 8-bit, times cuBLAS", {"kernel": "linear", "batch": 1}, EIGHT_BIT, "times_cublas", 1, 1.7),
    ("batch 1, 4-bit, times cuBLAS", {"kernel": "linear", "batch": 1}, FOUR_BIT, "times_cublas", 1, 3),
    ("batch 512, times cuBLAS", {"kernel": "linear", "batch": 512}, None, "times_cublas", 1, 0.8),
    ("encoding, billion weights a second", {"kernel": "encode"}, ["q4_k"], "weights_per_second", 1e9, 2),
    ("14336 x 4096 at 16 tokens, times cuBLAS", {"kernel": "layer", **_WIDE_16}, ["q4_k"], "times_cublas", 1, 2.6),
    ("host, calls in a millisecond", {"kernel": "host"}, ["q4_k", "int8"], "calls_per_second", 1e3, 50),
    ("8B, batch 1, tokens a second", {"kernel": "decoding", "batch": 1}, ["q4_k_m"], "tokens_per_second", 1, 400),
    ("8B, batch 16, tokens a second", {"kernel": "decoding", "batch": 16}, ["q4_k_m"], "tokens_per_second", 1, 4000),
    ("8B, W8A8, tokens a second", {"kernel": "decoding", "batch": 1}, ["int8-w8a8"], "tokens_per_second", 1, 250),
    ("8B, prompt of 256, share of BF16", {"kernel": "prompt", "tokens": 256}, ["q4_k_m"], "of_bf16", 1, 0.85),
    ("8B, prompt of 4,096, share of BF16", {"kernel": "prompt", "tokens": 4096}, ["q4_k_m"], "of_bf16", 1, 0.95),
]


def judge(rows):
    """A format counts with its worst row, and a target with no figure is not met."""
    verdicts = []
    for what, wanted, formats, key, unit, least in TARGETS:
        found = {}
        for row in rows:
            if wanted.items() <= row.items() and (formats is None or row["format"] in formats):
                found[row["format"]] = min(row[key] / unit, found.get(row["format"], float("inf")))
        met = bool(found) and found.keys() >= set(formats or ()) and all(value >= least for value in found.values())
        verdicts.append({"what": what, "least": least, "met": met, "found": found})
    return verdicts
