"""Uploads in a capture: held by the graph where they stay the same, and refused where not."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import allocator
from allocator import eager, graphed, scan
from tests.arrays import unwatched
from tests.rigs import MiB

pytestmark = pytest.mark.growth("chunks")


@pytest.mark.growth("chunks", "virtual")
def test_a_constant_is_held_by_the_graph_and_filled_afresh(rig, xp):
    def step(x):
        constant = xp.asarray(np.arange(4.0))
        return xp.add(constant, x, out=constant)

    fast = graphed(step)
    for n in range(5):
        others = rig.bystanders(rig.pools[0], 512)
        assert_array_equal(xp.asnumpy(fast(xp.asarray(np.full(4, n)))), np.arange(4) + n)
        assert rig.all_hold(others, 512, 7)
    assert (fast.stats().replays, fast.stats().cuts) == (3, 0)


@pytest.mark.parametrize("mode", ["relaxed", "thread_local", "global"])
@pytest.mark.growth("chunks", "virtual")
def test_a_bare_capture_holds_its_uploads_until_it_is_gone(rig, xp, mode):
    pool, x, data = rig.pools[0], xp.asarray(np.ones(MiB)), np.arange(float(MiB))
    xp.add(x, x)
    with allocator.capture(mode=mode) as graph:
        y = xp.add(x, xp.asarray(data))
        data[:] = 0
    others = rig.bystanders(pool, MiB)
    graph.launch()
    assert_array_equal(xp.asnumpy(y), np.arange(MiB) + 1)
    del graph, others
    rig.synchronize()
    assert pool.stats().frozen_bytes == 0


def test_a_scan_may_upload(xp):
    last, _ = scan(lambda c, _: (xp.add(c, xp.asarray(np.array(2))), None), 0, length=9)
    assert xp.asnumpy(last) == 18


@pytest.mark.parametrize("size", [(), 1, 1000, MiB])
def test_an_upload_that_trusted_code_changes_raises(xp, size):
    def step(x):
        return xp.add(x, xp.asarray(draw(size)))

    fast, x, draw = graphed(step), xp.asarray(0.0), unwatched(np.random.random)
    fast(x)
    for _ in "ab":
        with pytest.raises(RuntimeError, match=r"\.py:\d+ in .* uploads other data.*\.eager"):
            fast(x)


def test_so_does_one_in_a_branch_that_the_warm_up_skipped(xp):
    def run(upload):
        fast = graphed(lambda flag: allocator.cond(flag, lambda: xp.asarray(upload()), lambda: 0.0))
        return [float(xp.asnumpy(fast(xp.asarray(n > 1)))) for n in range(4)]

    assert run(lambda: np.array(5.0)) == [0, 0, 5, 5]
    with pytest.raises(RuntimeError, match="uploads other data"):
        run(unwatched(lambda: np.array(np.random.rand())))


def test_an_eager_upload_may_change(xp):
    draws, again = np.random.default_rng(0), np.random.default_rng(0)
    fast = graphed(lambda x: xp.add(x, eager(lambda: xp.asarray(draws.random(3)))()))
    for _ in range(5):
        assert_array_equal(xp.asnumpy(fast(xp.asarray(0.0))), again.random(3))


WEIGHTS, LISTED, SCALE = np.ones(3), [1.0, 1.0, 1.0], 1.0


@pytest.mark.parametrize("how", ["in place", "replaced", "list", "number", "attribute"])
def test_host_data_that_changes_later_is_never_stale(xp, monkeypatch, how):
    class Model:
        def __init__(self):
            self.weights = np.ones(3)

        def on_host(self):
            return WEIGHTS * np.array(LISTED) * SCALE * self.weights

    monkeypatch.setitem(globals(), "WEIGHTS", np.ones(3))
    monkeypatch.setitem(globals(), "LISTED", [1.0] * 3)
    change = {
        "in place": lambda: WEIGHTS.fill(2),
        "replaced": lambda: monkeypatch.setitem(globals(), "WEIGHTS", np.full(3, 2.0)),
        "list": lambda: LISTED.__setitem__(1, 2.0),
        "number": lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
        "attribute": lambda: model.weights.fill(2),
    }[how]
    fast, model = graphed(lambda model: xp.negative(xp.asarray(model.on_host()))), Model()
    for n in range(10):
        if n == 5:
            change()
        assert_array_equal(xp.asnumpy(fast(model)), -model.on_host())
    assert fast.stats().replays == 6


@pytest.mark.gpu
@pytest.mark.parametrize(
    "source",
    [
        "x * cp.array([2.0])",
        "x * cp.array(2, 'f') + cp.asarray([[1], [2]])[1] + cp.asarray(np.float32(3))",
        "x + cp.asarray(np.arange(4096).reshape(64, 64).T)",
        "x[[3, 1, 2]] + x[np.array([0, 5, 7])]",
        "cp.stack([x, x + 1] * 6)",
        "cp.concatenate([x[:n] for n in range(1, 20)], axis=0)",
        "cp.array([x[0], x[1]])",
        "cp.pad(x, ((1, 2), (3, 4)), constant_values=((1, 2), (3, 4)))",
        "cp.percentile(x, [10, 90], axis=0)",
        "cp.polyval(cp.array([1.0, 2, 3]), x[0])",
        "ndimage.gaussian_filter(x, (2, 3), order=(0, 1))",
        "ndimage.sobel(x) + ndimage.prewitt(x) + ndimage.laplace(x)",
        "ndimage.zoom(x, 1.5)",
        "ndimage.rotate(x, 30) + ndimage.rotate(x[None], 30, (2, 1), order=1, mode='wrap')",
        "ndimage.affine_transform(x, x[:2, :2], offset=x[0, :2])",
        "cp.asarray(np.zeros((0, 3))).sum() + cp.median(x) + cp.empty((3, 0), order='F').sum()",
        "ndimage.shift(x, (1.5, -2))",
        "ndimage.uniform_filter(x, 5) + ndimage.maximum_filter(x, 3)",
        "ndimage.convolve(x, cp.array([[0, 1, 0], [1, -4, 1], [0, 1, 0.0]]))",
    ],
)
def test_functions_that_upload_a_few_bytes(cp, source):
    from cupyx.scipy import ndimage

    allocator.install()
    plain = eval(f"lambda x: {source}", {"cp": cp, "np": np, "ndimage": ndimage})
    fast, arrays = graphed(plain), [cp.random.random((64, 64), "f") for _ in range(5)]
    for x in arrays:
        assert_array_equal(fast(x).get(), plain(x).get())
    assert (fast.stats().replays, fast.stats().cuts) == (3, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "source",
    [
        *("poisson(3.0, 999)", "gamma(2.0, 3.0, 999)", "poisson(x)", "beta(2, 3, 999)"),
        *("binomial(10, 0.3, 999)", "uniform(1, 2, 999)", "chisquare(3, 999)"),
    ],
)
def test_a_generator_goes_on_drawing(cp, source):
    allocator.install()
    draw = eval(f"lambda rng, x: rng.{source}")
    ours, theirs, x = cp.random.default_rng(1), cp.random.default_rng(1), cp.full(999, 4.0)
    fast = graphed(lambda x: draw(ours, x))
    for _ in range(5):
        assert_array_equal(fast(x).get(), draw(theirs, x).get())
    assert fast.stats().replays == 3
