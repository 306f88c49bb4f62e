"""A graph that is cut for calls that cannot be captured."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import allocator
from allocator import eager, graphed
from tests.arrays import counted, unwatched
from tests.rigs import MiB

CALLS = range(4)


def test_a_replay_runs_graph_call_graph_on_real_data(xp):
    rng, seen = np.random.default_rng(0), []
    weights = rng.standard_normal((3, 8, 8)).astype("f")
    on_device = xp.asarray(weights)

    @counted
    def network(x):
        skip = x
        for w in on_device:
            x = xp.tanh(eager(xp.matmul)(x, w))
            eager(lambda log, x: log.append(xp.asnumpy(x)))(seen, x)
        return xp.add(x, skip)

    fast = graphed(network)
    for n in CALLS:
        data = expected = rng.standard_normal((4, 8)).astype("f")
        result = fast(xp.asarray(data))
        for w, logged in zip(weights, seen[3 * n :], strict=True):
            assert_allclose(logged, expected := np.tanh(expected @ w), atol=1e-4)
        assert_allclose(xp.asnumpy(result), expected + data, atol=1e-4)
    assert network.calls == 2


def test_a_call_can_write_to_its_arguments_and_return_them(xp):
    def step(x):
        y = xp.add(x, 1)
        same, extra = eager(lambda y: (xp.multiply(y, 2, out=y), {"k": 5}))(y)
        xp.add(same, extra["k"], out=same)
        return y

    fast = graphed(step)
    assert [xp.asnumpy(fast(xp.asarray([n]))).item() for n in CALLS] == [7, 9, 11, 13]


def test_scratch_is_reused_across_cuts_and_shared_between_shapes(rig, xp):
    def deep(x):
        for _ in range(6):
            x = eager(xp.negative)(xp.add(x, 1))
        return x[:4]

    fast, source = graphed(deep), xp.asarray(np.ones(MiB, "f"))
    for size in [MiB // 2, MiB, 3 * MiB // 4] * 3:
        assert xp.asnumpy(fast(source[:size])).tolist() == [1] * 4
    assert rig.pools[0].stats().frozen_bytes <= (4 * 4 + 2) * MiB


def test_an_array_that_outlives_the_capture_keeps_its_contents(rig, xp):
    pool_id, kept = allocator.new_pool_id(), []
    keep = unwatched(kept.append)
    other = graphed(lambda x: xp.negative(xp.negative(xp.negative(x))), pool_id)

    def step(x):
        keep(y := xp.add(x, 1))
        return eager(xp.add)(y, 1)

    fast, x, noise = graphed(step, pool_id), *(xp.asarray(np.full(n * MiB, n, "f")) for n in (1, 2))
    other(noise), other(noise), fast(x), fast(x), other(noise)
    assert (xp.asnumpy(kept[1]) == 2).all()


def test_random_programs_in_one_pool_equal_eager_ones(rig, xp):
    picks, sizes = st.integers(0, 99), st.sampled_from([3, 20_000, 300_000])
    steps = st.tuples(
        st.sampled_from(["add", "in place", "flip", "drop"]), st.booleans(), picks, picks
    )

    def run(program, x, y, cut):
        values = [x, y]
        for kind, is_eager, first, second in program:
            a, b = values[first % len(values)], values[second % len(values)]
            add = cut(xp.add) if is_eager else xp.add
            if kind == "drop":
                del values[2 + first % 3 : 3 + first % 3]
            elif kind == "flip":
                values.append(a[::-1])
            else:
                values.append(add(a, 1, out=a) if kind == "in place" else add(a, b))
        return values[-3:]

    @settings(max_examples=25)
    @given(st.lists(st.tuples(st.lists(steps, max_size=10), sizes, st.booleans()), max_size=3))
    def check(cases):
        pool_id = allocator.new_pool_id()
        functions = [graphed(partial(run, program, cut=eager), pool_id) for program, *_ in cases]
        for n in CALLS:
            for fast, (program, size, same) in zip(functions, cases, strict=True):
                outcomes = []
                for function in (fast, partial(run, program, cut=lambda add: add)):
                    x = xp.asarray(np.arange(size) + n)
                    y = x if same else xp.negative(x)
                    outcomes.append([xp.asnumpy(each) for each in (*function(x, y), x, y)])
                assert_array_equal(*outcomes)
        rig.pools[0].check()

    check()


def test_segments_may_fork(rig, xp):
    side = rig.new_stream()

    def forked(x):
        main = rig.current_stream()
        side.wait_event(main.record())
        with side:
            left = xp.add(xp.add(x, 1), 1)
        right = xp.multiply(xp.multiply(x, 2), 2)
        main.wait_event(side.record())
        return xp.add(left, right)

    fast = graphed(lambda x: forked(eager(xp.negative)(forked(x))))
    for n in CALLS:
        result = xp.asnumpy(fast(xp.asarray(np.full(MiB // 2, n, "f"))))
        assert (result == 5 * -(5 * n + 2) + 2).all()


@pytest.mark.parametrize("size", [1024, MiB], ids=["private", "scratch"])
def test_a_side_stream_does_not_reuse_its_block_from_before_a_cut(rig, xp, size):
    """The main stream reads the block and frees it, and the side stream forks from before that."""
    side, places = rig.new_stream(), {}
    note = unwatched(lambda name, array: places.update({name: array.data.ptr}))

    def step(x):
        main = rig.current_stream()
        side.wait_event(main.record())
        with side:
            early = xp.add(x, 1)
        main.wait_event(side.record())
        eager(tuple)()
        fork = main.record()
        rig.stall(5)
        doubled = xp.multiply(early, 2)
        note("early", early)
        del early
        side.wait_event(fork)
        with side:
            late = xp.add(x, 100)
        note("late", late)
        main.wait_event(side.record())
        return xp.add(doubled, late)

    fast, x = graphed(step), xp.asarray(np.ones(size, "f"))
    fast(x)
    for _ in CALLS:
        assert (xp.asnumpy(fast(x)) == 105).all()
    assert places["early"] != places["late"]


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda xp, x: (xp.add(x[1:], 0), 1), r"shape \(1,\)"),
        (lambda xp, x: (xp.multiply(x, 0.5), 1), "dtype float64"),
        (lambda xp, x: (xp.add(x, 0), 1.0), "returned 1.0"),
        (lambda xp, x: [xp.add(x, 0), 1], "another structure"),
    ],
)
@pytest.mark.growth("chunks")
def test_a_changed_result_raises_and_the_function_still_works(xp, change, text):
    behaviour = [usual := lambda xp, x: (xp.add(x, 0), 1)]
    fast = graphed(lambda x: xp.add(*eager(lambda x: behaviour[0](xp, x))(x)))
    x = xp.asarray([1, 2])
    fast(x), fast(x)
    behaviour[0] = change
    with pytest.raises(RuntimeError, match=text):
        fast(x)
    behaviour[0] = usual
    assert xp.asnumpy(fast(x)).tolist() == [2, 3]


@pytest.mark.parametrize("how", ["argument", "closure"])
def test_a_call_that_keeps_a_temporary_is_caught(xp, how):
    def step(x):
        y = xp.add(x, 1)
        if how == "argument":
            return eager(lambda y: history.append(y[1:]))(y)
        return eager(lambda: history.append(y))()

    history, fast, x = [], graphed(step), xp.asarray([1, 2])
    fast(x), fast(x)
    with pytest.raises(RuntimeError, match="kept one of its array arguments"):
        fast(x)


def test_a_call_may_keep_the_callers_array(xp):
    history, inputs = [], [xp.asarray([n, n]) for n in CALLS]
    fast = graphed(lambda x: eager(history.append)(x[1:]))
    for x in inputs:
        fast(x)
    assert [each.data.ptr for each in history] == [x[1:].data.ptr for x in inputs]


@pytest.mark.growth("chunks")
def test_a_closure_has_the_values_that_it_had_at_the_cut(xp):
    def step(x):
        box = SimpleNamespace(x=x)
        for w in weights:
            x = xp.add(eager(lambda: xp.multiply(x, w))(), 1)  # noqa: B023
            box.x = eager(lambda box: xp.add(box.x, 1))(box)
        return x, box.x

    fast, weights = graphed(step), [xp.asarray(2), xp.asarray(3)]
    results = [[xp.asnumpy(y) for y in fast(xp.asarray(n))] for n in range(5)]
    assert (results, fast.stats().replays) == ([[6 * n + 4, n + 2] for n in range(5)], 3)


@pytest.mark.parametrize("where", ["variable", "local", "global", "argument"])
@pytest.mark.growth("chunks")
def test_a_call_that_stores_its_result_runs_eagerly(xp, where):
    def step(x, owner):
        def work():
            nonlocal y
            y = xp.multiply(x, 2) if where == "variable" else None
            if where != "variable":
                {"local": local, "global": shared, "argument": owner.d}[where]["y"] = xp.add(x, x)

        y, local = None, {}
        eager(work)()
        found = owner.d if where == "argument" else shared if where == "global" else local
        return xp.add(found["y"] if y is None else y, 1)

    fast, shared, owner = graphed(step), {}, SimpleNamespace(d={})
    with pytest.warns(RuntimeWarning, match="runs eagerly"):
        assert [xp.asnumpy(fast(xp.asarray(n), owner)) for n in range(6)] == [1, 3, 5, 7, 9, 11]


@pytest.mark.growth("chunks")
def test_host_arrays_are_as_they_were_at_the_cut(xp):
    def step():
        scale, parts = np.zeros(1), []
        for scale[0] in (1, 2):
            parts.append(eager(xp.asarray)(scale))
        return xp.add(xp.add(*parts), eager(xp.asarray)(staging))

    fast, staging = graphed(step), np.zeros(1)
    assert [(staging.fill(n), xp.asnumpy(fast()).item())[1] for n in range(5)] == [3, 4, 5, 6, 7]
    assert fast.stats().replays == 3


@pytest.mark.growth("chunks")
def test_a_call_that_changes_a_local_object_only_later(xp):
    def check(result):
        if xp.asnumpy(result.y) == 3:
            result.done = True

    def step(x):
        eager(check)(result := SimpleNamespace(y=xp.add(x, 1), done=False))
        return result

    fast = graphed(step)
    assert [fast(xp.asarray(0)).done for _ in range(3)] == [False] * 3
    with pytest.raises(RuntimeError, match="changed a local variable"):
        fast(xp.asarray(2))


@pytest.mark.growth("chunks")
def test_a_call_may_return_an_object(xp):
    fast = graphed(lambda x: xp.add(eager(lambda: SimpleNamespace(y=xp.add(x, 1), k=2))().y, 1))
    assert [xp.asnumpy(fast(xp.asarray(n))) for n in range(5)] == [2, 3, 4, 5, 6]


@pytest.mark.growth("chunks")
def test_a_calls_closure_follows_the_arguments(xp):
    def step(x, options):
        tail = x[1:]
        eager(lambda: xp.add(tail, options["by"], out=tail))()
        return xp.multiply(x, 2)

    fast = graphed(step)
    inputs = [xp.asarray([n, n]) for n in range(6)]
    results = [xp.asnumpy(fast(x, {"by": xp.asarray(10)})).tolist() for x in inputs]
    assert results == [[2 * n, 2 * n + 20] for n in range(6)]
    assert [xp.asnumpy(x).tolist() for x in inputs] == [[n, n + 10] for n in range(6)]
    assert fast.stats().replays == 4


@pytest.mark.parametrize("failing", [1, 2], ids=["at capture", "in a replay"])
@pytest.mark.growth("chunks")
def test_an_exception_leaves_the_effects_so_far(xp, failing):
    @counted
    def check():
        if check.calls == failing + 1:
            raise ZeroDivisionError

    fast = graphed(lambda x: (xp.add(x, 1, out=x), eager(check)(), xp.add(x, 10, out=x)))
    x = xp.asarray([0])
    for _ in range(failing):
        fast(x)
    with pytest.raises(ZeroDivisionError):
        fast(x)
    fast(x), fast(x)
    assert xp.asnumpy(x).item() == 11 * (failing + 2) + 1


def test_aliasing_that_shows_after_a_cut(xp):
    state = xp.asarray([1])
    fast = graphed(lambda x: xp.add(eager(xp.negative)(x), xp.add(state, 1, out=state)))
    assert [xp.asnumpy(fast(state[:])).item() for _ in range(5)] == [1] * 5
    assert xp.asnumpy(fast(xp.asarray([0]))).item() == 7


def test_an_operation_after_a_cut_that_must_see_the_alias_is_refused_once(xp):
    state = xp.asarray([1, 2])
    fast = graphed(lambda x: (eager(tuple)(), xp.add(x[::-1], 0, out=state)))
    fast(state[:])
    with pytest.raises(RuntimeError, match="by another name"):
        fast(state[:])
    fast(state[:]), fast(state[:])
    assert xp.asnumpy(state).tolist() == [2, 1]


@pytest.mark.parametrize("same_pool", [True, False])
def test_the_pool_is_held_across_the_cuts(xp, same_pool):
    pool_id, x = allocator.new_pool_id(), xp.asarray([0])
    with allocator.capture(pool_id if same_pool else allocator.new_pool_id()) as graph:
        xp.add(x, 1, out=x)
    fast = graphed(lambda: eager(graph.launch)(), pool_id)
    fast()
    if same_pool:
        with pytest.raises(RuntimeError, match="same pool"):
            fast()
        graph.launch()
    else:
        fast()
    assert xp.asnumpy(x).item() == 2


@pytest.mark.growth("chunks")
def test_it_is_a_plain_call_elsewhere_and_raises_in_a_bare_capture(rig, xp):
    assert eager(divmod)(7, 2) == (3, 1)
    with pytest.raises(RuntimeError, match="bare capture"), allocator.capture():
        eager(divmod)(7, 2)
    with pytest.raises(RuntimeError, match="bare capture"):
        rig.captured(lambda: eager(divmod)(7, 2))
    with pytest.raises(TypeError, match="needs a function"):
        eager(None)
