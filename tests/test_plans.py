"""The FFT plans of graphed functions and loops."""

import gc
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import allocator
from tests.rigs import MiB, run_python


@pytest.fixture
def library(host, cp, monkeypatch):
    """Plans as CuPy does, with a work area of 1 MiB, and never during a capture."""
    pool, caches = host.current_pool(), []

    @contextmanager
    def using_resources(cache):
        caches.append(cache)
        yield
        caches.pop()

    def transform(size, _=None):
        if (plan := caches[-1].get(size)) is None:
            assert not host.current_stream().capture
            plan = caches[-1][size] = pool.malloc(MiB)
        host.fill(plan.ptr, MiB, 1)

    def plans():
        gc.collect()
        return pool.stats().requested_bytes // MiB

    monkeypatch.setattr(host.backend.graphs, "using_resources", using_resources)
    return SimpleNamespace(transform=transform, plans=plans)


def test_only_the_functions_of_one_pool_share_a_plan(library):
    pool_id = allocator.new_pool_id()
    functions = [allocator.graphed(library.transform, each) for each in (pool_id, pool_id, None)]
    for _ in range(3):
        for function in functions:
            function(8, "one signature"), function(8, "another")
    assert library.plans() == 2
    allocator.teardown()
    assert library.plans() == 0


def test_signatures_that_never_return_do_not_pile_up_plans(library):
    function = allocator.graphed(library.transform, max_graphs=4)
    for size in range(20):
        function(size)
    assert library.plans() == 4
    with pytest.warns(RuntimeWarning, match="thrashing"):
        function(0)
    function(0), function(0)
    assert library.plans() == 4


def test_a_warm_up_that_shares_a_plan_follows_the_replays(host, library):
    function, ran = allocator.graphed(library.transform), []
    function(8), function(8)
    host.synchronize()
    with host.new_stream() as first:
        first.launch(ran.append, "before the replay")
        function(8)
    with host.new_stream() as second:
        function(8, "another signature")
    second.synchronize()
    assert ran == ["before the replay"]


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
