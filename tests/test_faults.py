"""Guarantee 4: a failure at any backend call loses nothing."""

from contextlib import suppress

import numpy as np
import pytest

import allocator
from tests.arrays import HostArrays
from tests.faults import CALLS, HOST_CALLS, NEED_MEMORY, PAGE_CALLS, FaultyBackend, InjectedFault
from tests.rigs import HostRig, MiB


def scenario(rig, pool, live):
    """Steps that between them make every kind of backend call."""
    a, b = rig.new_stream(), rig.new_stream()

    def allocate(name, stream, size):
        with stream:
            live[name] = (rig.filled(pool, size, ord(name)), size, stream)

    def free(name):
        if name in live:
            block, size, stream = live.pop(name)
            with stream:
                rig.expect(block.ptr, size, ord(name))

    def share(name):
        if name in live:
            block, size, stream = live[name]
            pool.record_stream(block, b)
            b.wait_event(stream.record())
            with b:
                rig.expect(block.ptr, size, ord(name))

    return [
        lambda: allocate("k", a, 1000),
        lambda: allocate("x", a, 4 * MiB),
        lambda: allocate("y", a, 2 * MiB),
        lambda: share("x"),
        lambda: free("x"),
        lambda: allocate("z", a, 2 * MiB),
        lambda: free("y"),
        lambda: allocate("w", b, 6 * MiB),
        lambda: free("z"),
        lambda: free("w"),
        pool.trim,
        lambda: allocate("v", a, 4 * MiB),
    ]


def run(growth, release, fail_at=None, full=False):
    rig, live = HostRig(FaultyBackend()), {}
    pool = rig.pool(growth=growth, limit="10MiB", release=release)
    rig.backend.fail_at, rig.backend.full = fail_at, full
    for step in scenario(rig, pool, live):
        with suppress(InjectedFault, *([] if fail_at is None else [MemoryError])):
            step()
    rig.backend.fail_at = None
    calls = list(rig.backend.calls)

    pool.check()
    assert rig.mismatches() == 0
    assert all(rig.holds(block, size, ord(name)) for name, (block, size, _) in live.items())
    assert pool.total_bytes() == rig.backend.devices[0].used
    live.clear()
    assert rig.holds(rig.filled(pool, 10 * MiB, 1), 10 * MiB, 1)
    pool.trim()
    assert pool.total_bytes() == rig.backend.devices[0].used == 0
    return calls


@pytest.mark.parametrize("release", ["adaptive", "before_growth", "after_free"])
@pytest.mark.parametrize("full", [False, True], ids=["error", "device full"])
def test_a_failure_at_each_backend_call(growth, release, full):
    calls = run(growth, release)
    unused = {"allocate", "release"} if growth == "virtual" else set(PAGE_CALLS)
    assert {*calls, "wait"} == {*CALLS, *PAGE_CALLS, "event_done"} - unused
    assert "wait" in calls or release == "after_free"
    for number in range(len(calls)):
        run(growth, release, number, full)


def run_graphs(growth, fail_at=None, full=False):
    rig, size, made = HostRig(FaultyBackend()), 3 * MiB, []
    pool, pool_id = rig.current_pool(growth=growth), allocator.new_pool_id()
    source = rig.filled(pool, size, 1)
    rig.backend.calls.clear()
    rig.backend.fail_at, rig.backend.full = fail_at, full
    for steps in (2, 3, 4):
        with suppress(InjectedFault):
            with allocator.capture(pool_id) as graph:
                result = rig.chain(pool, source, size, steps)
            made.append((graph, result, 1 + steps))
        graph = result = None
    for graph, _, _ in reversed(made):
        graph.launch()
    assert len(made) >= 2
    assert all(rig.holds(result, size, value) for _, result, value in made)
    for step in (made.pop, pool.trim, allocator.teardown, made.clear, pool.trim):
        with suppress(InjectedFault):
            step()
    rig.backend.fail_at = None
    calls = list(rig.backend.calls)

    pool.check()
    del source
    pool.trim()
    assert pool.total_bytes() == rig.backend.devices[0].used == 0
    return calls


@pytest.mark.parametrize("full", [False, True], ids=["error", "device full"])
def test_a_failure_at_each_backend_call_of_a_shared_pool(cp, growth, full):
    calls = run_graphs(growth)
    assert set(calls) >= set(PAGE_CALLS)
    for number in range(len(calls)):
        run_graphs(growth, number, full)


def run_functions(cp, growth, fail_at=None, full=False):
    rig, results = HostRig(FaultyBackend()), []
    pool, xp = rig.current_pool(growth=growth), HostArrays(rig, cp)
    inputs = [xp.asarray(np.ones(size * MiB, "b")) for size in (3, 2)]
    fast = allocator.graphed(lambda x: allocator.eager(xp.add)(xp.add(x, 1), x), copy_results=False)
    rig.backend.calls.clear()
    rig.backend.fail_at, rig.backend.full = fail_at, full
    for x in inputs * 4:
        with suppress(InjectedFault):
            results.append(xp.asnumpy(fast(x)))
    rig.backend.fail_at = None
    calls = len(rig.backend.calls)

    pool.check()
    assert len(results) >= 7
    assert all((result == 3).all() for result in results)
    assert all((xp.asnumpy(x) == 1).all() for x in inputs)
    del inputs, x
    allocator.teardown()
    pool.trim()
    assert pool.total_bytes() == rig.backend.devices[0].used == 0
    return calls


@pytest.mark.parametrize("full", [False, True], ids=["error", "device full"])
def test_a_failure_at_each_backend_call_of_a_graphed_function(cp, growth, full):
    for number in range(run_functions(cp, growth)):
        run_functions(cp, growth, number, full)


def run_moves(growth, fail_at=None, full=False):
    rig, size, live = HostRig(FaultyBackend()), 3 * MiB, {}
    pool = rig.current_pool(growth=growth, limit="24MiB", overflow="32MiB", page_size="2MiB")
    with allocator.tagged("kept"):
        live[1] = rig.filled(pool, size, 1)
    with allocator.tagged("cache"):
        cache = pool.malloc(size)
    with allocator.capture(allocator.new_pool_id()) as graph:
        live[4] = rig.chain(pool, live[1], size)
    graph.launch()

    def allocate(value, size):
        live[value] = rig.filled(pool, size, value)

    steps = [
        lambda: allocate(5, 10 * MiB),  # This needs the graph's scratch.
        lambda: allocate(6, 10 * MiB),
        graph.launch,
        lambda: pool.offload("cache", discard=True),
        lambda: pool.offload("kept"),
        graph.launch,
        lambda: live.pop(5, None),
        pool.offload,
        lambda: live.pop(6, None),
        pool.restore,
        graph.launch,
    ]
    rig.backend.calls.clear()
    rig.backend.fail_at, rig.backend.full = fail_at, full
    for step in steps:
        with suppress(InjectedFault, *([] if fail_at is None else [MemoryError])):
            step()
        saved, rig.backend.fail_at = rig.backend.fail_at, None
        calls = list(rig.backend.calls)
        assert all(rig.holds(block, size, value) for value, block in live.items())
        pool.check()
        rig.backend.calls[:], rig.backend.fail_at = calls, saved
    rig.backend.fail_at = None

    pool.restore()
    assert rig.holds(rig.filled(pool, size, 2), size, 2)
    rig.fill(cache.ptr, size, 3)
    assert pool.stats().host_bytes == rig.backend.host.used == 0
    live.clear()
    graph.close()
    del cache
    pool.trim()
    assert pool.total_bytes() == rig.backend.devices[0].used == 0
    return calls


@pytest.mark.filterwarnings("ignore:Device 0 is out of memory")
@pytest.mark.parametrize("full", [False, True], ids=["error", "no room"])
def test_a_failure_at_each_backend_call_of_a_move(cp, monkeypatch, growth, full):
    monkeypatch.setattr("allocator.cache.reclaim.gc", type("gc", (), {"collect": int}))
    calls = run_moves(growth)
    assert set(calls) >= {*HOST_CALLS, *PAGE_CALLS}
    for number, name in enumerate(calls):
        if name in NEED_MEMORY or not full:
            run_moves(growth, number, full)
