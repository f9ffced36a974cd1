"""What a step of the two large models asks of a GPU at TP=8, counted without one: python -m benchmarks.gpu_step"""

import torch

from tests.support import launches

META, TP_SIZE = torch.device("meta"), 8


def count(name: str, tokens: int) -> tuple[int, int, float]:
    """Kernel launches in the three graphs, collectives, and the megabytes that a rank sends in them."""
    group = launches.Recording(0, TP_SIZE)
    with launches.Trace():
        runner, _ = launches.graph_runner(launches.full_size(name), META, group, rows=64, tree_size=32, sizes=[tokens])
    group.calls.clear()
    with launches.Trace() as trace:
        for graph in launches.graphs_of(runner, tokens):
            graph.function()
    # In a ring, a rank sends 2 (n - 1) / n of an all-reduce's tensor, and n - 1 times an all-gather's.
    shares = {"all_reduce": 2 * (TP_SIZE - 1) / TP_SIZE, "all_gather": TP_SIZE - 1}
    sent = sum(shares[kind] * shape.numel() * dtype.itemsize for kind, shape, dtype in group.calls)
    return len(trace.launches()), len(group.calls), round(sent / 1e6, 2)


if __name__ == "__main__":
    print("model tokens launches collectives megabytes_sent")
    for model in launches.BIG:
        for size in 1, 32, 64:
            print(model, size, *count(model, size), flush=True)
