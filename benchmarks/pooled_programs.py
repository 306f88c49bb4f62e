"""Programs whose graphs share a pool, and pass arrays to each other.

`python -m benchmarks.pooled_programs PROGRAM ALLOCATOR FIRST` runs one, and prints its figures. The
allocator is "PyTorch", "ours" for PyTorch on this allocator, or "CuPy" for the program's CuPy form.
FIRST is the size that is captured first, "largest" or "smallest".

Each program is a generator. It yields once its inputs exist, once it has captured every size, and
then the results of running them all in a random order. Its graphs are still alive then.
"""

import json
import random
import sys
import time
from functools import partial

import numpy as np

import allocator
from examples import server as example

MiB = 1 << 20


def shuffled(sizes):
    return random.Random(0).sample(sorted(sizes) * 2, 2 * len(sizes))


def torch_graph(body, pool):
    import torch

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=pool):
        result = body()
    return graph.replay, result


def cupy_graph(body, pool):
    with allocator.capture(pool) as graph:
        result = body()
    return graph.launch, result


def hidden(library, in_order):
    """For 16 sizes up to 256 MiB, one graph makes an array and the next reads it."""
    if library == "CuPy":
        import cupy

        x, graphed, pool = cupy.ones(64 * MiB, "f"), cupy_graph, allocator.new_pool_id(ordered=True)
    else:
        import torch

        x = torch.ones(64 * MiB, device="cuda")
        graphed, pool = torch_graph, torch.cuda.graph_pool_handle()
    graphs = {}
    float((x[:8] * 2).max())
    yield
    for k in in_order(range(1, 17)):
        make, array = graphed(lambda k=k: x[: 4 * k * MiB] * k, pool)
        graphs[k] = make, *graphed(array.max, pool)
        del array
    yield
    results = []
    for make, read, result in map(graphs.get, shuffled(graphs)):
        make(), read()
        results.append(float(result))
    yield results


def callables(make_layer, shape, _, in_order):
    """A twelve-layer module is trained through `make_graphed_callables`, at eight batch sizes."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(make_layer(torch.nn) for _ in range(12))).cuda()
    batches = {k: torch.randn(k * shape[0], *shape[1:], device="cuda") for k in range(1, 9)}
    pool, graphed, results = torch.cuda.graph_pool_handle(), {}, []
    model(batches[1]).sum().backward()
    yield
    for k in in_order(batches):
        module = torch.nn.Sequential(model)  # Its `forward` is replaced.
        graphed[k] = torch.cuda.make_graphed_callables(module, (batches[k],), 1, pool=pool)
    yield
    for k in shuffled(graphed):
        model.zero_grad(set_to_none=False)
        graphed[k](batches[k]).square().sum().backward()
        results.append(float(next(model.parameters()).grad.abs().sum()))
    yield results


def dense_layer(activation, nn):
    return nn.Sequential(nn.Linear(256, 256), getattr(nn, activation)())


def transformer_layer(nn):
    return nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True, norm_first=True)


def torch_server(weights, sizes):
    """The example's server, written for PyTorch. Returns its function that answers a batch."""
    import torch

    weights, pool, graphs = [torch.tensor(w).cuda() for w in weights], None, {}
    requests = torch.zeros(max(sizes), example.INPUTS, pin_memory=True)
    answers = torch.zeros(max(sizes), example.CLASSES, pin_memory=True)

    def encode(size):
        return example.encode(torch, weights, requests[:size].cuda(non_blocking=True))

    def classify(features):
        answers[: len(features)].copy_(example.classify(weights, features), non_blocking=True)

    def answer(batch):
        requests[: len(batch)] = torch.tensor(batch)
        for replay in graphs[len(batch)]:
            replay()
        torch.cuda.synchronize()
        return answers[: len(batch)].numpy()

    classify(encode(1))
    pool = torch.cuda.graph_pool_handle()
    for size in sizes:
        encoder, features = torch_graph(partial(encode, size), pool)
        graphs[size] = encoder, torch_graph(partial(classify, features), pool)[0]
        del features
    answer.weights = weights  # PyTorch's graphs do not keep their inputs.
    return answer


def server(library, in_order):
    """`examples/server.py`, with its weights."""
    weights, sizes = example.make_weights(), in_order(example.BATCH_SIZES)
    batch = np.random.default_rng(1).standard_normal((max(sizes), example.INPUTS), "f")
    yield
    is_cupy = library == "CuPy"
    answer = example.Server(weights, sizes).answer if is_cupy else torch_server(weights, sizes)
    yield
    yield [float(abs(answer(batch[:size])).sum()) for size in shuffled(sizes)]


PROGRAMS = {
    "hidden": hidden,
    "ReLU": partial(callables, partial(dense_layer, "ReLU"), (4096, 256)),
    "GELU": partial(callables, partial(dense_layer, "GELU"), (2048, 256)),
    "transformer": partial(callables, transformer_layer, (4, 128, 128)),
    "server": server,
}


def bytes_in_pools(pool):
    """This leaves out what is not in a graph's pool, such as the workspaces of the warm-ups."""
    if pool is None:
        import torch

        segments = torch.cuda.memory_snapshot()
        return sum(each["total_size"] for each in segments if any(each["segment_pool_id"]))
    by_pool = pool.stats().by_pool
    return sum(usage.reserved_bytes for pool_id, usage in by_pool.items() if pool_id)


def main(name, library, first):
    install = {"CuPy": allocator.install, "ours": allocator.install_torch}.get(library)
    pool = install() if install else None
    program = PROGRAMS[name](library, partial(sorted, reverse=first == "largest"))
    next(program)
    start = time.perf_counter()
    next(program)
    row = {
        "capturing, s": time.perf_counter() - start,
        "captured, MiB": bytes_in_pools(pool) / MiB,
    }
    results = next(program)
    print(json.dumps([row | {"MiB": bytes_in_pools(pool) / MiB}, results]))


if __name__ == "__main__":
    main(*sys.argv[1:])
