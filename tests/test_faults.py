"""Guarantee 4: a failure at any backend call loses nothing."""

from contextlib import suppress

import numpy as np
import pytest

import allocator
from tests.arrays import HostArrays
from tests.faults import CALLS, PAGE_CALLS, FaultyBackend, InjectedFault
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
    assert pool.total_bytes() == rig.backend.used_memory(0)
    live.clear()
    assert rig.holds(rig.filled(pool, 10 * MiB, 1), 10 * MiB, 1)
    pool.trim()
    assert pool.total_bytes() == rig.backend.used_memory(0) == 0
    return calls


@pytest.mark.parametrize("release", ["adaptive", "before_growth", "after_free"])
@pytest.mark.parametrize("full", [False, True], ids=["error", "device full"])
def test_a_failure_at_each_backend_call(growth, release, full):
    calls = run(growth, release)
    unused = {"allocate", "release"} if growth == "virtual" else set(PAGE_CALLS)
    assert {*calls, "wait_for_device"} == {*CALLS, *PAGE_CALLS, "event_done"} - unused
    assert "wait_for_device" in calls or release == "after_free"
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
    assert pool.total_bytes() == rig.backend.used_memory(0) == 0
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
    assert pool.total_bytes() == rig.backend.used_memory(0) == 0
    return calls


@pytest.mark.parametrize("full", [False, True], ids=["error", "device full"])
def test_a_failure_at_each_backend_call_of_a_graphed_function(cp, growth, full):
    for number in range(run_functions(cp, growth)):
        run_functions(cp, growth, number, full)
