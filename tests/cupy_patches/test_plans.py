"""FFT plans: their work areas, and those of graphed functions and loops."""

import gc
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import allocator
from tests.rigs import GiB, MiB, run_python


@pytest.fixture
def library(host, cp, monkeypatch):
    """Plans as CuPy does, with a work area of 1 MiB, and never during a capture."""
    pool, caches = host.current_pool(), []

    @contextmanager
    def using_resources(_, cache):
        caches.append(cache)
        yield
        caches.pop()

    @allocator.pure
    def transform(size, _=None):
        if not caches:  # CuPy would use its own cache.
            return
        if (plan := caches[-1].get(size)) is None:
            assert not host.current_stream().capture
            plan = caches[-1][size] = pool.malloc(MiB)
        host.fill(plan.ptr, MiB, 1)

    def plans():
        gc.collect()
        return pool.stats().requested_bytes // MiB

    monkeypatch.setattr("allocator.functions.capture.plans.using_resources", using_resources)
    return SimpleNamespace(transform=transform, plans=plans)


def test_the_functions_of_one_thread_share_a_plan(library):
    functions = [allocator.graphed(library.transform) for _ in range(3)]
    for function in functions * 3:
        function(8, "one signature"), function(8, "another")
    assert library.plans() == 1
    (thread := threading.Thread(target=functions[0], args=(8, "a third"))).start()
    thread.join()
    assert library.plans() == 2
    allocator.teardown()
    assert library.plans() == 0


def test_signatures_that_never_return_do_not_pile_up_plans(library):
    function = allocator.graphed(library.transform, max_graphs=4)
    for size in range(8):
        function(size)
    assert library.plans() == 4
    with pytest.warns(RuntimeWarning, match="thrashing"):
        function(0)
    assert library.plans() == 4


def test_plans_are_evicted_before_memory_runs_out(host, monkeypatch):
    called = []
    pool = host.pool(limit=64 * MiB, on_out_of_memory=called.append)
    plans = [pool.malloc(32 * MiB)]
    monkeypatch.setattr("allocator.cache.reclaim._evict_library_caches", lambda _: plans.clear())
    pool.malloc(16 * MiB), pool.malloc(16 * MiB)
    assert plans
    pool.malloc(64 * MiB)
    assert (plans, called) == ([], [])


def signal(cp, *shape):
    return cp.asarray(np.random.default_rng(0).random(shape, "f").astype("F"))


def is_close(result, expected):
    return np.abs(result.get() - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.gpu
def test_cached_plans_hold_no_work_area(cp, growth):
    from cupyx.scipy import fft  # From CuPy 14.3, cupy.fft has nvmath's plans.

    pool, cache = allocator.install(growth=growth), cp.fft.config.get_plan_cache()
    cache.clear()
    for shape in [(4, 100_003), (1 << 22,), (300, 1009), (30, 40, 509), (0, 8)] * 2:
        z = signal(cp, *shape)
        for name, x in (("fft", z), ("fftn", z), ("rfft", z.real), ("irfftn", z)):
            if z.size or name == "fft":
                result, expected = getattr(fft, name)(x), getattr(np.fft, name)(x.get())
                assert not z.size or is_close(result, expected)
                cp.full(8 * z.size, np.nan, "F")
        del z, x, result
        assert pool.used_bytes() == 0
    assert cache.get_curr_memsize() > 0


@pytest.mark.gpu
@pytest.mark.parametrize("axes", [(-1,), (0, 1)])
def test_plans_that_the_program_holds_work_by_any_route(cp, growth, axes):
    from cupy.cuda import cufft
    from cupyx.scipy.fft import fftn, get_fft_plan

    allocator.install(growth=growth)
    z, out = signal(cp, 30, 10_007), cp.empty((30, 10_007), "F")
    expected = fftn(z, axes=axes).get()
    cached, explicit = (
        next(iter(cp.fft.config.get_plan_cache()))[1].plan,
        get_fft_plan(z, None, axes),
    )
    assert explicit.work_area.mem.ptr
    with allocator.capture() as graph, explicit:
        cp.fft.fftn(z, axes=axes)
    graph.close()
    for run in (
        lambda: cached.fft(z, out, cufft.CUFFT_FORWARD),
        lambda: explicit.fft(z, out, cufft.CUFFT_FORWARD),
        lambda: cufft.execC2C(explicit.handle, z.data.ptr, out.data.ptr, cufft.CUFFT_FORWARD),
    ):
        cp.get_default_memory_pool().free_all_blocks()
        bystanders = [cp.ones(cached.work_area.mem.size, "B") for _ in range(4)]
        out.fill(0)
        run()
        assert is_close(out, expected)
        assert all(each.all() for each in bystanders)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["cached", "explicit"])
def test_graphs_that_share_a_plan_run_side_by_side(cp, growth, kind):
    from cupyx.scipy.fft import fft, get_fft_plan

    allocator.install(growth=growth)
    runs, inputs = [], [signal(cp, 2, 100_003) * k for k in range(1, 5)]
    plan = get_fft_plan(inputs[0], axes=-1) if kind == "explicit" else None
    for z in inputs:
        expected, wrong = fft(z, plan=plan), cp.zeros(z.shape, "?")
        wrong |= expected != expected
        with allocator.capture() as graph:
            wrong |= fft(z, plan=plan) != expected
        runs.append((graph, wrong, cp.cuda.Stream(non_blocking=True)))
    cp.cuda.Device().synchronize()
    for graph, _, stream in runs * 100:
        graph.launch(stream)
    cp.cuda.Device().synchronize()
    assert not any(wrong.any() for _, wrong, _ in runs)


@pytest.mark.gpu
def test_a_plan_that_a_capture_cannot_make_names_the_remedy(cp):
    from cupyx.scipy.fft import get_fft_plan

    allocator.install()
    cp.fft.config.get_plan_cache().clear()
    z = signal(cp, 2, 100_003)
    with pytest.raises(RuntimeError, match="get_fft_plan"), allocator.capture():
        cp.fft.fft(z)
    with get_fft_plan(z, axes=-1), allocator.capture() as graph:
        spectrum = cp.fft.fft(z)
    graph.launch()
    assert is_close(spectrum, np.fft.fft(z.get()))


@pytest.mark.gpu
def test_running_out_of_memory_evicts_the_cached_plans(cp, growth):
    pool = allocator.install(growth=growth)
    cp.fft.fft(signal(cp, 4, 1009))
    pool.set_limit(64 * MiB)
    with pytest.raises(allocator.OutOfMemoryError):
        cp.empty(GiB)
    assert cp.fft.config.get_plan_cache().get_curr_size() == 0


@pytest.mark.gpu
def test_watch_captures_opts_out(growth):
    source = """
        import sys, cupy as cp, cupyx.scipy.fft, allocator

        for watching in (False, True, False):
            pool = allocator.install(growth=sys.argv[1], watch_captures=watching)
            cp.fft.config.get_plan_cache().clear()
            cupyx.scipy.fft.fft(cp.ones(100_003, "F"))
            is_patched = cp.fft._fft.get_plan_cache is not cp.fft._cache.get_plan_cache
            print(pool.used_bytes() > 0, is_patched)
    """
    assert run_python(source, growth) == "True False\nFalse True\nTrue True\n"


@pytest.mark.gpu
def test_plans_that_a_capture_cannot_make_outlast_cupys_cache(cp, growth):
    def there_and_back(z):
        return cp.fft.ifft(cp.fft.fft(z) * 2), cp.fft.fft2(z)[0, 0]

    allocator.install(growth=growth)
    fast, inputs = allocator.graphed(there_and_back), [cp.ones((4, n), "F") for n in (1009, 10_007)]
    for z in inputs * 3:
        with cp.cuda.Stream():
            doubled, total = (each.get() for each in fast(z))
        np.testing.assert_allclose([*doubled.flat, total / z.size * 2], 2, rtol=1e-4)
        cp.fft.config.get_plan_cache().clear()
    last, _ = allocator.scan(lambda z, _: there_and_back(z), inputs[0], length=4)
    np.testing.assert_allclose(last.get(), 16, rtol=1e-4)


@pytest.mark.gpu
def test_functions_that_run_side_by_side_have_their_own_work_areas(growth):
    source = """
        import sys
        import cupy as cp
        import allocator

        allocator.install(growth=sys.argv[1])
        runs = []
        for _ in range(4):
            fast, z = allocator.graphed(cp.fft.fft), cp.random.random((2, 100_003), "f").astype("F")
            runs.append((fast, z, fast(z), cp.cuda.Stream(non_blocking=True)))
            fast(z)
        cp.cuda.Device().synchronize()
        results = []
        for fast, z, expected, stream in runs * 50:
            with stream:
                results.append((fast(z), expected))
        cp.cuda.Device().synchronize()
        print(sum(not (got == expected).all() for got, expected in results))
    """
    assert run_python(source, growth) == "0\n"


@pytest.mark.gpu
@pytest.mark.parametrize("calls", [1, 3])
def test_a_functions_plan_dies_safely_during_a_global_capture(cp, growth, calls):
    allocator.install(growth=growth)
    z, fast = cp.ones((8, 1009), "F"), allocator.graphed(cp.fft.fft)
    for _ in range(calls):
        fast(z), z + 1
    with allocator.capture(mode="global") as graph:
        del fast
        gc.collect()
        y = z + 1
    graph.launch()
    assert (y == 2).all()
