"""The figures that the kernels aim for on an H100."""

EIGHT_BIT = "int8", "fp8", "mxfp8", "q8_0"
FOUR_BIT = "int4", "mxfp4", "mx4", "nvfp4", "q4_k", "q4_0"

# What, the rows that it is about, their formats (None for all), the key of the figure, its unit, and the least.
TARGETS = [
    ("decode, share of copy bandwidth", {"kernel": "decode"}, None, "of_copy", 1, 0.8),
    ("batch 1, 8-bit, times cuBLAS", {"kernel": "linear", "batch": 1}, EIGHT_BIT, "times_cublas", 1, 1.7),
    ("batch 1, 4-bit, times cuBLAS", {"kernel": "linear", "batch": 1}, FOUR_BIT, "times_cublas", 1, 3),
    ("batch 512, times cuBLAS", {"kernel": "linear", "batch": 512}, None, "times_cublas", 1, 0.8),
    ("encoding, billion weights a second", {"kernel": "encode"}, ["q4_k"], "weights_per_second", 1e9, 2),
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
