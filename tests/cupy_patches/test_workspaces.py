"""Graphs take no memory that the statistics and the limit do not cover."""

import gc

import pytest

import allocator
from allocator import graphed, scan, while_loop
from tests.rigs import run_python

pytestmark = pytest.mark.gpu

MiB = 1 << 20


@pytest.fixture(autouse=True)
def pool(cp):
    yield allocator.install()
    allocator.teardown()


@pytest.mark.parametrize("dtype", "fF")
def test_functions_share_a_workspace(cp, pool, dtype):
    """The complex product is split along its inner dimension, and so uses the workspace."""
    a, functions = cp.ones((64, 64), dtype), [graphed(lambda a: a @ a) for _ in range(400)]
    for fast in functions:
        assert all((fast(a) == 64).all() for _ in range(3))
    assert sum(fast.stats().replays for fast in functions) == 400
    assert pool.total_bytes() < 256 * MiB


def test_solvers_keep_to_the_limit_and_a_trim_returns_their_handle(cp):
    run_python("""
        import cupy as cp, allocator
        pool, MiB = allocator.install(limit="1GiB"), 1 << 20
        a, b, live = cp.eye(64) * 2, cp.ones(64), []
        cp.linalg.solve(a, b)
        create, destroy = cp.cuda.cusolver.create, cp.cuda.cusolver.destroy
        cp.cuda.cusolver.create = lambda: live.append(create()) or live[-1]
        cp.cuda.cusolver.destroy = lambda handle: live.remove(handle) or destroy(handle)
        functions = [allocator.graphed(cp.linalg.solve) for _ in range(40)]
        assert all((fast(a, b) == 0.5).all() for fast in functions for _ in range(3))
        stats = pool.stats()
        assert 0 < stats.library_bytes <= 1024 * MiB - stats.reserved_bytes, stats
        assert len(live) == 1 and "library" in str(stats)
        pool.trim()
        assert not live and not pool.stats().library_bytes
        assert all((fast(a, b) == 0.5).all() and fast.stats().replays == 2 for fast in functions)
    """)


def test_a_handle_that_does_not_fit_raises(cp, pool):
    a = cp.eye(8)
    cp.linalg.inv(a)
    allocator.teardown()
    pool.set_limit(pool.total_bytes() + 4 * MiB)
    with pytest.raises(allocator.OutOfMemoryError, match="handle"), allocator.capture():
        cp.linalg.inv(a)
    assert pool.stats().library_bytes == 0


def routines(cp, a, wide):
    positive = a @ a.T.conj() + len(a) * cp.eye(len(a), dtype=a.dtype)
    solved = cp.linalg.solve(positive, a), cp.linalg.solve(positive, a[0]), cp.linalg.inv(positive)
    return *solved, cp.linalg.cholesky(positive), *cp.linalg.qr(a), wide @ wide.T


def fill_cache_with_ones(cp):
    for each in [cp.empty(32 * MiB, "B") for _ in range(4)]:
        each.fill(255)


@pytest.mark.parametrize(("size", "dtype"), [(16, "d"), (200, "F"), (600, "f"), (2048, "d")])
def test_a_workspace_may_hold_anything_and_needs_no_handle(cp, pool, size, dtype):
    rng = cp.random.default_rng(0)
    a, wide = rng.random((size, size)).astype(dtype), rng.random((64, 50_000)).astype(dtype)
    expected, fast = routines(cp, a, wide), graphed(lambda *args: routines(cp, *args))
    fast(a, wide), fast(a, wide), fill_cache_with_ones(cp)
    with allocator.capture() as graph:
        captured = routines(cp, a, wide)
    gc.collect(), pool.trim()
    assert pool.stats().library_bytes == 0
    for _ in range(2):
        fill_cache_with_ones(cp), graph.launch()
        for found in (fast(a, wide), captured):
            assert all((x == y).all() for x, y in zip(found, expected, strict=True))


def test_a_graph_keeps_the_handle_if_its_workspace_may_be_an_integer(cp, pool, monkeypatch):
    from allocator.device.cuda import nodes

    rng = cp.random.default_rng(0)
    a, wide = rng.random((2048, 2048)), rng.random((64, 50_000))
    expected = routines(cp, a, wide)
    monkeypatch.setattr(nodes, "may_be_an_integer", lambda _: True)
    with allocator.capture() as graph:
        captured = routines(cp, a, wide)
    gc.collect(), pool.trim()
    assert pool.stats().library_bytes > 0
    fill_cache_with_ones(cp), graph.launch()
    assert all((x == y).all() for x, y in zip(captured, expected, strict=True))
    allocator.teardown(), pool.trim()
    assert pool.stats().library_bytes == 0


def test_branches_loops_and_cuts_have_workspaces(cp):
    def products(x):
        side.wait_event((main := cp.cuda.get_current_stream()).record())
        with side:
            first = x @ x.T
        second = (2 * x) @ x.T
        main.wait_event(side.record())
        total = allocator.eager(cp.add)(first, second)
        total = scan(lambda c, _: (c + x @ x.T, None), total, length=2)[0]
        return while_loop(lambda c: c[0, 0] < 7 * x.shape[1], lambda c: c + x @ x.T, total)

    side, fast = cp.cuda.Stream(non_blocking=True), graphed(products)
    for _ in range(6):
        assert (fast(cp.ones((64, 100_000))) == 700_000).all()
    assert fast.stats().replays >= 3
