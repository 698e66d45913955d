"""Times work on the GPU."""

import statistics

import torch

_ROUNDS = 5
_MILLISECONDS_A_ROUND = 4


def seconds(*calls):
    """The median time of one call, going through `calls` in turn. Give enough that their inputs exceed the L2 cache.

    They replay from a CUDA graph, so Python's time is left out for every side alike.
    """
    for call in calls:
        call()
    torch.cuda.synchronize()
    repeats = -(-8 // len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        calls[0]()  # cuBLAS allocates a workspace for each stream.
        graph.capture_begin()
        try:
            for call in calls * repeats:
                call()
        finally:  # A capture that is left open fails every later benchmark.
            graph.capture_end()
    torch.cuda.synchronize()
    replays = max(1, round(_MILLISECONDS_A_ROUND / _milliseconds(graph, 1)))
    median = statistics.median(_milliseconds(graph, replays) for _ in range(_ROUNDS))
    return median / (1000 * replays * repeats * len(calls))


def _milliseconds(graph, replays):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # The device is then busy while the timed replays are queued.
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def copy_bandwidth():
    """Bytes read and written in a second, by a device-to-device copy of 512 MB."""
    source = torch.randint(256, (1 << 29,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.numel() / seconds(lambda: target.copy_(source))
