"""Arguments that change without a new graph."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import allocator
from allocator import eager, graphed
from tests.rigs import MiB

pytestmark = pytest.mark.growth("chunks")


def assert_one_graph(fast, calls):
    stats = fast.stats()
    assert (stats.captures, stats.replays) == (1, calls - 2), stats


def assert_identical(xp, found, expected):
    assert_array_equal(xp.asnumpy(found), xp.asnumpy(expected), strict=True)


@pytest.mark.parametrize("kind", [float, int, complex, bool, np.float32, np.float64, np.int8])
@pytest.mark.parametrize("dtype", ["?", "b", "i", "e", "f", "d", "F"])
def test_a_scalar_keeps_its_promotion_rules(xp, kind, dtype):
    def plain(x, t):
        return xp.multiply(x, t), xp.add(t * 2, x), xp.equal(x, t), xp.divide(t, xp.add(x, x))

    fast, x = graphed(plain, dynamic="t"), xp.asarray(np.arange(1, 5).astype(dtype))
    for t in map(kind, (1.1, 0, 3, -2.7, 4)):
        for found, expected in zip(fast(x, t), plain(x, t), strict=True):
            assert_identical(xp, found, expected)
    assert_one_graph(fast, 5)


@pytest.mark.parametrize(
    "source",
    [
        *("t / 3 - 0.1 * t**2", "-t % 2 + abs(t) // 2", "divmod(t, 2)[1]", "round(t)", "2**t"),
        *("t > 1", "np.sin(t)", "np.float32(2) * t", "np.maximum(t, 1)", "1j * t", "t.real"),
        *("math.floor(t) << 40", "np.sin(t).astype('f', copy=False)", "np.sin(t).clip(max=t / 2)"),
    ],
)
def test_arithmetic_on_it_is_pythons(xp, source):
    compute = eval(f"lambda t: {source}", {"np": np, "math": math})
    fast, x = graphed(lambda x, t: (xp.add(x, y := compute(t)), y), dynamic=1), xp.asarray(1.0)
    for t in (0.5, 1.5, -3.25, 7.0, 1e-3):
        array, scalar = fast(x, t)
        assert_identical(xp, array, xp.add(x, compute(t)))
        assert (scalar, type(scalar)) == (compute(t), type(compute(t)))
    assert_one_graph(fast, 5)


@pytest.mark.parametrize(
    "source",
    [
        *("1 if t > 1 else 0", "math.sin(t)", "x[:t]", "x[t:]", "float(t)", "range(t)", "[1] * t"),
        *(
            "max(t, 1)",
            "{1: 2}.get(t)",
            "f'{t}'",
            "np.array([t])",
            "np.ones(2) * t",
            "(1, 2, 3)[t]",
        ),
        *("x.reshape(t, -1)", "t in (1, 2)", "np.float32(t)"),
    ],
)
def test_reading_it_on_the_host_names_the_line(xp, source):
    code = compile(f"def step(x, t):\n\n    return {source}", "user.py", "exec")
    exec(code, names := {"np": np, "math": math, "__name__": "user"})
    fast, x = graphed(names["step"], dynamic="t"), xp.asarray(np.ones(4))
    fast(x, 1)
    for _ in "ab":
        with pytest.raises(RuntimeError, match=r"user\.py:3 in step .* dynamic argument"):
            fast(x, 2)


def test_a_read_whose_error_is_caught_still_raises(xp):
    def step(x, t):
        try:
            return xp.add(x, float(t))
        except Exception:
            return x

    fast, x = graphed(step, dynamic="t"), xp.asarray(0.0)
    with pytest.raises(RuntimeError, match="dynamic argument"):
        fast(x, 1.0), fast(x, 2.0)


@pytest.mark.parametrize("is_argument", [True, False])
@pytest.mark.growth("chunks", "virtual")
def test_an_index_gives_a_true_view(xp, is_argument):
    def step(cache, k, pos):
        cache = cache if is_argument else outer
        xp.add(k, pos, out=cache[:, pos])
        return xp.negative(cache[1, pos - 1]), xp.add(cache[0, pos : pos + 1], 0), cache[:, pos]

    fast, k = graphed(step, dynamic="pos"), xp.asarray(np.ones((2, 3)))
    outer, expected = xp.asarray(np.zeros((2, 8, 3))), np.zeros((2, 8, 3))
    for pos in (1, 2, 7, 0, -3, 4):
        before, window, view = fast(outer if is_argument else None, k, pos)
        expected[:, pos] = 1 + pos
        assert_array_equal(xp.asnumpy(outer), expected)
        assert_array_equal(xp.asnumpy(before), -expected[1, pos - 1])
        assert_array_equal(xp.asnumpy(window), expected[0, pos : pos + 1])
        assert view.data.ptr == outer[:, pos].data.ptr
    assert_one_graph(fast, 6)


@pytest.mark.growth("chunks", "virtual")
def test_an_index_into_a_temporary(xp):
    fast = graphed(lambda x, n: xp.add(xp.negative(x)[n], xp.add(x, 1)[n][n]), dynamic="n")
    for n in (0, 1, 2, 1, 0):
        data = np.arange(9).reshape(3, 3) * (n + 1)
        assert_array_equal(xp.asnumpy(fast(xp.asarray(data), n)), data[n, n] + 1 - data[n])
    assert_one_graph(fast, 5)


def test_values_that_would_raise_eagerly_do(xp):
    fast, x = graphed(lambda x, n: xp.add(x[n], 1 / n), dynamic="n"), xp.asarray(np.zeros(4))
    for n in (1, 2, 3):
        fast(x, n)
    with pytest.raises(IndexError):
        fast(x, 4)
    with pytest.raises(ZeroDivisionError):
        fast(x, 0)
    assert xp.asnumpy(fast(x, -4)) == -0.25


def test_a_window_that_is_cut_short_runs_eagerly(xp):
    fast = graphed(lambda x, n: xp.sum(x[n : n + 2]), dynamic="n")
    x = xp.asarray(np.arange(5))
    with pytest.warns(RuntimeWarning, match="do not suit its graph: a slice of 2 elements now"):
        assert [xp.asnumpy(fast(x, n)) for n in range(6)] == [1, 3, 5, 7, 4, 0]


@pytest.mark.growth("chunks", "virtual")
def test_queued_calls_keep_their_own_values_and_do_not_wait(rig, xp):
    fast = graphed(lambda x, t, host: xp.add(xp.add(x, t), xp.asarray(host)), dynamic=(1, 2))
    x, host, results = xp.asarray(np.zeros(4)), np.zeros(4), []
    [fast(x, 0.0, host) for _ in range(9)]
    with rig.without_waiting():
        for n in range(6):
            host[:] = 10 * n
            results.append(fast(x, float(n), host))
    assert [xp.asnumpy(each)[0] for each in results] == [11 * n for n in range(6)]


def test_by_name_position_or_keyword_in_a_method_and_nested(xp):
    class Model:
        @graphed(dynamic=("t", 3))
        def step(self, x, t, rates, *, shift=0):
            self.t = t + 1
            return xp.add(xp.multiply(x, rates["a"][0] * t), shift)

    model, x = Model(), xp.asarray(1.0)
    for t in range(5):
        assert xp.asnumpy(model.step(x, t=t, rates={"a": (t / 2,)})) == t * t / 2
        assert (model.t, type(model.t)) == (t + 1, int)
    assert_one_graph(model.step, 5)


def test_an_eager_call_and_an_inner_function_get_each_value(xp):
    seen, inner = [], graphed(lambda x, t: xp.add(x, t), dynamic="t")

    def step(x, t):
        half = t / 2
        eager(seen.append)(t + 1)
        return inner(eager(lambda: xp.asarray(math.sin(half)))(), t)

    fast = graphed(step, dynamic="t")
    for t in range(5):
        assert xp.asnumpy(fast(xp.asarray(0), t)) == math.sin(t / 2) + t
    assert seen == [1, 2, 3, 4, 5]
    assert {*map(type, seen)} == {int}
    assert_one_graph(fast, 5)


def test_a_scan_in_the_function_sees_it(xp):
    def run(xs, rate):
        return allocator.scan(lambda c, x: (xp.add(c, xp.multiply(x, rate)), None), rate, xs)[0]

    fast, xs = graphed(run, dynamic="rate"), xp.asarray(np.arange(4.0))
    assert [xp.asnumpy(fast(xs, n / 2)) for n in range(5)] == [3.5 * n for n in range(5)]
    assert_one_graph(fast, 5)


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["host.fill(0)", "host.__iadd__(1)", "host.__setitem__(1, 2)"])
def test_writing_to_a_numpy_argument_raises(cp, source):
    allocator.install()
    fast = graphed(eval(f"lambda host: {source}"), dynamic="host")
    with pytest.raises(RuntimeError, match="writes to its dynamic argument host"):
        fast(np.ones(3)), fast(np.ones(3))


WRITES = [
    "host[1] = 2",
    "host[1:][:1] = 2",
    "host += 1",
    "view = host.T; view *= 2",
    "host **= 2",
    "host.fill(0)",
    "host.sort()",
    "np.copyto(host, 1)",
    "np.put(host, [0], 1)",
    "np.add(host, 1, out=host)",
    "np.add.at(host, [0], 1)",
]


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_numpy_argument_raises_in_an_eager_call_too(cp, xp, write):
    exec(f"def plain(batch):\n    host = batch['x']\n    {write}", names := {"np": np})
    before = dict(vars(cp.ndarray))
    with pytest.raises(RuntimeError, match="writes to its dynamic argument batch"):
        graphed(names["plain"], dynamic="batch")({"x": np.ones(3)})  # The warm-up is eager.
    assert dict(vars(cp.ndarray)) == before


def test_a_large_numpy_argument_that_is_not_declared_is_neither_stale_nor_hashed(xp):
    fast, host = graphed(lambda host: xp.sum(xp.asarray(host))), np.zeros(2 * MiB)
    with pytest.warns(RuntimeWarning, match="runs eagerly.*host.*dynamic"):
        results = [(host.__setitem__(-1, n), xp.asnumpy(fast(host)))[1] for n in range(5)]
    assert results == [*range(5)]


@pytest.mark.parametrize(
    ("options", "value", "error", "message"),
    [
        ({"dynamic": "u"}, 1, ValueError, "no such argument"),
        ({"dynamic": 1}, 1, ValueError, "no such position"),
        ({"dynamic": 1.5}, 1, TypeError, "names or positions"),
        ({"dynamic": "t", "static": 0}, 1, ValueError, "both static and dynamic"),
        ({"dynamic": "t"}, object(), TypeError, "dynamic argument t must be a number"),
    ],
)
def test_bad_input_is_named(xp, options, value, error, message):
    with pytest.raises(error, match=message):
        graphed(lambda t: t, **options)(value)


ON_A_GPU = """
y = x * t + t / (x + 1) - x**t + t**x
y = (x > t) & (t <= x) | (pos == x)
y = x.copy(); y += t; y *= pos; y -= np.float32(2) * t
y = cp.sin(t) * x + cp.exp(-t) + cp.sqrt(pos)
y = cp.sin(2 * np.pi * t + x) * np.cos(t)
y = cp.where(x > t, t, x) + cp.where(cp.arange(8) <= pos, x, -cp.inf)
y = cp.where(np.greater(pos, 2), x, -x) + np.clip(x, 0, t) + np.add(x, t, out=x.copy())
y = cp.maximum(x, t) + cp.minimum(pos, x) + cp.power(x, pos)
y = cp.clip(x, t / 4, t) + x.clip(None, t) + x.clip(-t)
y = cp.full(3, t) + cp.full((2, 3), pos, "f") + cp.full_like(x, t)[0, 0]
y = cp.array([t, 1, pos]) + cp.asarray(t) + cp.array(pos, "f")
y = x.copy(); y.fill(t)
y = x.copy(); y[0] = t; y[1:, 2] = pos
y = x.copy(); y[:, pos] = x[0]; y[pos, pos] += t; y[..., pos - 1] *= 2
y = x.copy(); y[pos] = y[0]; y[pos + 1] = y[pos] * 2
y = x.copy(); y[:, pos : pos + 1] = x[:, :1]
y = x[pos] @ x + x[:, pos] @ x + (x[pos : pos + 2] @ x)[1]
y = x.astype("e")[pos, 1:] @ x.astype("e")[1:]
y = cp.fft.rfft(x[pos]) + x[pos].sum() + cp.sort(x[:, pos])[:5]
y = x[cp.arange(3), pos] + x[None, pos, ::3]
y = (cp.arange(8, dtype="b") + pos) * (cp.arange(8, dtype="B") > pos - 3)
y = x.astype("e") * t + x.astype("F") * (1j * t)
y = cp.ElementwiseKernel("T x, T t, int32 n", "T y", "y = x * t + n")(x, t, pos)
y = x.copy(); cp.matmul(y[pos], x, out=y[1]); y[2].dot(x, y[pos])
y = cp.take(x, pos, axis=0)
y = x * t if isinstance(t, float) and np.isscalar(pos) else x
"""


@pytest.mark.gpu
@pytest.mark.parametrize("kinds", [(float, int), (np.float32, np.int64)], ids=["Python", "NumPy"])
@pytest.mark.parametrize("source", ON_A_GPU.strip().splitlines())
def test_cupy_takes_it_wherever_it_takes_an_array(cp, source, kinds):
    allocator.install()
    exec(f"def plain(x, t, pos):\n    {source}\n    return y", names := {"cp": cp, "np": np})
    fast = graphed(names["plain"], dynamic=("t", "pos"))
    for n in (0, 2, 1, 5, 3, 6):
        arguments = cp.random.random((8, 8), "f"), kinds[0](0.3 * n + 0.1), kinds[1](n)
        found, expected = fast(*arguments), names["plain"](*arguments)
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found.get(), expected.get(), 2e-3 if '"e"' in source else 1e-6)
    assert_one_graph(fast, 6)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "source",
    [
        *("cp.arange(pos)", "cp.zeros(pos)", "cp.roll(x, pos)", "cp.linspace(0, t, 4)"),
        *("cp.tril(x, pos)", "x.sum(axis=pos % 2)", "cp.pad(x, 1, constant_values=t)"),
        *("cp.fuse(kernel_name='f')(lambda x, t: x * t)(x, t)", "cp.float32(t) * x"),
        *("cp.isclose(x, t, atol=t)", "(y := x.copy()).__setitem__(y > 0.5, t) or y"),
        *("cp.nan_to_num(x / 0 * 0, nan=t)", "cp.searchsorted(x[0], t)", "cp.percentile(x, t)"),
        "cp.RawKernel('extern \"C\" __global__ void k(float* x, double t) { *x = t; }', 'k')"
        "((1,), (1,), (y := x.copy(), t)) or y",
    ],
)
def test_elsewhere_it_is_right_or_names_the_line(cp, source):
    allocator.install()
    code = compile(f"lambda x, t, pos: {source}", "user.py", "eval")
    plain, x = eval(code, {"cp": cp, "__name__": "user"}), cp.random.random((8, 8), "f")
    fast = graphed(plain, dynamic=("t", "pos"))
    try:
        expected = [plain(x, n / 4, n).get() for n in range(1, 6)]
    except (TypeError, NotImplementedError):
        pytest.skip("CuPy does not take a scalar there")
    try:
        outcome = [fast(x, n / 4, n).get() for n in range(1, 6)]
    except RuntimeError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert "user.py:1" in outcome
    else:
        np.testing.assert_equal(outcome, expected)


@pytest.mark.gpu
def test_an_inner_function_may_write_to_its_copy_of_a_numpy_array(cp):
    def plain(weights):
        (own := cp.asarray(weights))[0] = 5
        return own + cp.asarray(weights)

    allocator.install()
    inner, x = graphed(plain, dynamic="weights"), cp.arange(4.0)
    fast = graphed(lambda n: inner(np.ones(2)) + x[n], dynamic="n")
    assert [fast(n).tolist() for n in range(4)] == [[6 + n, 2 + n] for n in range(4)]


@pytest.mark.gpu
def test_a_numpy_array_is_uploaded_at_each_call(cp):
    allocator.install()
    table, rng = cp.random.random((99, 4)), np.random.default_rng(0)

    def plain(ids, weights):
        (own := cp.asarray(weights))[0] = 1
        return table[ids] * own + cp.array(weights, "f")

    fast = graphed(plain, dynamic=("ids", "weights"))
    for _ in range(6):
        arguments = rng.integers(0, 99, 14)[::2], rng.random((4, 7)).T
        assert_array_equal(fast(*arguments).get(), plain(*arguments).get())
    assert_one_graph(fast, 6)


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_a_kernels_write_to_a_numpy_argument_raises_in_an_eager_call_too(xp):
    fast = graphed(lambda host: (print(end=""), xp.add(host, 1, out=host)), dynamic="host")
    for _ in range(6):
        with pytest.raises(RuntimeError, match="writes to its dynamic argument host"):
            fast(np.zeros(3))
