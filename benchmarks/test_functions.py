"""Graphed functions and scans, beside the same code run eagerly."""

import time
from functools import partial

import pytest

import allocator
from benchmarks.misses import at_least, at_most, within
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

    at_least(report(figures, "125 kernels, against eager", *with_peer(OURS, measure)), 6)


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
    at_least(report(figures, name, *with_peer(OURS, measure)), 1)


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

    at_least(report(figures, "2,000 steps, against a Python loop", *with_peer(OURS, measure)), 4)


def test_a_large_fft_step(figures):
    import cupy

    def spectral(u, decay):
        return cupy.fft.ifftn(cupy.fft.fftn(u) * decay)

    def measure(peer):
        pool = peer.malloc.__self__
        decay, peaks = cupy.full((384,) * 3, 0.5, "f"), []
        functions, fields = [allocator.graphed(spectral), spectral], [cupy.ones((384,) * 3, "F")]

        def advance(function):
            fields[0] = function(fields[0], decay)

        for function in reversed(functions):
            peer.release()
            pool.reset_peak_stats()
            for _ in range(6):
                advance(function)
            peaks.append(pool.stats().peak_reserved_bytes / MiB)
        assert cupy.allclose(fields[0], 0.5**12)
        return best([partial(advance, function) for function in functions], 10, 5), peaks

    times, (plain, ours) = with_peer(OURS, measure)
    row = {"ours": ours, "eager": plain, "ours / eager": ours / plain}
    figures["Peak reserved for a graphed function (MiB)"]["384^3 FFT step"] = row
    assert ours <= 1.2 * plain
    at_most(1 / report(figures, "384^3 FFT step, against eager", *times), 1.03)


def test_capturing_many_arguments(figures):
    import cupy

    def capture(count):
        arrays = [cupy.zeros(1000, "f") for _ in range(count)]
        fast = allocator.graphed(lambda xs: [x + 1 for x in xs])
        fast(arrays)
        return best([lambda: fast(arrays)], calls=1, rounds=1)[0]

    def measure(_):
        return [min(capture(count) for _ in range(4)) for count in (200, 2000)]

    at_most(
        report(figures, "capturing 200 arguments, against 2,000", *with_peer(OURS, measure)), 12
    )


@pytest.mark.filterwarnings("ignore:.*thrashing")
@pytest.mark.parametrize("layers", [1, 4])
def test_a_signature_that_keeps_changing(figures, layers):
    import cupy

    def decode(cache, x, position):
        cache[position] = small_kernels(x, 10)
        return cache[: position + 1].sum(axis=0)

    def measure(_):
        cache, x = cupy.zeros((100, 1024), "f"), cupy.zeros(1024, "f")

        def generate(wrap):
            function = wrap(decode)
            for position in [*range(100)] * 3:
                for _ in range(layers):
                    function(cache, x, position)

        return best([partial(generate, wrap) for wrap in (allocator.graphed, lambda f: f)], 1, 4)

    name = f"300 positions, {layers} calls each, against eager"
    within({name: (1 / report(figures, name, *with_peer(OURS, measure)), 1.5)})


@pytest.mark.parametrize("steps", [10, 100])
def test_a_scan_of_an_inline_lambda(figures, steps):
    import cupy

    def by_scan(h, xs, w):
        return allocator.scan(lambda h, x: (cupy.tanh(h * w + x),) * 2, h, xs)

    def in_python(h, xs, w):
        ys = cupy.empty_like(xs)
        for t in range(len(xs)):
            ys[t] = h = cupy.tanh(h * w + xs[t])
        return h, ys

    def measure(_):
        operands = cupy.ones(256, "f"), cupy.random.random((steps, 256), "f"), cupy.ones(256, "f")
        assert (by_scan(*operands)[1] == in_python(*operands)[1]).all()
        return best([partial(loop, *operands) for loop in (by_scan, in_python)], 10, 4)

    name = f"{steps} steps of an inline lambda, against a Python loop"
    at_least(report(figures, name, *with_peer(OURS, measure)), 1)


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
