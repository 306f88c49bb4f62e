"""RMM itself, which imports without a GPU, on both backends."""

import sys
import threading
import tracemalloc
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import allocator
from allocator.integrations import rmm as integration
from tests import pluggable
from tests.arrays import arrays_for
from tests.rigs import MiB, driver_calls, placement, run_python

rmm = pytest.importorskip("rmm")
cupy = pytest.importorskip("cupy")

from rmm.allocators.cupy import rmm_cupy_allocator  # noqa: E402
from rmm.pylibrmm.stream import Stream  # noqa: E402

SIZE = 4 * MiB


@pytest.fixture(scope="session")
def get_context(tmp_path_factory):
    return pluggable.load(pluggable.build(tmp_path_factory.mktemp("pluggable"))).get_context


class Library:
    """RMM's resource for device 0, called on the rig's current stream."""

    def __init__(self, rig, pool, get_context):
        self.rig, self.pool, self.new_stream = rig, pool, rig.new_stream
        if rig.name == "host":
            handles = pluggable.Handles(rig.backend, get_context)
            self.new_stream = handles.new_stream
            integration._connect(rmm, pool, handles)
        else:
            assert allocator.install_rmm(pool) is pool
        self.resource = rmm.mr.get_per_device_resource(0)

    def stream(self):
        handle = self.rig.current_stream().ptr
        return Stream(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))

    def allocate(self, size):
        return self.resource.allocate(size, self.stream())

    def full(self, size, value):
        self.rig.fill(address := self.allocate(size), size, value)
        return address

    def free(self, address, size=SIZE):
        self.resource.deallocate(address, size, self.stream())


@pytest.fixture(params=["native", "callbacks"])
def connect(request, rig, cp, get_context, monkeypatch):
    if request.param == "callbacks":
        monkeypatch.setattr(integration, "_stored_functions", lambda *_, **__: iter(()))

    def connect(pool=None, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            library = Library(rig, pool or rig.pool(**options), get_context)
        assert ["takes the GIL" in str(each.message) for each in caught] == [True] * (
            request.param == "callbacks"
        )
        return library

    yield connect
    integration._disconnect(rmm)
    rmm.mr.set_per_device_resource(0, rmm.mr.CudaMemoryResource())


@pytest.fixture
def library(connect):
    return connect()


def test_both_libraries_reuse_each_others_memory(library):
    first, calls = placement(library.pool, SIZE), driver_calls(library.pool)
    for _ in range(3):
        address = library.allocate(SIZE)
        assert (address, library.pool.stats().requested_bytes) == (first, SIZE)
        library.free(address)
        assert placement(library.pool, SIZE) == first
    library.free(library.allocate(0), 0)
    stats = library.pool.stats()
    assert (stats.driver_calls, stats.allocated_bytes, stats.allocs) == (calls, 0, 7)


def test_a_block_is_reused_only_on_the_stream_that_freed_it(rig, library):
    a, b, c = (library.new_stream() for _ in range(3))
    with b:
        library.free(library.full(SIZE, 0))
        taken = library.allocate(SIZE)
    for freeing in (a, b, c, a, b):
        with a:
            address = library.full(SIZE, 1)
            a.synchronize()
        with freeing:
            rig.stall()
            rig.expect(address, SIZE, 1)
            library.free(address)
            if freeing is not c:  # The allocator has never heard of that one.
                assert library.allocate(SIZE) == address
                library.free(address)
        others = []
        for stream in {a, b, c} - {freeing, c}:
            with stream:
                others.append((stream, library.full(SIZE, 2)))
                stream.synchronize()
        assert rig.mismatches() == 0
        for stream, each in others:
            with stream:
                library.free(each)
        library.pool.check()
        library.pool.trim()
    with b:
        library.free(taken)
    library.pool.trim()
    assert library.pool.total_bytes() == 0


def test_running_out_of_memory_is_rmms_own_error(rig, connect):
    library, asked = connect(limit=2 * SIZE), []
    kept = library.full(2 * SIZE, 1)
    with pytest.raises(MemoryError, match=r"(?s)std::bad_alloc: out_of_memory.*limit 8"):
        library.allocate(SIZE)
    rig.expect(kept, SIZE, 1)

    def spill(size):
        asked.append(size)
        library.free(kept)
        return True

    # cuDF spills this way, and the adaptor catches only that C++ type.
    adaptor = rmm.mr.FailureCallbackResourceAdaptor(library.resource, spill)
    adaptor.deallocate(adaptor.allocate(SIZE), SIZE)
    assert (asked, rig.mismatches(), library.pool.used_bytes()) == ([SIZE], 0, 0)


def test_a_graph_freezes_rmms_memory(rig, connect):
    library = connect(rig.current_pool())
    pool, stream, other = library.pool, library.new_stream(), library.new_stream()
    x, y = library.full(SIZE, 1), pool.malloc(SIZE)
    rig.synchronize()
    with allocator.capture(allocator.new_pool_id(), stream=stream) as graph:
        temporary = library.allocate(SIZE)
        rig.add(temporary, x, SIZE, 1)
        rig.add(y.ptr, temporary, SIZE, 1)
        with other:
            library.free(temporary)
    with other:
        library.free(x)
    bystanders = rig.bystanders(pool, SIZE)
    graph.launch()
    assert rig.holds(y, SIZE, 3)
    assert rig.all_hold(bystanders, SIZE, 7)


@pytest.mark.parametrize("connect", ["native"], indirect=True)
def test_hits_and_frees_do_not_reach_python(library):
    """RMM's own way into Python makes a stream object for each call."""
    library.free(library.allocate(SIZE))
    tracemalloc.start()
    try:
        library.resource.deallocate(library.resource.allocate(SIZE), SIZE)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * sys.getsizeof(1 << 47)  # That is room for the address alone.


def test_threads_share_it(rig, library):
    def work(value):
        with library.new_stream():
            for step in range(100):
                size = 1000 * (1 + step * value % 50)
                address = library.full(size, value)
                rig.expect(address, size, value)
                library.free(address, size)

    threads = [threading.Thread(target=work, args=(value,)) for value in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    stats = library.pool.stats()
    assert (rig.mismatches(), stats.allocs, stats.allocated_bytes) == (0, 400, 0)


@pytest.mark.parametrize("is_cudf_first", [False, True])
def test_graphed_functions_work_under_rmms_allocator_for_cupy(rig, cp, connect, is_cudf_first):
    if is_cudf_first:
        cp.cuda.set_allocator(rmm_cupy_allocator)
    pool, xp = connect().pool, arrays_for(rig, cp)
    cp.cuda.set_allocator(rmm_cupy_allocator)

    @allocator.graphed
    def fast(x):
        _workspace = cp.cuda.alloc(100)  # Even on the host, this calls RMM's function from CuPy.
        return xp.add(xp.add(x, x), x)

    x = xp.asarray(np.ones(SIZE // 8))
    assert pool.stats().requested_bytes == SIZE
    assert all((xp.asnumpy(fast(x)) == 3).all() for _ in range(4))
    assert fast.stats().replays


@pytest.mark.growth("chunks")
def test_what_cannot_work_is_refused(connect):
    with pytest.raises(ValueError, match="alignment of 256"):
        connect(alignment=64)


def test_rmm_cannot_be_both_above_and_below():
    with pytest.raises(ValueError, match="whose upstream is RMM"):
        integration._connect(
            rmm, allocator.Allocator(backend="host", upstream=rmm_cupy_allocator), None
        )


PROGRAM = """
    import gc, sys, warnings
    import cupy as cp, numpy as np, pytest, rmm, allocator
    from rmm.allocators.cupy import rmm_cupy_allocator

    warnings.simplefilter("error", RuntimeWarning)
    np.row_stack = np.vstack  # Numba has not caught up with the latest NumPy.
    from numba import cuda
    from rmm.allocators.numba import RMMNumbaManager

    older = rmm.DeviceBuffer.to_device(b"older")
    for step in sys.argv[2]:
        if step == "i":
            first = allocator.install(growth=sys.argv[1], limit="1GiB")
        elif step == "c":  # This is all that `import cudf` does to memory.
            cuda.set_memory_manager(RMMNumbaManager)
            cp.cuda.set_allocator(rmm_cupy_allocator)
        else:
            pool = allocator.install_rmm()
    assert "i" not in sys.argv[2] or pool is first
    MiB = 1 << 20
    arrays = rmm.DeviceBuffer(size=MiB), cp.ones(MiB, "b"), cuda.to_device(np.ones(MiB, "b"))
    assert pool.stats().requested_bytes == 3 * MiB, pool.stats()
    assert int(cp.asarray(arrays[2]).sum()) == MiB

    column = rmm.DeviceBuffer.to_device(np.arange(MiB, dtype="d").view("B"))
    x = cp.asarray(column).view("d")
    fast = allocator.graphed(lambda x: (x * 2 + 1).sum())
    assert {float(fast(x)) for _ in range(4)} == {MiB**2} and fast.stats().replays
    with pytest.raises(MemoryError, match="out_of_memory"):
        rmm.DeviceBuffer(size=1 << 40)
    stream = rmm.pylibrmm.stream.Stream()
    copy = rmm.DeviceBuffer(ptr=column.ptr, size=column.size, stream=stream)
    assert copy.copy_to_host(stream=stream) is not None
    del stream, copy
    pool.trim()
    pool.check()
    with pytest.warns(RuntimeWarning, match="undoes allocator.install_rmm") as caught:
        rmm.reinitialize()
    assert caught[0].filename == "<string>", caught[0].filename
    assert type(rmm_cupy_allocator(8).mem) is cp.cuda.UnownedMemory
    allocator.install_rmm(pool)
    kept_until_exit = rmm.DeviceBuffer(size=MiB)
    print(older.tobytes().decode(), type(cp.ones(1).data.mem).__name__)
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "order"),
    [("chunks", "icr"), ("virtual", "irc"), ("virtual", "cir"), ("chunks", "rc"), ("chunks", "cr")],
)
def test_a_program_that_imports_cudf(mode, order):
    pytest.importorskip("numba.cuda")
    assert run_python(PROGRAM, mode, order).split() == ["older", "Memory"]
