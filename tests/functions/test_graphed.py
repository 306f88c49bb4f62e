"""A graphed function gives eager results, or a clear error."""

import copy
import gc
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import allocator
from tests.arrays import counted
from tests.rigs import MiB, run_python

Pair = namedtuple("Pair", "first second")
CALLS = range(4)


def numbers(*shape, start=0):
    return np.arange(start, start + np.prod(shape, dtype=int), dtype="f").reshape(shape)


def test_it_warms_up_captures_and_replays_and_each_call_acts_once(xp):
    total = xp.asarray(np.zeros(3, "f"))

    @counted
    def step(x):
        xp.add(total, x, out=total)
        return xp.multiply(total, 2)

    fast = allocator.graphed(step)
    results = [fast(xp.asarray(numbers(3))) for _ in range(6)]
    assert step.calls == 2
    for n, result in enumerate(results, start=1):
        assert_array_equal(xp.asnumpy(result), numbers(3) * 2 * n)


@pytest.mark.growth("chunks")
def test_nested_arguments_and_results(xp):
    @allocator.graphed
    def mix(pair, *, options):
        y = xp.multiply(xp.add(pair.first, pair.second[0]), options["scale"])
        return {"y": [y, y[::-1]], "rest": Pair(None, ("text", np.arange(2))), "none": y[:0]}

    for n in CALLS:
        x = xp.asarray(numbers(4, start=n))
        result = mix(Pair(x, [xp.asarray(numbers(4))]), options={"scale": 3})
        y, backwards = result["y"]
        xp.add(y, 1, out=y)
        assert_array_equal(
            xp.asnumpy(backwards), ((numbers(4, start=n) + numbers(4)) * 3 + 1)[::-1]
        )
        assert (result["rest"].second[0], result["none"].shape) == ("text", (0,))
        assert result["rest"].second[1].tolist() == [0, 1]
        result["rest"].second[1][:] = 9


def test_many_arguments_of_awkward_sizes_and_offsets(xp):
    fast = allocator.graphed(lambda xs: [xp.add(xp.add(x, 1, out=x), 1) for x in xs])
    cuts = [slice(n % 5, n % 5 + 3**n) for n in range(13)] * 2
    for n in CALLS:
        data = np.random.default_rng(n).integers(0, 100, 3**12 + 9, "b")
        tables = [xp.asarray(data) for _ in cuts]
        results = fast([table[cut] for table, cut in zip(tables, cuts, strict=True)])
        for table, cut, result in zip(tables, cuts, results, strict=True):
            (expected := data.copy())[cut] += 1
            assert_array_equal(xp.asnumpy(table), expected)
            assert_array_equal(xp.asnumpy(result), data[cut] + 2)


@pytest.mark.growth("chunks")
def test_each_signature_has_its_graph(xp):
    divide = counted(lambda x, k: xp.divide(x, k))
    fast, square = allocator.graphed(divide), xp.asarray(numbers(2, 2, start=1))
    arrays = [square, square.T, square[:1], xp.asarray(np.ones((2, 2), "d"))]
    cases = [(x, 2) for x in arrays] + [
        (square, k) for k in (2.0, np.float64(2), 0.0, -0.0, np.nan)
    ]
    for _ in CALLS:
        for x, k in cases:
            got, expected = xp.asnumpy(fast(x, k)), xp.asnumpy(xp.divide(x, k))
            assert_array_equal(got, expected, strict=True)
    assert divide.calls == 2 * len(cases)


VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.T,
    "backwards": lambda a: a[::-1, ::-2],
    "column": lambda a: a[:, 3],
    "corner": lambda a: a[::3, 2:4],
    "element": lambda a: a[2, 2, ...],
    "empty": lambda a: a[:0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_an_update_in_place_reaches_the_caller_and_nothing_beside_it(xp, view):
    fast = allocator.graphed(lambda x: (xp.add(x, 100, out=x), xp.negative(x)))
    for n in CALLS:
        expected = numbers(7, 20, start=n)
        table = xp.asarray(expected)
        same, negated = fast(x := view(table))
        view(expected)[...] += 100
        assert same is x
        assert_array_equal(xp.asnumpy(table), expected)
        assert_array_equal(xp.asnumpy(negated), -view(expected))


def test_one_column_does_not_cost_its_table(rig, xp):
    table = xp.asarray(np.ones((64, 1 << 16), "f"))
    fast = allocator.graphed(lambda x: xp.add(x, 1))
    assert [xp.asnumpy(fast(table[:, n])).sum() for n in CALLS] == [128] * 4
    assert rig.pools[0].stats().frozen_bytes < MiB


@pytest.mark.growth("chunks")
def test_arguments_that_alias_behave_as_they_do_eagerly(xp):
    def bump(xp, a, b):
        xp.add(a, 1, out=a)
        return xp.multiply(a, b), b[1:]

    fast = allocator.graphed(lambda a, b: bump(xp, a, b))
    cuts = [(0, 8), (0, 0), (0, 2), (3, 1)]
    for a, b in cuts * 4:
        data = numbers(16)
        x = xp.asarray(data)
        product, tail = fast(x[a : a + 6], x[b : b + 6])
        assert_array_equal(xp.asnumpy(product), bump(np, data[a : a + 6], data[b : b + 6])[0])
        assert_array_equal(xp.asnumpy(x), data)
        assert tail.data.ptr == x[b + 1 :].data.ptr


@pytest.mark.parametrize("first_alias", [1, 3], ids=["at capture", "in a replay"])
@pytest.mark.growth("chunks")
def test_an_argument_that_is_also_a_global(xp, first_alias):
    state = xp.asarray(numbers(3))
    fast = allocator.graphed(lambda x: xp.add(xp.add(state, 1, out=state), x))
    for _ in range(first_alias):
        fast(xp.asarray(numbers(3)))
    results = [fast(state), fast(state)]
    results += [fast(xp.asarray(numbers(3))) for _ in "ab"]
    after = numbers(3, start=first_alias)
    expected = [2 * (after + 1), 2 * (after + 2), after + 3 + numbers(3), after + 4 + numbers(3)]
    assert_array_equal([xp.asnumpy(each) for each in results], expected)
    assert (fast.stats().eager_calls, fast.stats().captures) == (2, 2)


@pytest.mark.parametrize("static", [0, "weights", ["weights"]])
def test_a_static_argument_must_not_move(rig, xp, static):
    @allocator.graphed(static=static)
    def apply(weights, x):
        return xp.multiply(weights["w"][:4], x)

    w, x = xp.asarray(np.zeros(MiB, "f")), xp.asarray(numbers(4))
    for n in CALLS:
        xp.add(w, 1, out=w)
        assert_array_equal(xp.asnumpy(apply({"w": w}, x)), numbers(4) * (n + 1))
        apply(x=x, weights={"w": w})
    assert rig.pools[0].stats().frozen_bytes < MiB
    with pytest.raises(ValueError, match="static argument 'weights' has moved"):
        apply({"w": xp.add(w, 0)}, x)


def test_borrowed_results_survive_the_pools_other_graphs_and_feed_back(xp):
    pool_id = allocator.new_pool_id()
    other = allocator.graphed(lambda x: xp.negative(xp.negative(xp.negative(x))), pool_id)
    fast = allocator.graphed(lambda x: xp.add(xp.add(x, 1), 1), pool_id, copy_results=False)
    y, noise, addresses = xp.asarray(np.zeros(MiB, "f")), xp.asarray(np.ones(2 * MiB, "f")), []
    for n in range(5):
        other(noise), other(noise)
        y = fast(y)
        other(noise)
        addresses.append(y.data.ptr)
        assert (xp.asnumpy(y) == 2 * (n + 1)).all()
    assert len(set(addresses[1:])) == 1


def test_shapes_share_scratch_and_the_warm_up_is_not_kept(rig, xp):
    def footprint(sizes):
        fast = allocator.graphed(lambda x: xp.add(xp.tanh(xp.multiply(x, 0)), x)[:8])
        for size in sizes * 3:
            assert xp.asnumpy(fast(source[: size * MiB // 2])).tolist() == [1] * 8
        added = pool.total_bytes() - baseline
        fast(source[: 3 * MiB + 1])
        assert pool.total_bytes() - baseline <= added + 18 * MiB  # Its result, and no temporaries.
        allocator.teardown()
        assert pool.total_bytes() == baseline
        return added

    pool, source = rig.pools[0], xp.asarray(np.ones(4 * MiB, "f"))
    pool.trim()
    baseline = pool.total_bytes()
    assert footprint([3, 8, 1, 5, 7]) <= footprint([8]) + 2 * MiB <= (3 * 16 + 6) * MiB


@pytest.mark.growth("chunks")
def test_the_cache_is_bounded_and_warns_when_it_thrashes(rig, xp):
    add = counted(lambda x, k: xp.add(x, k))
    fast, x = allocator.graphed(add, max_graphs=2), xp.asarray(numbers(2))
    for k in (0, 0, 1, 1, 0, 2, 2, 0):
        fast(x, k)
    rig.synchronize()
    assert add.calls == 6
    assert rig.eventually(lambda: len(rig.pools[0].snapshot().graphs) == 2)
    with pytest.warns(RuntimeWarning, match="thrashing.*max_graphs"):
        assert xp.asnumpy(fast(x, 1)).tolist() == [1, 2]
    changing = allocator.graphed(add, max_graphs=2)
    with pytest.warns(RuntimeWarning, match="changing scalars"):
        [changing(x, k) for k in range(100)]


@pytest.mark.growth("chunks")
def test_methods_have_graphs_for_each_instance(xp, no_gc):
    class Layer:
        __hash__ = None

        def __init__(self, bias):
            self.bias = xp.asarray(numbers(2, start=bias))

        @allocator.graphed(static=1)
        def forward(self, w, x):
            """Its text."""
            return xp.add(xp.multiply(w, x), self.bias)

    layers, x = [Layer(0), Layer(10)], xp.asarray(numbers(2))
    w = xp.add(x, 0)
    for _ in CALLS:
        assert [xp.asnumpy(each.forward(w, x)).tolist() for each in layers] == [[0, 2], [10, 12]]
    twin = copy.copy(layers[0])
    twin.bias = layers[1].bias
    assert xp.asnumpy(twin.forward(w, x)).tolist() == [10, 12]
    assert [*vars(twin)] == ["bias"]
    assert twin.forward.__doc__ == "Its text."
    gone = weakref.ref(layers.pop())
    assert gone() is None


def test_it_follows_the_callers_stream_from_several_threads(rig, xp):
    fast = allocator.graphed(lambda x: xp.add(xp.multiply(x, 2), 1))

    def work(k):
        with rig.new_stream() as stream:
            x = xp.asarray(np.full(MiB // 2, k, "f"))
            results = [fast(xp.add(x, n)) for n in range(8)]
            assert rig.current_stream() is stream
            return all((xp.asnumpy(y) == 2 * (k + n) + 1).all() for n, y in enumerate(results))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(8)))


def test_a_replay_does_not_block_and_streams_take_turns(rig, xp):
    def slow(x):
        doubled = xp.multiply(x, 2)
        rig.stall()
        return xp.add(doubled, 1)

    fast, inputs = allocator.graphed(slow), [xp.asarray(np.full(MiB, k, "f")) for k in (1, 2)]
    fast(inputs[0]), fast(inputs[0])
    rig.synchronize()
    streams, results = [rig.new_stream(), rig.new_stream()], []
    for stream, x in zip(streams, inputs, strict=True):
        with stream:
            results.append(fast(x))
    assert not streams[0].done
    streams[1].synchronize()
    assert streams[0].done
    assert [xp.asnumpy(y).max() for y in results] == [3, 5]


def test_many_replays_can_be_queued(rig, xp, no_gc):
    fast, x = allocator.graphed(lambda x: xp.add(x, 1)), xp.asarray([0])
    x = fast(fast(x))
    with rig.without_waiting():
        for _ in range(100):
            x = fast(x)
    assert xp.asnumpy(x) == 102


def test_it_runs_inline_in_another_capture(rig, xp):
    inner = allocator.graphed(lambda x: xp.add(x, 1))
    outer, x = allocator.graphed(lambda x: inner(inner(x))), xp.asarray(numbers(2))
    assert [xp.asnumpy(outer(x)).tolist() for _ in CALLS] == [[2, 3]] * 4
    assert len(rig.pools[0].snapshot().graphs) == 1
    with allocator.capture() as graph:
        y = outer(x)
    xp.add(x, 10, out=x)
    graph.launch()
    assert xp.asnumpy(y).tolist() == [12, 13]


def test_teardown_covers_it_and_it_starts_afresh(rig, xp):
    add = counted(lambda x: xp.add(x, 1))
    fast, x = allocator.graphed(add), xp.asarray(np.ones(MiB, "f"))
    results = [fast(x) for _ in CALLS]
    allocator.teardown()
    assert rig.pools[0].stats().frozen_bytes == 0
    results += [fast(x) for _ in CALLS]
    assert (add.calls, {xp.asnumpy(y).min() for y in results}) == (4, {2})


def test_its_memory_outlasts_the_copies_after_its_last_launch(rig):
    source = """
        import sys, cupy, numpy as np, allocator
        from tests.arrays import arrays_for
        from tests.rigs import CudaRig, HostRig, MiB

        rig = HostRig() if sys.argv[1] == "host" else CudaRig()
        pool, xp = rig.current_pool(growth=sys.argv[2]), arrays_for(rig, cupy)
        last = allocator.eager(lambda y: (rig.stall(), xp.add(y, 1))[1])
        fast, x = allocator.graphed(lambda x: last(xp.add(x, 1))), xp.asarray(np.ones(MiB, "f"))
        y = [fast(x) for _ in range(3)][-1]
        del fast
        print(pool.stats().frozen_bytes > 0, xp.asnumpy(y).min(), pool.stats().frozen_bytes)
    """
    assert run_python(source, rig.name, rig.growth) == "True 3.0 0\n"


@pytest.mark.growth("chunks")
def test_what_cannot_be_captured_is_named_with_its_remedy_and_loses_nothing(rig, xp):
    def step(x):
        xp.add(x, 1, out=x)
        xp.asnumpy(x)

    fast, x = allocator.graphed(step), xp.asarray(np.zeros((2, 2), "f"))
    fast(x)
    line = step.__code__.co_firstlineno + 2 if rig.name == "cuda" else r"\d+"
    for _ in "ab":
        with pytest.raises(RuntimeError, match=rf"\.py:{line} in .* cannot be .*allocator\.eager"):
            fast(x)
    gc.collect()
    assert (xp.asnumpy(x).max(), rig.pools[0].stats().frozen_bytes) == (1, 0)


def test_running_out_of_memory_in_a_capture_has_no_effect(rig, xp):
    fast = allocator.graphed(lambda x: xp.add(xp.add(x, 1, out=x), xp.negative(x))[:1])
    pool, x = rig.pools[0], xp.asarray(np.zeros(2 * MiB, "f"))
    fast(x)
    pool.trim()
    pool.set_limit(pool.total_bytes() + 12 * MiB)
    with pytest.raises(allocator.OutOfMemoryError):
        fast(x)
    pool.set_limit(0)
    fast(x)
    assert (xp.asnumpy(x) == 2).all()


@pytest.mark.growth("chunks")
def test_a_list_that_contains_itself_is_refused(xp):
    (endless := []).append(endless)
    with pytest.raises(ValueError, match="contain themselves"):
        allocator.graphed(len)(endless)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"fn": 3}, TypeError, "needs a function"),
        ({"pool_id": 1 << 40}, ValueError, "unknown pool_id"),
        ({"static": "z"}, ValueError, "no such argument"),
        ({"static": 2}, ValueError, "no such position"),
        ({"static": 0.0}, TypeError, "static"),
        ({"max_graphs": 0}, ValueError, "max_graphs"),
        ({"copy_results": None}, TypeError, "copy_results"),
    ],
)
def test_a_bad_option_is_named(options, error, text):
    with pytest.raises(error, match=text):
        allocator.graphed(**{"fn": lambda x, y: x, **options})


def test_it_needs_this_allocator(cp):
    with pytest.raises(RuntimeError, match="not using this allocator"):
        allocator.graphed(print)()


@pytest.mark.gpu
@pytest.mark.parametrize("draw", ["random", "standard_gamma", "randint", "permutation"])
def test_global_random_state_needs_eager(cp, draw):
    allocator.install()
    function = getattr(cp.random, draw)
    arguments = {"random": [99], "standard_gamma": [2.0, 99], "randint": [0, 1 << 20, 99]}
    bad = allocator.graphed(lambda: function(*arguments.get(draw, [99])))
    good = allocator.graphed(lambda: allocator.eager(function)(*arguments.get(draw, [99])) + 0)
    with pytest.warns(RuntimeWarning, match=r"test_graphed\.py:\d+ .*allocator\.eager"):
        assert len({bad().get().tobytes() for _ in range(5)}) == 5
    hidden = allocator.graphed(allocator.pure(lambda: function(*arguments.get(draw, [99]))))
    hidden()
    with pytest.raises(RuntimeError, match=r"test_graphed\.py:\d+ .*allocator\.eager"):
        hidden()
    assert len({good().get().tobytes() for _ in range(5)}) == 5


@pytest.mark.gpu
def test_a_real_function_on_a_stream_that_was_made_current_by_use(cp, growth):
    def step(x, rng):
        spectrum = cp.fft.rfft(cp.cumsum(x, axis=1) - x.mean(axis=0))
        return abs(spectrum).max(axis=1), cp.concatenate([x.T, x.T]).sum(), rng.random(4)

    allocator.install(growth=growth)
    stream = cp.cuda.Stream(non_blocking=True).use()
    try:
        # A kernel on the current stream seeds each generator.
        fast, generators = allocator.graphed(step), [cp.random.default_rng(1) for _ in "ab"]
        for _ in CALLS:
            x = cp.random.random((300, 1000), "f")
            for got, expected in zip(fast(x, generators[0]), step(x, generators[1]), strict=True):
                assert_array_equal(got.get(), expected.get())
            assert cp.cuda.get_current_stream() is stream
    finally:
        cp.cuda.Stream.null.use()
