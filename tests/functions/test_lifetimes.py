"""Graphs and their guards keep nothing of the user's alive."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

from allocator import cond, eager, graphed, scan, while_loop
from tests.rigs import MiB

pytestmark = [pytest.mark.growth("chunks"), pytest.mark.filterwarnings("ignore:.*thrashing")]


def bytes_held(rig):
    gc.collect()
    rig.synchronize()
    rig.eventually(lambda: rig.pools[0].stats().frozen_bytes < MiB)
    stats = rig.pools[0].stats()
    return stats.allocated_bytes + stats.frozen_bytes


@pytest.mark.parametrize("wrap", [lambda f: f, eager], ids=["in the graph", "in an eager call"])
def test_instances_whose_attribute_closes_over_self(rig, xp, wrap):
    class Solver:
        def __init__(self):
            self.u = xp.asarray(np.zeros(MiB, "f"))
            self.rate = lambda: xp.add(self.u[:1], 1)

        @graphed
        def step(self):
            return xp.add(self.u[:1], wrap(self.rate)())

    alive = []
    for _ in range(8):
        alive.append(weakref.ref(solver := Solver()))
        assert [xp.asnumpy(solver.step()).item() for _ in range(40)] == [1] * 40
    assert solver.step.stats().replays == 38
    del solver
    assert (bytes_held(rig) < MiB, [each() for each in alive]) == (True, [None] * 8)


@pytest.mark.parametrize("wrap", [lambda f: f, eager], ids=["in the graph", "in an eager call"])
def test_callbacks_that_close_over_a_list(rig, xp, wrap):
    def request(n):
        arrays = [xp.asarray(np.full(MiB, n, "f"))]
        return xp.asnumpy(fast(lambda: xp.add(arrays[0][:1], 1))).item()

    fast = graphed(lambda callback: wrap(callback)())
    assert [*map(request, range(20))] == [*range(1, 21)]
    assert (bytes_held(rig) < MiB, fast.stats().replays) == (True, 18)


def test_a_global_array_is_released_when_it_is_replaced(rig, xp):
    fast = graphed(lambda: xp.add(table[:1], 1))
    for n in range(5):
        table = xp.asarray(np.full(MiB, n, "f"))
        assert [xp.asnumpy(fast()).item() for _ in range(3)] == [n + 1] * 3
    table = None
    assert bytes_held(rig) < MiB


@pytest.mark.parametrize("kind", ["scan", "while_loop", "cond"])
def test_inline_loops_with_a_changing_number(rig, xp, kind):
    def run(k):
        table = [xp.asarray(np.zeros(1000))]
        if kind == "scan":
            return scan(lambda c, _: (xp.add(table[0][0], k), None), x, length=3)[0]
        if kind == "cond":
            return cond(yes, lambda: xp.add(table[0][0], k), lambda: x)
        return while_loop(lambda s: xp.less(s, k), lambda s: xp.add(table[0][0], k), x)

    def growth(numbers):
        before = tracemalloc.get_traced_memory()[0]
        assert all(xp.asnumpy(run(k)) == k for k in numbers)
        return bytes_held(rig), tracemalloc.get_traced_memory()[0] - before

    x, yes = xp.asarray(0.0), xp.asarray(True)
    tracemalloc.start()
    try:
        (held, _), (later, host_bytes) = growth(range(1, 400)), growth(range(400, 800))
    finally:
        tracemalloc.stop()
    assert later - held < 5 * 8000  # A few more calls may have been given graphs.
    assert host_bytes < 100_000


def test_a_local_class_and_its_arrays(rig, xp):
    def make():
        class Settings:
            table = xp.asarray(np.zeros(MiB, "f"))
            first = property(lambda self: super().__self__.table[:1])

        return Settings()

    fast, settings = graphed(lambda each: xp.add(each.first, 1)), make()
    assert [xp.asnumpy(fast(settings)).item() for _ in range(4)] == [1] * 4
    assert fast.stats().replays == 2
    del settings
    assert bytes_held(rig) < MiB


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*cannot be frozen")
def test_an_array_that_is_older_than_install_is_not_read_after_its_free(cp):
    import allocator

    pool = cp.cuda.MemoryPool()
    with cp.cuda.using_allocator(pool.malloc):
        held = {"bias": cp.ones(MiB)}
    allocator.install()
    fast = graphed(lambda x: x + held.get("bias", 5))
    assert [fast(cp.zeros(MiB)).max() for _ in range(3)] == [1] * 3
    held.clear()
    with cp.cuda.using_allocator(pool.malloc):
        squatter = cp.full(MiB, 7.0)
    assert (fast(cp.zeros(MiB)).max(), squatter.min()) == (5, 7)
