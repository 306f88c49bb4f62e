"""Each step between a failed allocation and the error, and the error itself."""

import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import allocator
from allocator.device.simulator.backend import SimulatedBackend
from tests.rigs import HostRig, KiB, MiB, placement


def test_garbage_is_collected(rig, no_gc):
    pool = rig.pool(limit="100MiB")
    cycle = [pool.malloc(50 * MiB)]
    cycle.append(cycle)
    del cycle
    assert pool.malloc(80 * MiB).mem.size == 80 * MiB


def test_idle_memory_is_used_when_the_device_is_full(growth):
    pool = HostRig(SimulatedBackend(capacity=64 * MiB)).pool(growth=growth, release="on_demand")
    for size in (30, 32, 64):
        pool.malloc(size * MiB)
    assert pool.total_bytes() == 64 * MiB


@pytest.mark.growth("chunks")
def test_a_small_block_goes_into_a_large_chunk_as_a_last_resort(rig):
    pool = rig.pool(limit="8MiB", chunk_size="8MiB")
    large = pool.malloc(6 * MiB)
    assert placement(pool, KiB) == large.ptr + 6 * MiB


def test_the_callback_runs_for_as_long_as_it_frees(rig):
    asked = []

    def spill(size):
        asked.append(size)
        if cached:
            cached.pop()

    pool = rig.pool(limit="16MiB", on_out_of_memory=spill)
    cached = [pool.malloc(4 * MiB) for _ in range(4)]
    kept = pool.malloc(12 * MiB)
    assert (asked, len(cached)) == ([12 * MiB] * 3, 1)
    with pytest.raises(allocator.OutOfMemoryError):
        pool.malloc(8 * MiB)
    assert (len(asked), pool.used_bytes()) == (5, kept.mem.size)


def test_a_callback_that_itself_runs_out_does_not_recurse(rig):
    pool = rig.pool(limit="1MiB", on_out_of_memory=lambda size: pool.malloc(size + 1))
    with pytest.raises(allocator.OutOfMemoryError) as caught:
        pool.malloc(2 * MiB)
    assert caught.value.size == 2 * MiB + 1


def test_threads_take_turns_when_waiting_is_allowed(rig):
    pool, start = rig.pool(limit="1MiB", wait=60), threading.Barrier(4)

    def hold(_):
        start.wait()
        block = pool.malloc(MiB - KiB)
        time.sleep(0.04)
        return block.mem.size

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(hold, range(4))) == [MiB - KiB] * 4
    assert pool.stats().peak_reserved_bytes <= MiB


def test_waiting_ends_at_the_deadline(rig):
    pool = rig.pool(limit="1MiB", wait=0.05)
    _held = pool.malloc(MiB)
    with pytest.raises(allocator.OutOfMemoryError):
        pool.malloc(1)


@pytest.mark.growth("chunks")
def test_the_error_explains_itself_and_loses_nothing(rig):
    pool = rig.pool(limit="16MiB", chunk_size="16MiB")
    blocks = [rig.filled(pool, 4 * MiB, value) for value in range(4)]
    del blocks[::2]
    with pytest.raises(allocator.OutOfMemoryError) as caught:
        pool.malloc(6 * MiB)
    for fact in (
        "6,291,456 bytes",
        "limit 16.0 MiB",
        "8.00 MiB live",
        "8.00 MiB free, of which 8.00 MiB is stranded",
        "largest free block is 4.00 MiB",
        "raising the limit to 22 MiB",
        'growth="virtual"',
    ):
        assert fact in str(caught.value)
    assert rig.holds(blocks[0], 4 * MiB, 1)
    assert rig.holds(blocks[1], 4 * MiB, 3)
    assert placement(pool, 4 * MiB)


@pytest.mark.growth("chunks")
def test_virtual_growth_is_not_suggested_for_holes_smaller_than_a_page(rig):
    pool = rig.pool(limit="32MiB", small_chunk_size="8MiB")
    blocks = [pool.malloc(MiB) for _ in range(32)]
    del blocks[::2]
    with pytest.raises(allocator.OutOfMemoryError, match=r"16\.0 MiB is stranded") as caught:
        pool.malloc(8 * MiB)
    assert "growth=" not in str(caught.value)


def test_the_error_is_cupys_and_pickles(host, cp):
    with pytest.raises(cp.cuda.memory.OutOfMemoryError) as caught:
        host.pool(limit=512).malloc(1024)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert type(copy) is allocator.OutOfMemoryError
    assert (str(copy), copy.size, copy.stats) == (str(caught.value), 1024, caught.value.stats)
