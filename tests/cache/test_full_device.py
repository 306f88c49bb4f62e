"""The driver refuses before any limit does, because someone else has the memory."""

import gc
import threading
from contextlib import suppress

import pytest

import allocator
from allocator.cupy_patches.streams import unwrapped
from allocator.runtime import runtime_of
from tests.arrays import arrays_for
from tests.rigs import KiB, MiB, cache_of, run_python

ROOM = 512 * MiB


@pytest.fixture
def crowd(rig, cp):
    """Makes a pool that believes in the whole device, where only `ROOM` is left."""
    backend = runtime_of(rig.pool()).backend
    size = backend.devices[0].free_memory() - ROOM
    taken = backend.devices[0].allocate(size)
    yield rig.current_pool
    backend.devices[0].release(taken, size)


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


@pytest.mark.filterwarnings("ignore:A graph could not be scanned")
def test_a_real_device_with_nothing_left_spares_a_capture_that_another_library_began(rig, crowd):
    pool, stream = crowd(), rig.new_stream()
    with rig.new_stream():
        halves = [pool.malloc(64 * MiB)]
        rest = brim(pool)
    del rest[0]
    cache_of(pool).streams.clean()
    halves.clear()  # Another stream could have this only after a wait for the device.

    def allocate_elsewhere():
        with suppress(allocator.OutOfMemoryError):
            pool.malloc(32 * MiB)

    with stream:
        unwrapped(stream, "begin_capture")()
        rig.filled(pool, MiB, 1)
        (thread := threading.Thread(target=allocate_elsewhere)).start()
        thread.join()
        assert unwrapped(stream, "end_capture")().graph
    del rest


def test_a_real_device_with_nothing_left_gets_a_dropped_allocators_memory_back(rig, crowd, cp):
    backend = runtime_of(pool := crowd()).backend
    before, blocks = backend.devices[0].free_memory(), brim(pool)
    rig.current_pool()
    rig.pools.remove(pool)
    del pool, blocks
    gc.collect()
    assert backend.devices[0].free_memory() >= before - 8 * MiB


def test_a_real_device_that_idle_memory_fills_gets_some_back(rig):
    """No library says when it needs the driver's own memory, but it allocates first."""
    pool = rig.pool()
    backend, small = runtime_of(pool).backend, pool.malloc(1000)
    blocks = [pool.malloc(backend.devices[0].free_memory() - 256 * MiB), *brim(pool)]
    del blocks, small
    assert backend.devices[0].free_memory() < 4 * MiB
    pool.malloc(1000)
    assert backend.devices[0].free_memory() >= 512 * MiB


FIRST_USES = {
    "cuBLAS": "a @ a",
    "cuSOLVER": "cp.linalg.cholesky(a)",
    "cuSPARSE": "cp.cuda.Device().cusparse_handle",
    "cuBLAS's handle alone": "cp.cuda.Device().cublas_handle",
    "cuRAND": "cp.random.RandomState(1).rand(9)",
    "cuFFT": "cp.fft.fft(a)",
    "PyTorch": "t @ t",
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "release"), [*((name, "adaptive") for name in FIRST_USES), ("cuBLAS", "on_demand")]
)
def test_a_real_device_that_idle_memory_fills_serves_a_first_handle(cp, growth, name, release):
    with_torch = name == "PyTorch" and pytest.importorskip("torch")
    source = f"""
        import sys, cupy as cp, allocator
        from tests.cache.test_full_device import brim

        pool = allocator.Allocator(growth=sys.argv[1], release=sys.argv[2])
        cp.cuda.set_allocator(pool.malloc)
        a = cp.eye(64)
        if {bool(with_torch)}:
            import torch
            allocator.install_torch()
            t = torch.eye(64, device="cuda")
        free = lambda: cp.cuda.runtime.memGetInfo()[0] >> 20
        blocks = [pool.malloc(1 << 30) for _ in range(free() // 1100)] + brim(pool)
        del blocks
        print(free() < 4)
        {FIRST_USES[name]}
        cp.cuda.Device().synchronize()
    """
    assert run_python(source, growth, release) == "True\n"


def test_a_library_that_fails_for_room_is_tried_again_after_a_trim(cp, host):
    from allocator.cupy_patches.libraries import handles
    from allocator.runtime import _make_room_for_library

    def create():
        if pool.total_bytes():
            raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")
        return "handle"

    pool, create = host.pool(), handles._with_room(create, _make_room_for_library)
    block = pool.malloc(MiB)
    with pytest.raises(RuntimeError, match="ALLOC_FAILED"):
        create()
    del block
    assert create() == "handle"


@pytest.mark.parametrize("name", ["cudaErrorMemoryAllocation", "cudaErrorIllegalAddress"])
def test_only_the_runtimes_out_of_memory_error_means_a_full_device(cp, monkeypatch, name):
    from cuda.bindings.runtime import cudaError_t

    from allocator.device.cuda import device as cuda

    def refuse(size):
        raise cp.cuda.runtime.CUDARuntimeError(int(getattr(cudaError_t, name)))

    monkeypatch.setattr(cuda.runtime, "malloc", refuse)
    expected = cuda.DeviceFull if "Memory" in name else cp.cuda.runtime.CUDARuntimeError
    with pytest.raises(expected):
        cuda._malloc(MiB)
