"""Real CuPy programs on a GPU, and the kinds of stream that only CUDA has."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import allocator
from allocator.heap._fast_path import CudaLocator
from allocator.runtime import runtime_of
from tests.rigs import CudaRig, MiB, run_python

pytestmark = pytest.mark.gpu


@pytest.fixture
def cuda(growth):
    rig = CudaRig()
    rig.growth = growth
    return rig


@pytest.fixture(params=["install", "set_allocator"])
def pool(request, cp, growth):
    if request.param == "install":
        return allocator.install(growth=growth)
    pool = allocator.Allocator(growth=growth)
    cp.cuda.set_allocator(pool.malloc)
    return pool


def test_the_compiled_path_is_in_use_and_agrees_with_the_portable_one(cp):
    from allocator.device.cuda import backend as cuda

    locator = cuda.CudaBackend().locator
    assert type(locator) is CudaLocator
    keys = []
    for stream in (cp.cuda.Stream.null, cp.cuda.Stream.ptds, cp.cuda.Stream()):
        with stream:
            assert locator() == cuda._locate()
            keys.append(locator())
    assert len(set(keys)) == 3


def test_it_works_without_cupys_private_export(cp, monkeypatch):
    from allocator.device.cuda import backend as cuda

    monkeypatch.setattr("cupy_backends.cuda.stream.__pyx_capi__", {})
    with pytest.warns(UserWarning, match="get_stream_ptr .* slower"):
        pool = allocator.install()
    locator = runtime_of(pool).backend.locator
    with cp.cuda.Stream():
        assert locator() == cuda._locate()
    assert locator.context()
    assert int(cp.ones(10).sum()) == 10
    assert pool.stats().allocs >= 2


def test_cupy_gives_numpys_results(cp, pool):
    data = np.random.default_rng(0).standard_normal((300, 200))
    x = cp.asarray(data)
    for name, function in {
        "sort": lambda xp, a: xp.sort(a, axis=None),
        "reduce": lambda xp, a: xp.cumsum(a[a > 0]) / a.std(),
        "fft": lambda xp, a: xp.fft.fft2(a),
        "linalg": lambda xp, a: xp.linalg.solve(a.T @ a, a[0]),
        "empty": lambda xp, a: a[:0] * 2,
    }.items():
        np.testing.assert_allclose(function(cp, x).get(), function(np, data), 1e-6, err_msg=name)
    assert pool.stats().allocs > 10
    pool.check()


def test_appending_by_concatenation(cp, pool):
    array, piece = cp.zeros(0, "b"), cp.ones(MiB, "b")
    for _ in range(200):
        array = cp.concatenate([array, piece])
    assert int(array.sum()) == 200 * MiB
    assert pool.stats().peak_reserved_bytes < 700 * MiB


def test_no_room_for_a_sort_workspace(cp, pool):
    data = np.random.default_rng(0).random(16 * MiB, "f")
    pool.set_limit("80MiB")
    array = cp.asarray(data)
    with pytest.raises(MemoryError):
        array.sort()
    np.testing.assert_array_equal(array.get(), data)
    pool.check()


def test_install_trims_the_old_pool_and_older_arrays_stay_valid(cp):
    old = cp.get_default_memory_pool()
    before = cp.arange(1000)
    cp.empty(64 * MiB, "b")
    held = old.total_bytes()
    pool = allocator.install()
    assert old.total_bytes() <= held - 64 * MiB
    during = before + 1
    assert pool.used_bytes() == during.data.mem.size
    allocator.uninstall()
    del pool
    assert int((during - before).sum()) == 1000


def test_the_real_device_running_out(cp, pool):
    free = cp.cuda.runtime.memGetInfo()[0]
    for share in (0.6, 0.7):
        block = pool.malloc(int(free * share))
        with pytest.raises(allocator.OutOfMemoryError, match="no limit"):
            pool.malloc(int(free * 0.5))
        del block
    pool.trim()
    assert float(cp.ones(10).sum()) == 10


def test_record_stream_finds_views_and_imported_arrays(cp, pool, cuda):
    other = cuda.new_stream()
    for convert in (lambda a: a[100:], lambda a: cp.from_dlpack(a[100:])):
        array = cp.zeros(MiB, "b")
        pool.record_stream(convert(array), other)
        with other:
            cuda.stall()
        del array
        assert pool.stats().pending_bytes == MiB
        other.synchronize()


def test_each_threads_default_stream_is_its_own(cp, cuda):
    pool = cuda.pool()

    def use(value, stall):
        with cp.cuda.Stream.ptds as stream:
            block = cuda.filled(pool, MiB, value)
            cuda.stall(stall)
            cuda.expect(block.ptr, MiB, value)
            if not stall:
                stream.synchronize()
            return block.ptr

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        address = first.submit(use, 1, 100).result()
        assert second.submit(use, 2, 0).result() != address
        assert first.submit(use, 3, 0).result() == address
    assert cuda.mismatches() == 0


def test_a_recorded_default_stream_of_another_thread(cp, cuda):
    pool = cuda.pool(limit="4MiB")
    with cuda.new_stream() as owner:
        block = cuda.filled(pool, 4 * MiB, 1)
        owner.synchronize()

        def read(block):
            with cp.cuda.Stream.ptds as stream:
                cuda.stall()
                cuda.expect(block.ptr, 4 * MiB, 1)
                pool.record_stream(block, stream)

        with ThreadPoolExecutor(1) as thread:
            thread.submit(read, block).result()
            thread.submit(int).result()  # The worker drops its reference to the block.
            del block
            assert pool.stats().pending_bytes == 4 * MiB
            cuda.filled(pool, 4 * MiB, 2)
    assert cuda.mismatches() == 0


def test_default_streams_chosen_by_the_environment():
    source = """
        from concurrent.futures import ThreadPoolExecutor
        import allocator

        pool = allocator.install()
        with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b:
            addresses = [t.submit(lambda: pool.malloc(1).ptr).result() for t in (a, b, a, b)]
        print(addresses[:2] == addresses[2:], addresses[0] == addresses[1])
    """
    env = {**os.environ, "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    assert run_python(source, env=env).split() == ["True", "False"]


def test_an_external_stream_destroyed_with_work_queued(growth):
    source = """
        import sys, warnings
        import cupy as cp
        from tests.rigs import CudaRig, MiB

        warnings.simplefilter("ignore", DeprecationWarning)
        runtime, rig = cp.cuda.runtime, CudaRig()
        pool = rig.pool(growth=sys.argv[1], limit="8MiB")
        recorded = rig.filled(pool, 4 * MiB, 1)
        rig.synchronize()
        handle = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
        with cp.cuda.ExternalStream(handle) as stream:
            own = rig.filled(pool, 4 * MiB, 1)
            rig.stall()
            rig.expect(own.ptr, 4 * MiB, 1)
            rig.expect(recorded.ptr, 4 * MiB, 1)
        pool.record_stream(recorded, stream)
        runtime.streamDestroy(handle)
        del own, recorded
        with rig.new_stream():
            first = rig.filled(pool, 4 * MiB, 2)
        second = rig.filled(pool, 4 * MiB, 2)
        pool.check()
        print(rig.mismatches())
    """
    assert run_python(source, growth) == "0\n"


def test_a_free_inside_a_stream_callback(cp, cuda):
    pool, other = cuda.pool(), cuda.new_stream()
    blocks = [pool.malloc(MiB), pool.malloc(MiB)]
    pool.record_stream(blocks[0], other)
    other.launch_host_func(list.clear, blocks)
    other.synchronize()
    pool.trim()
    assert pool.total_bytes() == 0


@pytest.mark.parametrize("non_blocking", [False, True])
def test_waiting_for_the_device_covers_a_capturing_stream_and_spares_it(cp, cuda, non_blocking):
    from allocator.device.cuda.backend import CudaBackend

    backend, stream = CudaBackend(), cp.cuda.Stream(non_blocking=non_blocking)
    with stream:
        cuda.stall()
        stalled = stream.record()
        cp.cuda.runtime.streamBeginCapture(stream.ptr, cp.cuda.runtime.streamCaptureModeGlobal)
        assert backend.devices[0].wait()
        assert stream.is_capturing()
        cp.cuda.runtime.graphDestroy(cp.cuda.runtime.streamEndCapture(stream.ptr))
    assert stalled.done
