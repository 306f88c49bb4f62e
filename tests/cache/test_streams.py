"""Guarantee 1: no block is handed out while queued work can still touch it."""

import gc
import random
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

import allocator
from tests.rigs import MiB, cache_of, driver_calls, placement

SIZE = 4 * MiB


def read_late(rig, stream, block, size, value):
    """Queue a slow read of the block on a stream that did not allocate it."""
    ready = rig.current_stream().record()
    with stream:
        stream.wait_event(ready)
        rig.stall()
        rig.expect(block.ptr, size, value)


def overwrite_on_a_new_stream(rig, pool, size):
    with rig.new_stream() as stream:
        block = rig.filled(pool, size, 2)
        stream.synchronize()
    return block


def test_a_stream_reuses_its_own_blocks_without_waiting(rig):
    pool = rig.pool()
    with rig.new_stream() as stream:
        address = placement(pool, SIZE)
        rig.stall()
        assert placement(pool, SIZE) == address
        assert not stream.done


@pytest.mark.parametrize("limit", [0, SIZE])
def test_another_stream_never_overtakes_queued_work(rig, limit):
    pool = rig.pool(limit=limit)
    with rig.new_stream():
        block = rig.filled(pool, SIZE, 1)
        rig.stall()
        rig.expect(block.ptr, SIZE, 1)
        address = block.ptr
        del block
    # The first stream is gone with work still queued, and its handle is free to be recycled.
    assert (overwrite_on_a_new_stream(rig, pool, SIZE).ptr == address) == bool(limit)
    assert rig.mismatches() == 0


def test_a_dropped_stream_is_destroyed_at_once(rig):
    pool = rig.pool()
    with rig.new_stream() as stream:
        pool.malloc(SIZE)
    reference = weakref.ref(stream)
    del stream
    assert reference() is None


def test_streams_that_reuse_a_handle_leave_one_arena_and_little_memory(host):
    pool = host.pool()
    for _ in range(300):
        with host.new_stream() as stream:
            stream.ptr = 77
            block = host.filled(pool, MiB, 1)
            host.expect(block.ptr, MiB, 1)
            del block
    assert len(cache_of(pool).arenas) == 1
    assert pool.used_bytes() == 0
    assert pool.total_bytes() <= 80 * MiB
    assert host.mismatches() == 0


@pytest.mark.parametrize("size", [4096, MiB, 16 * MiB])
@pytest.mark.parametrize("trims", [0, 3])
def test_the_memory_of_finished_tasks_is_reused_whatever_the_earlier_peak(host, size, trims):
    pool = host.pool()
    for _ in range(trims):
        pool.trim()
    pool.malloc(768 * MiB)
    if trims:
        pool.trim()
    before = pool.total_bytes()
    for _ in range(200):
        with host.new_stream() as stream:
            stream.ptr = 77
            host.filled(pool, size, 1)
            stream.synchronize()
    assert pool.total_bytes() - before <= 32 * MiB + 2 * size


def test_the_memory_of_unfinished_tasks_is_not_waited_for_within_the_budget(host):
    pool = host.pool()
    pool.malloc(768 * MiB)
    pool.trim()
    pool.malloc(768 * MiB)
    pool.trim()
    before = pool.stats().device_waits
    for _ in range(20):
        with host.new_stream() as stream:
            stream.ptr = 77
            host.filled(pool, 4 * MiB, 1)
            host.stall()
    assert pool.stats().device_waits == before


def test_memory_leaves_its_stream_only_after_unrecorded_use_elsewhere(rig):
    pool, owner = rig.pool(limit=SIZE), rig.new_stream()
    with owner:
        block = rig.filled(pool, SIZE, 1)
        read_late(rig, rig.new_stream(), block, SIZE, 1)
        del block
    owner.synchronize()
    overwrite_on_a_new_stream(rig, pool, SIZE)
    assert rig.mismatches() == 0


@pytest.mark.parametrize("recorded", [True, False])
def test_record_stream_is_what_protects_use_on_another_stream(rig, recorded):
    pool, owner, other = rig.pool(), rig.new_stream(), rig.new_stream()
    with owner:
        block = rig.filled(pool, SIZE, 1)
        read_late(rig, other, block, SIZE, 1)
        if recorded:
            pool.record_stream(block, other)
        del block
        _next = rig.filled(pool, SIZE, 2)
        assert pool.stats().pending_bytes == (SIZE if recorded else 0)
    owner.synchronize()
    assert (rig.mismatches() == 0) == recorded
    assert pool.stats().pending_bytes == 0


def test_a_block_waits_for_every_recorded_stream(rig):
    pool, fast, slow = rig.pool(), rig.new_stream(), rig.new_stream()
    block = rig.filled(pool, SIZE, 1)
    for stream in (fast, slow, slow):
        pool.record_stream(block, stream)
    read_late(rig, slow, block, SIZE, 1)
    del block, slow, stream
    fast.synchronize()
    assert (pool.used_bytes(), pool.trim()) == (SIZE, 0)
    assert rig.mismatches() == 0
    assert (pool.used_bytes(), pool.trim()) == (0, SIZE)


def test_recording_a_blocks_own_stream_delays_nothing(rig):
    pool = rig.pool()
    block = pool.malloc(SIZE)
    rig.stall()
    pool.record_stream(block, rig.current_stream())
    del block
    assert pool.stats().pending_bytes == 0


def test_running_out_waits_for_recorded_streams(rig):
    pool, other = rig.pool(limit=SIZE), rig.new_stream()
    block = rig.filled(pool, SIZE, 1)
    read_late(rig, other, block, SIZE, 1)
    pool.record_stream(block, other)
    del block
    overwrite_on_a_new_stream(rig, pool, SIZE)
    assert rig.mismatches() == 0


def test_record_stream_refuses_bad_arguments(rig):
    pool, stream = rig.pool(), rig.new_stream()
    pool.record_stream(pool.malloc(0), stream)
    with pytest.raises(TypeError, match="stream must be"):
        pool.record_stream(pool.malloc(1), 0)
    with pytest.raises(TypeError, match="array must be"):
        pool.record_stream([1], stream)
    with pytest.raises(ValueError, match="not live memory from this allocator"):
        pool.record_stream(rig.pool().malloc(1), stream)


def test_memory_freed_on_one_stream_serves_another(rig):
    pool = rig.pool(limit="64MiB")
    for _ in range(3):
        with rig.new_stream():
            assert rig.holds(rig.filled(pool, 48 * MiB, 3), 48 * MiB, 3)


def test_free_space_in_another_streams_live_chunk_is_used(rig):
    pool = rig.pool(limit="16MiB", chunk_size="16MiB")
    with rig.new_stream():
        first = rig.filled(pool, 4 * MiB, 1)
    assert overwrite_on_a_new_stream(rig, pool, 12 * MiB).ptr == first.ptr + 4 * MiB
    assert rig.holds(first, 4 * MiB, 1)


@pytest.mark.parametrize(("kept", "rounds"), [(False, 1), (True, 1), (True, 8)])
def test_forty_streams_in_turn_do_not_hoard(rig, kept, rounds):
    pool = rig.pool()
    streams = [rig.new_stream() if kept else None for _ in range(40)]
    for stream in streams * rounds:
        with stream or rig.new_stream() as current:
            rig.filled(pool, 64 * MiB, 1)
            current.synchronize()
    assert pool.stats().peak_reserved_bytes < 256 * MiB


def take_turns(host, pool, count, *, waited_for):
    """The program waits for each task or leaves it queued. It has no time to spare for sharing."""
    with host.slow_waits():
        for turn, stream in enumerate([host.new_stream() for _ in range(count)] * 8):
            with stream:
                pool.malloc((64 + turn % 7 * 10) * MiB)
                host.stall()
            if waited_for:
                stream.synchronize()
    return pool.stats()


@pytest.mark.parametrize("count", [10, 40])
def test_streams_that_are_waited_for_in_turn_share_whatever_that_costs(host, count):
    stats = take_turns(host, host.pool(), count, waited_for=True)
    assert stats.peak_reserved_bytes <= 2.5 * stats.peak_requested_bytes


@pytest.mark.parametrize("thread", ["this", "another"])
def test_a_stream_that_is_not_waited_for_after_all_keeps_its_data(rig, thread):
    """Waiting for the earlier streams only suggests that this one has finished too."""
    pool, size = rig.pool(), 64 * MiB
    for stream in [rig.new_stream() for _ in range(10)] * 3:
        with stream:
            rig.filled(pool, size, 1)
        stream.synchronize()
    assert cache_of(pool).streams.are_serial

    def read_and_leave():
        with rig.new_stream() as reader:
            block = rig.filled(pool, size, 1)
            reader.synchronize()
            rig.stall()
            rig.expect(block.ptr, size, 1)

    # Most idle memory is then on an idle stream, which makes all of it worth taking.
    with stream, ThreadPoolExecutor(1) as other:
        held = [pool.malloc(size) for _ in range(3)]
        read_and_leave() if thread == "this" else other.submit(read_and_leave).result()
    del held
    _blocks = [overwrite_on_a_new_stream(rig, pool, size) for _ in range(4)]
    assert rig.mismatches() == 0


def test_streams_that_overlap_share_only_while_that_is_cheap(host):
    assert take_turns(host, host.pool(), 40, waited_for=False).device_waits < 2 * 40


def run_a_stream_for_each_task(host, size, task_seconds):
    """Each of 500 tasks reads one array and makes two. A wait for the device takes 40 us."""
    pool = host.pool()
    _source = pool.malloc(size)
    with host.slow_waits(40e-6) as sleep:
        for _ in range(500):
            with host.new_stream():
                pool.malloc(size), pool.malloc(size)
            sleep(task_seconds)
    return pool.stats()


@pytest.mark.parametrize("size", [10 * MiB, 16 * MiB, 30 * MiB])
def test_a_small_pool_soon_stops_waiting_for_each_short_task(host, size):
    stats = run_a_stream_for_each_task(host, size, 100e-6)
    assert stats.device_waits < 500 / 2
    assert stats.peak_reserved_bytes <= 3.2 * stats.peak_requested_bytes


@pytest.mark.parametrize("size", [10 * MiB, 16 * MiB, 30 * MiB])
def test_a_small_pool_keeps_sharing_between_long_tasks(host, size):
    stats = run_a_stream_for_each_task(host, size, 1e-3)
    assert stats.peak_reserved_bytes <= 1.7 * stats.peak_requested_bytes


def test_short_lived_streams_share_chunks_for_their_results(rig):
    pool, results = rig.pool(), []
    for _ in range(1500):
        with rig.new_stream():
            results.append(pool.malloc(1000))
    assert pool.total_bytes() <= 32 * MiB


@pytest.mark.parametrize("tag", [None, "a"])
@pytest.mark.parametrize("count", [2, 8])
def test_busy_streams_settle_without_waiting_for_each_other(host, count, tag):
    pool, work = host.pool(), []
    streams = [host.new_stream() for _ in range(count)]
    for _ in range(12):
        for stream in streams:
            with stream, allocator.tagged(tag) if tag else nullcontext():
                pool.malloc(64 * MiB)
                host.stall()
        work.append((driver_calls(pool), pool.stats().device_waits))
    assert work[4] == work[-1]


def test_streams_share_a_preallocation_without_waiting(rig):
    pool = rig.pool(preallocate="64MiB", limit="64MiB")
    for stream in [rig.new_stream(), rig.new_stream()] * 10:
        with stream:
            pool.malloc(20 * MiB)
    assert pool.stats().device_waits == 0


def test_a_stream_whose_arena_was_evicted_hits_again(host):
    pool, first = host.pool(), host.new_stream()
    with first:
        pool.malloc(512), pool.malloc(512)
    for stream in [host.new_stream() for _ in range(1030)]:
        with stream:
            pool.malloc(512)
    with first:
        pool.malloc(8 * MiB)
        cache, misses = cache_of(pool), []
        cache.miss = lambda *arguments: (
            misses.append(arguments) or type(cache).miss(cache, *arguments)
        )
        for _ in range(10):
            pool.malloc(8 * MiB)
        del cache.miss
    assert misses == []


def test_free_all_blocks_takes_one_streams_chunks(rig):
    pool, a, b = rig.pool(), rig.new_stream(), rig.new_stream()
    for stream, size in ((a, 4 * MiB), (b, 6 * MiB)):
        with stream:
            pool.malloc(size)
    pool.free_all_blocks(stream=rig.new_stream())
    assert pool.total_bytes() == 10 * MiB
    pool.free_all_blocks(stream=a)
    assert pool.total_bytes() == 6 * MiB


def test_a_dropped_allocator_returns_its_memory_after_its_last_array(host, no_gc):
    block = host.filled(host.pool(), SIZE, 5)
    host.pools.clear()
    gc.collect()
    assert host.holds(block, SIZE, 5)
    del block
    assert host.backend.devices[0].used == 0


@pytest.mark.gpu
def test_the_locator_follows_every_change_of_stream_and_thread(cp):
    from allocator.cupy_patches.streams import stream_storage
    from allocator.device.select import open_backend

    backend, wrong = open_backend("cuda"), []

    def switch(seed):
        rng, streams = random.Random(seed), [cp.cuda.Stream.null, cp.cuda.Stream.ptds]
        for _ in range(300):
            stream = rng.choice([*streams, cp.cuda.Stream()]).use()
            for _ in range(2):
                time.sleep(0)
                if backend.locator() != (0, backend.devices[0].stream_id(stream)):
                    wrong.append(stream)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(switch, range(9)))
    assert stream_storage() is not None
    assert not wrong
