"""The driver refuses before any limit does, because someone else has the memory."""

from contextlib import nullcontext, suppress

import pytest

import allocator
from allocator.runtime import runtime_of
from tests.arrays import arrays_for
from tests.rigs import KiB, MiB

ROOM = 512 * MiB


@pytest.fixture
def crowd(rig, cp):
    """Makes a pool that believes in the whole device, where only `ROOM` is left."""
    backend = runtime_of(rig.pool()).backend
    size = backend.free_memory(0) - ROOM
    taken = backend.allocate(0, size)
    yield rig.current_pool
    backend.release(0, taken, size)


def brim(pool):
    """Blocks that leave the driver nothing, not even the byte by which we wait for the device."""
    blocks = []
    for size in (16 * MiB, MiB, 16 * KiB, 1):
        with suppress(allocator.OutOfMemoryError):
            while True:
                blocks.append(pool.malloc(size))
    return blocks


def test_a_real_device_refusal_is_out_of_memory_and_loses_nothing(rig, crowd):
    pool = crowd()
    live = rig.filled(pool, 8 * MiB, 1)
    with pytest.raises(allocator.OutOfMemoryError, match="no limit"):
        pool.malloc(2 * ROOM)
    assert pool.stats().failures == 1
    assert rig.holds(rig.plus(pool, live, 8 * MiB, 1), 8 * MiB, 2)


def test_a_real_device_refusal_frees_the_cache(rig, crowd):
    pool = crowd(release="on_demand")
    with rig.new_stream():
        pool.malloc(ROOM // 2)
    assert pool.malloc(3 * ROOM // 4).mem.size == 3 * ROOM // 4


def test_a_real_device_refusal_of_a_whole_chunk_still_gives_the_block(rig, crowd):
    assert rig.holds(rig.filled(crowd(chunk_size=2 * ROOM), 8 * MiB, 1), 8 * MiB, 1)


@pytest.mark.parametrize("pooled", [False, True])
def test_a_real_device_refusal_spares_a_capture(rig, crowd, pooled):
    pool = crowd()
    x = rig.filled(pool, 8 * MiB, 1)
    rig.synchronize()
    with allocator.capture(allocator.new_pool_id() if pooled else None, mode="global") as graph:
        with pytest.raises(allocator.OutOfMemoryError):
            pool.malloc(2 * ROOM)
        y = rig.chain(pool, x, 8 * MiB)
    graph.launch()
    assert rig.holds(y, 8 * MiB, 4)


def test_a_real_device_with_nothing_left_still_waits_before_a_block_changes_stream(rig, crowd):
    pool, first, second = crowd(), rig.new_stream(), rig.new_stream()
    with first:
        block = rig.filled(pool, 64 * MiB, 1)
        rest = brim(pool)
        rig.stall(500)
        rig.expect(block.ptr, 64 * MiB, 1)
    del block
    with second:
        assert rig.holds(rig.filled(pool, 32 * MiB, 2), 32 * MiB, 2)
    assert rig.mismatches() == 0
    del rest
    pool.trim()
    assert pool.total_bytes() == 0


@pytest.mark.parametrize("pooled", [False, True])
def test_a_real_device_with_nothing_left_spares_a_capture(rig, crowd, pooled):
    pool = crowd()
    x, idle = rig.filled(pool, 8 * MiB, 1), pool.malloc(64 * MiB)
    rig.synchronize()
    with allocator.capture(allocator.new_pool_id() if pooled else None, mode="global") as graph:
        y = rig.chain(pool, x, 8 * MiB)
        with allocator.persistent():
            rest = brim(pool)
        del idle
        with suppress(allocator.OutOfMemoryError):  # It may not be possible to wait for `idle`.
            pool.malloc(32 * MiB)
        pool.trim()
    del rest
    graph.launch()
    assert rig.holds(y, 8 * MiB, 4)


def test_a_real_device_with_nothing_left_fails_a_graphed_function_until_there_is_room(
    rig, crowd, cp
):
    pool, xp = crowd(), arrays_for(rig, cp)
    step = allocator.graphed(lambda x: xp.add(xp.multiply(x, 2), 1))
    x = xp.asarray([1.0] * MiB)
    step(x[:8])
    rest = brim(pool)
    for _ in range(3):
        with pytest.raises(allocator.OutOfMemoryError):
            step(x)
    del rest
    assert [xp.asnumpy(step(x)).max() for _ in range(3)] == [3, 3, 3]


@pytest.mark.parametrize("name", ["cudaErrorMemoryAllocation", "cudaErrorIllegalAddress"])
def test_only_the_runtimes_out_of_memory_error_means_a_full_device(cp, monkeypatch, name):
    from cuda.bindings.runtime import cudaError_t

    from allocator.backends.cuda import backend as cuda

    def refuse(size):
        raise cp.cuda.runtime.CUDARuntimeError(int(getattr(cudaError_t, name)))

    monkeypatch.setattr(cuda, "relaxed_on", nullcontext)
    monkeypatch.setattr(cuda.runtime, "malloc", refuse)
    expected = cuda.DeviceFull if "Memory" in name else cp.cuda.runtime.CUDARuntimeError
    with pytest.raises(expected):
        cuda.CudaBackend.allocate(None, 0, MiB)
