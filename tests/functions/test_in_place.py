"""A replay works on the caller's own arrays, and writes new ones directly."""

import weakref
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from allocator import eager, graphed, pure, scan
from allocator.device.simulator.kernels import view
from tests.arrays import unwatched
from tests.rigs import MiB


def test_an_argument_that_it_only_holds_is_not_written(rig, xp):
    def step(state):
        rig.stall(2)
        xp.add(state["a"], 1, out=state["a"])

    fast, table = graphed(step), xp.asarray(np.zeros((8, 2), "f"))
    state, other = {"a": table[:, 0], "b": table[:, 1]}, rig.new_stream()
    rig.synchronize()
    for _ in range(100):
        fast(state)
        with other:
            xp.add(state["b"], 1, out=state["b"])
    rig.synchronize()
    assert (xp.asnumpy(table) == 100).all()


def test_a_kernel_that_is_told_the_leading_dimension(rig, xp, cp):
    source = """extern "C" __global__ void bump(float* a, long long ld) {
        a[blockIdx.x * ld + threadIdx.x] += 1;
    }"""

    def on_host(address):
        view(address, (64, 16), "f", (1024, 4))[...] += 1

    @pure
    def bump(block):
        assert block.strides == (1024, 4)
        if rig.name == "cuda":
            cp.RawKernel(source, "bump")((64,), (16,), (block, cp.int64(256)))
        else:
            rig.current_stream().launch(on_host, block.data.ptr)

    fast, table = graphed(lambda block: bump(block)), xp.asarray(np.zeros((64, 256), "f"))
    for column in (0, 64, 128, 0):
        fast(table[:, column : column + 16])
    assert (
        xp.asnumpy(table).sum(axis=0)[::16].tolist() == [128, 0, 0, 0] + [64, 0, 0, 0] * 2 + [0] * 4
    )
    assert (xp.asnumpy(table).sum(), fast.stats().replays) == (4096, 2)


@pytest.mark.parametrize("size", [1, MiB])
@pytest.mark.parametrize("copy_results", [True, False])
def test_results_that_are_fed_back(xp, size, copy_results):
    fast = graphed(lambda u, v: (xp.add(u, v), u), copy_results=copy_results)
    u, v = xp.asarray(np.ones(size, "f")), xp.asarray(np.ones(size, "f"))
    for _ in range(10):
        u, v = fast(u, v)
    assert (set(xp.asnumpy(u)), set(xp.asnumpy(v))) == ({144}, {89})
    assert fast.stats().replays == 8


def test_a_graph_that_cannot_be_read_runs_eagerly(rig, xp):
    def step(x):
        rig.unreadable()
        xp.add(state, 1, out=state)
        return xp.add(x, 0)

    fast, state = graphed(step), xp.asarray([0])
    with pytest.warns(RuntimeWarning, match="runs eagerly.*cannot be read") as caught:
        results = [xp.asnumpy(fast(state)).item() for _ in range(5)]
    assert (results, len(caught), caught[0].filename) == ([1, 2, 3, 4, 5], 1, __file__)
    assert (fast.stats().eager_calls, rig.pools[0].stats().frozen_bytes) == (5, 0)
    with pytest.warns(RuntimeWarning, match="runs eagerly"):
        scan(lambda c, _, x: (c, step(x)), None, length=5, invariants=[state])
    assert xp.asnumpy(state).item() == 10


def test_a_graph_that_cannot_be_read_after_a_cut(rig, xp):
    def step(x):
        y = eager(xp.add)(x, 1)
        rig.unreadable()
        return xp.add(x, y)

    fast, x = graphed(step), xp.asarray([1])
    fast(x)
    with pytest.raises(RuntimeError, match=r"stopped after its last eager call.*allocator\.eager"):
        fast(x)
    with pytest.warns(RuntimeWarning, match="runs eagerly"):
        assert [xp.asnumpy(fast(x)).item() for _ in range(4)] == [3] * 4


def test_arguments_take_no_memory(rig, xp):
    pool, fast = rig.pools[0], graphed(lambda x, y: xp.add(x[-4:], y[:4]))
    arrays = [xp.asarray(np.full(8 * MiB, n, "f")) for n in range(3)]
    pool.trim()
    pool.reset_peak_stats()
    before = pool.total_bytes()
    for a, b in [(0, 1), (1, 2), (2, 0), (0, 2)]:
        assert xp.asnumpy(fast(arrays[a], arrays[b])).tolist() == [a + b] * 4
    assert pool.stats().peak_reserved_bytes <= before + 6 * MiB
    assert pool.stats().frozen_bytes < MiB


def test_a_large_result_serves_as_scratch(rig, xp):
    def step(x):
        for _ in range(3):
            x = xp.add(x, 1)
        return x

    def peak(function):
        x = xp.asarray(np.zeros(8 * MiB, "f"))
        pool.trim()
        pool.reset_peak_stats()
        results = [xp.asnumpy(function(x)).min() for _ in range(4)]
        assert results == [3] * 4
        return pool.stats().peak_reserved_bytes

    pool = rig.pools[0]
    assert peak(step) * 1.1 >= peak(graphed(step))


@pytest.mark.parametrize("size", [20_000, 3 * MiB])
def test_results_where_a_larger_temporary_was(xp, size):
    def step(x):
        wide = xp.add(x, 1)
        picked = xp.add(wide[2 * size - 8 :][:size], wide[8 : size + 8])
        del wide
        return xp.add(picked, 1), xp.add(picked, 2)

    fast, data = graphed(step), np.arange(3 * size, dtype="i")
    for n in range(4):
        first, second = fast(xp.asarray(data + n))
        expected = 2 * (data[:size] + n + 1) + 2 * size
        assert_array_equal([xp.asnumpy(first), xp.asnumpy(second)], [expected + 1, expected + 2])


def test_no_argument_is_kept_alive(rig, xp, no_gc):
    pool, fast = rig.pools[0], graphed(lambda x: eager(xp.add)(xp.add(x[1:], 1), x[1:]))
    for _ in range(4):
        alive = weakref.ref(x := xp.asarray(np.ones(MiB, "f")))
        fast(x)
        del x
        assert alive() is None
    rig.synchronize()
    assert pool.stats().allocated_bytes == 0


def test_queued_launches_keep_their_own_arguments(rig, xp):
    fast = graphed(lambda x: xp.add(xp.multiply(x, 2), 1))
    inputs = [xp.asarray(np.full(1000, n, "f")) for n in range(40)]
    fast(inputs[0]), fast(inputs[0])
    with rig.without_waiting():
        results = [fast(xp.add(x, 0)) for x in inputs]
    assert [xp.asnumpy(y).max() for y in results] == [2 * n + 1 for n in range(40)]


def test_the_function_sees_each_alignment(xp):
    alignment = unwatched(lambda x: x.data.ptr % 16)
    fast, table = graphed(lambda x: xp.add(x, alignment(x))), xp.asarray(np.zeros(300, "f"))
    for start in [*range(70)] * 2:
        assert xp.asnumpy(fast(table[start : start + 8])).max() == 4 * start % 16
    assert fast.stats().captures == 5


def test_what_the_function_keeps_of_an_argument_is_the_callers_memory(xp):
    kept, inputs = [], [xp.asarray(np.full(MiB, n, "f")) for n in range(3)]
    keep = unwatched(kept.extend)
    fast = graphed(lambda x: keep([x, x[5:]]))
    for x in inputs:
        fast(x)
    assert [each.data.ptr for each in kept[2:]] == [inputs[1].data.ptr, inputs[1][5:].data.ptr]


def test_a_result_that_the_function_also_keeps(xp):
    def step(x):
        keep(0, y := xp.add(x, 1))
        return y

    fast, latest = graphed(step), [None]
    keep = unwatched(latest.__setitem__)
    results = [fast(xp.asarray([n])) for n in range(5)]
    assert [xp.asnumpy(y).item() for y in (*results, *latest)] == [1, 2, 3, 4, 5, 5]


def test_a_variable_that_it_reads_and_replaces(xp):
    def step():
        nonlocal u
        u = xp.add(u, 1)

    fast, u = graphed(step), xp.asarray([0])
    with pytest.warns(RuntimeWarning, match="changes u, which is not among its arguments"):
        [fast() for _ in range(10)]
    assert xp.asnumpy(u).item() == 10


@pytest.mark.parametrize("wrap", [lambda f: f, eager], ids=["in the graph", "in an eager call"])
def test_a_variable_that_the_caller_replaces(xp, wrap):
    def with_new_array(n):
        nonlocal w
        w = xp.asarray(n)
        return xp.asnumpy(fast())

    fast, w, results = graphed(lambda: wrap(xp.multiply)(w, 2)), None, []
    for n in range(3):
        w = xp.asarray(n)
        results += [xp.asnumpy(fast()) for _ in range(4)]
    assert (results, fast.stats().capture_reasons["w changed"]) == ([0] * 4 + [2] * 4 + [4] * 4, 2)
    with pytest.warns(RuntimeWarning, match="w keeps changing"):
        assert [*map(with_new_array, range(40))] == [*range(0, 80, 2)]


def test_the_allocator_can_be_inspected_beside_stand_ins(rig, xp):
    @unwatched
    def inspect():
        pool.check()
        seen.append(pool.stats().reserved_bytes)
        assert pool.snapshot()

    pool, seen, x = rig.pools[0], [], xp.asarray(np.ones(4 * MiB, "f"))
    (fast := graphed(lambda x: inspect()))(x), fast(x)
    assert seen[1] - seen[0] == 2 * MiB
    assert pool.total_bytes() == seen[0]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [7, 1001, 3 * MiB + 1])
def test_copies_and_memsets_move_between_kinds_of_memory(cp, growth, size):
    from cuda.bindings import driver

    import allocator

    @pure
    def step(source, target, table):
        stream = cp.cuda.get_current_stream().ptr
        total = cp.zeros(size, "b")
        target.data.copy_from_device_async(source.data, size)
        source[1:].fill(0)
        cp.cuda.runtime.memcpy2DAsync(table.data.ptr + 1, 16, target.data.ptr, 2, 2, 3, 3, stream)
        assert not driver.cuMemsetD2D16Async(table.data.ptr + 6, 16, 0x0102, 3, 4, stream)[0]
        total += target
        return total

    def run(function, make, offset):
        source, target, table = make(size + offset)[offset:], make(size), make(64)
        source[...], table[...] = cp.arange(size) % 100 + offset, 0
        return [each.get() for each in (function(source, target, table), source, target, table)]

    def from_pool(pool, size):
        return cp.ndarray(size, "b", pool.malloc(size))

    pools = [
        allocator.install(growth=growth),
        cp.cuda.MemoryPool(),
        allocator.Allocator(growth="virtual"),
    ]
    fast = graphed(step)
    for offset in (0, 3):
        for pool in pools * 2:
            make = partial(from_pool, pool)
            for got, expected in zip(run(fast, make, offset), run(step, make, offset), strict=True):
                assert_array_equal(got, expected)
    assert fast.stats().replays == 8


@pytest.mark.gpu
@pytest.mark.parametrize("size", [128, 1 << 18])
def test_libraries_and_end_pointers(cp, growth, size):
    import allocator

    source = """extern "C" __global__ void span(float* begin, float* end, float* out, float* last) {
        *out = end - begin;
        last[-1] = end[-1];
    }"""
    kernel = cp.RawKernel(source, "span")

    @pure
    def launch(x, out):
        ends = [cp.uint64(each.data.ptr + each.nbytes) for each in (x, out)]
        kernel((1,), (1,), (x, ends[0], out, ends[1]))

    def step(x):
        launch(x, out := cp.zeros(size, "f"))
        return out, cp.cumsum(x[::-1] > 0.5), cp.fft.rfft(x), x.max(), cp.concatenate([x] * 3)

    allocator.install(growth=growth)
    fast, results = graphed(step), []
    inputs = [cp.random.random(size, "f") for _ in range(5)]
    results = [fast(x) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        for got, expected in zip(result, step(x), strict=True):
            assert_array_equal(got.get(), expected.get())
    assert fast.stats().replays == 3


@pytest.mark.gpu
def test_an_argument_behind_a_texture_runs_eagerly(cp, growth):
    import allocator

    source = """extern "C" __global__ void fetch(float* out, cudaTextureObject_t from) {
        *out = tex1Dfetch<float>(from, 0);
    }"""
    kernel, texture, runtime, kept = (
        cp.RawKernel(source, "fetch"),
        cp.cuda.texture,
        cp.cuda.runtime,
        [],
    )

    @pure
    def step(x):
        channel = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
        memory = texture.ResourceDescriptor(
            runtime.cudaResourceTypeLinear, arr=x, chDesc=channel, sizeInBytes=x.nbytes
        )
        kept.append(texture.TextureObject(memory, texture.TextureDescriptor()))
        kernel((1,), (1,), (out := cp.empty(1, "f"), kept[-1]))
        return out

    allocator.install(growth=growth)
    fast = graphed(step)
    with pytest.warns(RuntimeWarning, match="texture"):
        assert [fast(cp.full(128, n, "f")).item() for n in range(4)] == [0, 1, 2, 3]
