"""Graphed functions and scans, beside the same code run eagerly."""

import time

import pytest

import allocator
from benchmarks.peers import NAMES, OURS, with_peer
from benchmarks.test_graphs import step

pytestmark = pytest.mark.gpu

MiB = 1 << 20
TIME = "Functions and loops (us, best round)"


def small_kernels(x, count=125):
    for _ in range(count):
        x = x + x
    return x


def best(functions, calls, rounds=10, wait=True):
    """Microseconds for a call of each, in turns. Without `wait`, that is the host's share."""
    import cupy

    times = [[] for _ in functions]
    for _ in range(rounds):
        for function, each in zip(functions, times, strict=True):
            cupy.cuda.Device().synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            if wait:
                cupy.cuda.Device().synchronize()
            each.append((time.perf_counter() - start) / calls * 1e6)
    return [min(each) for each in times]


def report(figures, name, ours, other):
    figures[TIME][name] = {"ours": ours, "other": other, "other / ours": other / ours}
    return other / ours


def test_a_function_of_small_kernels(figures):
    import cupy

    def measure(_):
        x, fast = cupy.zeros(1024, "f"), allocator.graphed(small_kernels)
        return best([lambda: fast(x), lambda: small_kernels(x)], calls=30)

    assert report(figures, "125 kernels, against eager", *with_peer(OURS, measure)) >= 6


@pytest.mark.skipif("PyTorch" not in NAMES, reason="needs PyTorch")
@pytest.mark.parametrize("kernels", [4, 125])
def test_host_overhead_beside_pytorch(figures, kernels):
    import cupy
    import torch

    def work(x):
        return small_kernels(x, kernels)

    def measure(_):
        x, tensor = cupy.zeros(1024, "f"), torch.zeros(1024, device="cuda")
        ours = allocator.graphed(work)
        theirs = torch.cuda.make_graphed_callables(work, (tensor.clone(),))
        return best([lambda: ours(x), lambda: theirs(tensor)], calls=20, rounds=30, wait=False)

    name = f"host time for {kernels} kernels, against PyTorch"
    assert report(figures, name, *with_peer(OURS, measure)) >= 1


def test_a_scan_of_small_kernels(figures):
    import cupy

    def body(carry, x):
        gate = cupy.tanh(carry * x + x)
        carry = cupy.sin(gate * carry + x - gate) * gate
        return carry, carry

    def in_python(carry, xs):
        ys = cupy.empty_like(xs)
        for t in range(len(xs)):
            carry, ys[t] = body(carry, xs[t])
        return carry, ys

    def measure(peer):
        init, xs = cupy.ones(1024, "f"), cupy.random.random((2000, 1024), "f")
        assert (allocator.scan(body, init, xs)[1] == in_python(init, xs)[1]).all()
        reserved = []
        for steps in (20, 2000):
            allocator.scan(body, init, xs[:steps], output="last")
            reserved.append(peer.reserved())
        assert reserved[0] == reserved[1]
        return best([lambda: allocator.scan(body, init, xs), lambda: in_python(init, xs)], 1, 4)

    assert report(figures, "2,000 steps, against a Python loop", *with_peer(OURS, measure)) >= 4


def test_sixteen_shapes_share_scratch(figures):
    import cupy

    def added(peer, batches):
        source = cupy.random.random((16, 2 * MiB), "f")
        fast = allocator.graphed(lambda v: step(cupy, v, 3))
        peer.release()
        baseline = peer.reserved()
        for batch in batches:
            for _ in range(2):
                fast(source[:batch])
        return (peer.reserved() - baseline) / MiB

    orders = {"largest alone": [16], "small first": range(1, 17), "large first": range(16, 0, -1)}
    row = figures["Reserved for a graphed function, with its result (MiB)"]["16 batch shapes"]
    for name, batches in orders.items():
        row[name] = with_peer(OURS, lambda peer, b=batches: added(peer, b))
    assert max(row.values()) <= 1.1 * row["largest alone"]
