"""`scan` against the same loops in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import allocator
from allocator import eager, scan
from allocator.functions.loops.steps import Step
from tests.arrays import counted
from tests.rigs import MiB

pytestmark = pytest.mark.growth("chunks")


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f") / 2


def looped(body, carry, xs, *invariants):
    ys = []
    for x in xs:
        carry, y = body(carry, x, *invariants)
        ys.append(y)
    return carry, np.array(ys)


def sigmoid(xp, x):
    return xp.add(xp.multiply(xp.tanh(xp.multiply(x, 0.5)), 0.5), 0.5)


def gates(xp, x, w, count):
    product = eager(xp.matmul)(x, w)
    size = product.shape[1] // count
    return [product[:, n * size : (n + 1) * size] for n in range(count)]


def gru(xp):
    def body(h, x, w, u):
        (xr, xz, xn), (hr, hz, hn) = gates(xp, x, w, 3), gates(xp, h, u, 3)
        reset, update = sigmoid(xp, xp.add(xr, hr)), sigmoid(xp, xp.add(xz, hz))
        new = xp.tanh(xp.add(xn, xp.multiply(reset, hn)))
        h = xp.add(new, xp.multiply(update, xp.subtract(h, new)))
        return h, h

    return body


def lstm(xp):
    def body(state, x, w, u):
        pairs = zip(gates(xp, x, w, 4), gates(xp, state["h"], u, 4), strict=True)
        i, f, o, g = (xp.add(a, b) for a, b in pairs)
        kept = xp.multiply(sigmoid(xp, f), state["c"])
        c = xp.add(kept, xp.multiply(sigmoid(xp, i), xp.tanh(g)))
        h = xp.multiply(sigmoid(xp, o), xp.tanh(c))
        return {"c": c, "h": h}, h

    return body


def test_a_gru_is_captured_once_for_any_length_and_weights(xp):
    body, h = counted(gru(xp)), random(3, 5)
    for steps in (7, 1, 2, 20):
        xs, weights = random(steps, 3, 4), [random(4, 15) + steps / 50, random(5, 15)]
        invariants = [xp.asarray(each) for each in weights]
        last, ys = scan(body, xp.asarray(h), xp.asarray(xs), invariants=invariants)
        assert_allclose(xp.asnumpy(ys), looped(gru(np), h, xs, *weights)[1], atol=1e-4)
        assert_array_equal(xp.asnumpy(last), xp.asnumpy(ys[-1]))
    assert body.calls == 2


def test_a_backward_lstm_over_the_second_axis(xp):
    xs, weights, zero = random(3, 9, 4), [random(4, 20), random(5, 20)], np.zeros((3, 5), "f")
    state, ys = scan(
        lstm(xp),
        dict.fromkeys("hc", xp.asarray(zero)),
        xp.asarray(xs),
        axis=1,
        reverse=True,
        invariants=[xp.asarray(each) for each in weights],
        output_axis=1,
    )
    expected, steps = looped(lstm(np), {"h": zero, "c": zero}, xs.swapaxes(0, 1)[::-1], *weights)
    assert_allclose(xp.asnumpy(ys), steps[::-1].swapaxes(0, 1), atol=1e-4)
    assert_allclose(xp.asnumpy(state["c"]), expected["c"], atol=1e-4)


@pytest.mark.growth("chunks", "virtual")
def test_a_wave_equation_whose_two_carries_swap(xp):
    def wave(xp):
        def body(fields, _):
            before, now = fields
            curve = xp.subtract(xp.add(xp.roll(now, 1), xp.roll(now, -1)), xp.multiply(now, 2))
            xp.subtract(xp.add(xp.multiply(now, 2), xp.multiply(curve, 0.25)), before, out=before)
            return (now, before), xp.max(now)

        return body

    u = np.exp(-(np.linspace(-4, 4, 200) ** 2))
    init = xp.asarray(u)
    fields, peaks = scan(wave(xp), (init, init), length=150)
    expected, expected_peaks = looped(wave(np), (u.copy(), u.copy()), range(150))
    assert_allclose([xp.asnumpy(each) for each in fields], expected, atol=1e-9)
    assert_allclose(xp.asnumpy(peaks), expected_peaks, atol=1e-9)
    assert_array_equal(xp.asnumpy(init), u)


def test_any_slicing_matches_numpy(xp):
    def body(carry, x):
        return carry, x

    @settings(max_examples=60)
    @given(
        axis=st.integers(-3, 2),
        start=st.none() | st.integers(-3, 4),
        stride=st.sampled_from([None, 1, 2, 3, -1, -2]),
        part=st.sampled_from([None, 1, 2]),
        reverse=st.booleans(),
        output=st.sampled_from(["stack", "concatenate", "last"]),
        output_axis=st.integers(-2, 1),
        dtype=st.sampled_from("bfdD"),
    )
    def check(axis, start, stride, part, reverse, output, output_axis, dtype):
        whole = np.arange(6 * 7 * 10).reshape(6, 7, 10).astype(dtype)
        data, xs = whole[::-1, :, ::2], xp.asarray(whole)[::-1, :, ::2]
        size, length = part or 1, data.shape[axis]
        step = stride or size
        first = start % length if start is not None else 0 if step > 0 else length - size
        starts = range(first, length - size + 1 if step > 0 else -1, step)
        if not starts or first + size > length:
            return
        parts = [data.take(range(at, at + size) if part else at, axis) for at in starts]
        options = {"axis": axis, "start": start, "stride": stride, "part_size": part}
        _, ys = scan(
            body, None, xs, reverse=reverse, output=output, output_axis=output_axis, **options
        )
        last = parts[0 if reverse else -1]
        expected = last if output == "last" else getattr(np, output)(parts, output_axis)
        assert_array_equal(xp.asnumpy(ys), expected, strict=True)

    check()


def test_options_for_each_input_and_output(xp):
    def body(total, x):
        total = xp.add(total, xp.sum(xp.multiply(x["rows"], x["columns"])))
        return total, (total, [x["rows"], None])

    a = np.arange(12).reshape(3, 4)
    xs = {"rows": xp.asarray(a), "columns": xp.asarray(a.T.copy())}
    options = {"axis": {"columns": 1, "rows": 0}, "output": ("last", "concatenate")}
    _, (total, (rows, none)) = scan(body, xp.asarray(0), xs, **options)
    assert (xp.asnumpy(total), none) == ((a * a).sum(), None)
    assert_array_equal(xp.asnumpy(rows), a.ravel())


@pytest.mark.parametrize("steps", [0, 1, 2, 5])
@pytest.mark.parametrize("inside", [False, True], ids=["alone", "in a graphed function"])
def test_each_step_acts_once(xp, steps, inside):
    count = xp.asarray(0)

    def body(carry, x):
        xp.add(count, 1, out=count)
        return xp.add(carry, x), carry

    def run(init, xs):
        return scan(body, init, xs)

    run = allocator.graphed(run) if inside else run
    for n in range(4):
        carry, ys = run(xp.asarray([n, 0]), xp.asarray(np.ones((steps, 2), int)))
        assert xp.asnumpy(carry).tolist() == [n + steps, steps]
        assert ys.shape == (steps, 2)
        assert xp.asnumpy(ys).tolist() == [[n + k, k] for k in range(steps)]
    assert xp.asnumpy(count) == 4 * steps


def test_no_steps_make_no_call_with_side_effects(xp):
    call = counted(lambda x: x)
    carry, ys = scan(lambda c, _: (c, eager(call)(c)), xp.asarray([3]), length=0)
    assert (xp.asnumpy(carry).item(), ys, call.calls) == (3, None, 0)


@pytest.mark.gpu
def test_scalar_carries_and_no_steps_of_a_library_call(cp):
    allocator.install()
    total, ys = scan(lambda c, x: (c + x, c), 0.0, cp.arange(5.0))
    assert (total.item(), ys.tolist()) == (10, [0, 0, 1, 3, 6])
    weights = cp.zeros((4, 15), "f"), cp.zeros((5, 15), "f")
    _, ys = scan(gru(cp), cp.zeros((3, 5), "f"), cp.zeros((0, 3, 4), "f"), invariants=weights)
    assert ys.shape == (0, 3, 5)


@pytest.mark.growth("chunks", "virtual")
def test_a_scan_with_cuts_in_a_graphed_function_and_in_a_scan(xp):
    def inner(carry, x):
        return eager(xp.add)(carry, x), None

    def outer(carry, row):
        return (scan(inner, carry, row)[0],) * 2

    fast = allocator.graphed(lambda xs: scan(outer, xs[0, 0], xs)[1])
    for n in range(4):
        data = np.arange(n, n + 12).reshape(4, 3)
        expected = n + data.sum(axis=1).cumsum()
        assert_array_equal(xp.asnumpy(fast(xs := xp.asarray(data))), expected)
        assert_array_equal(xp.asnumpy(scan(outer, xs[0, 0], xs)[1]), expected)


def test_an_invariant_that_is_updated_in_place(xp):
    total, xs = xp.asarray(0), xp.asarray(np.arange(5))
    scan(lambda c, x, t: (xp.add(t, x, out=t), None), total, xs, invariants=[total])
    scan(lambda c, x, t: (xp.add(t, x, out=total), None), total, xs, invariants=[total])
    assert xp.asnumpy(total) == 20


@pytest.mark.growth("chunks", "virtual")
def test_it_does_not_wait_and_its_memory_does_not_grow_with_the_steps(rig, xp, no_gc):
    def body(u, _):
        return xp.add(xp.multiply(u, 1), 1), None

    pool, u, peaks = rig.pools[0], xp.asarray(np.zeros(MiB // 4, "f")), []
    scan(body, u, length=3), scan(body, u, length=3)
    for steps in (5, 100):
        rig.synchronize()
        pool.reset_peak_stats()
        with rig.without_waiting():
            result, _ = scan(body, u, length=steps)
        assert xp.asnumpy(result).min() == steps
        peaks.append(pool.stats().peak_reserved_bytes)
        del result
    assert peaks[0] == peaks[1]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"body": lambda c, x: c}, TypeError, r"must return \(carry, y\)"),
        ({"body": lambda c, x: (x, None)}, TypeError, r"shape \(2,\) and dtype int64 became"),
        ({"body": lambda c, x: ((c,), None)}, TypeError, "structure of init"),
        ({"body": lambda c, x: (c, 1)}, TypeError, "output must hold only"),
        ({"xs": None}, ValueError, "needs a length"),
        ({"xs": np.zeros(3)}, TypeError, "xs must hold only"),
        ({"length": 4}, ValueError, "only 3 slices"),
        ({"length": -1}, ValueError, "negative"),
        ({"axis": 1}, ValueError, "axis is 1"),
        ({"axis": (0, 0)}, ValueError, "structure of xs"),
        ({"start": 9}, ValueError, "start is 9"),
        ({"body": None}, TypeError, "needs a function"),
        ({"reverse": "yes"}, TypeError, "reverse"),
        ({"invariants": 1}, TypeError, "invariants"),
        ({"part_size": 0}, ValueError, "part_size"),
        ({"stride": 0}, ValueError, "stride"),
        ({"part_size": 1.5}, TypeError, "part_size"),
        ({"output": "sum"}, ValueError, "output must be one of"),
        ({"output": "concatenate"}, ValueError, "output_axis"),
    ],
)
def test_bad_input_is_named(xp, options, error, text):
    usual = {"body": lambda c, x: (c, x), "init": xp.asarray([0, 0]), "xs": xp.asarray([1, 2, 3])}
    with pytest.raises(error, match=text):
        scan(**usual | options)


def test_a_short_scan_that_is_called_often_becomes_one_graph(rig, xp, monkeypatch):
    def run(n, steps):
        w, xs = xp.asarray(n), xp.asarray(np.arange(steps))
        last, ys = scan(lambda c, x: (xp.add(xp.add(c, w), xp.multiply(x, k)),) * 2, 0, xs)
        expected = np.cumsum(n + k * np.arange(steps))
        assert (xp.asnumpy(last), xp.asnumpy(ys).tolist()) == (expected[-1], expected.tolist())

    k = 1
    for n in range(30):
        run(n, 4)
    with monkeypatch.context() as patch:
        patch.delattr(Step, "replay")
        patch.delattr(Step, "warm_up")
        run(7, 4)
    for k, steps in [(2, 4), (2, 5), (1, 4), (1, 40)]:  # noqa: B007
        run(3, steps)
