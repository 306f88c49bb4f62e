"""PyTorch's hooks on the host backend, called from C++. `test_torch.py` has PyTorch itself."""

import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import allocator
from allocator.device.simulator.backend import SimulatedBackend
from tests import pluggable
from tests.rigs import HostRig, KiB, MiB, cache_of, driver_calls, placement, run_python

SIZE = 4 * MiB
PRELUDE = """
    import ctypes, faulthandler, os, sys, threading
    from tests import pluggable
    from tests.rigs import HostRig, MiB

    faulthandler.dump_traceback_later(60, exit=True)
    rig = HostRig()
    rig.growth = sys.argv[2]
    pool = rig.pool()
    torch = pluggable.Torch(sys.argv[1], rig, pool)
    alloc, free = torch.hooks["alloc"], torch.hooks["free"]
"""


@pytest.fixture
def torch(connect):
    return connect()


def test_both_libraries_reuse_each_others_memory(torch):
    first = placement(torch.pool, SIZE)
    calls = driver_calls(torch.pool)
    for _ in range(3):
        tensor = torch.empty(SIZE)
        assert (tensor, torch.pool.stats().requested_bytes) == (first, SIZE)
        torch.free(tensor)
        assert placement(torch.pool, SIZE) == first
    assert (driver_calls(torch.pool), torch.pool.used_bytes()) == (calls, 0)
    torch.empty_cache()
    assert torch.pool.total_bytes() == 0


@pytest.mark.growth("chunks")
def test_an_empty_tensor_has_no_block(torch):
    assert torch.empty(0) == 0
    torch.record_stream(0, torch.stream())
    torch.free(0)
    assert torch.pool.stats().allocs == 0


def test_a_block_is_reused_only_on_pytorchs_stream(host, torch):
    a, b = torch.stream(), torch.stream()
    for _ in range(3):  # The first is a miss.
        with a:
            tensor = torch.full(SIZE, 1)
            a.synchronize()
            host.expect(tensor, SIZE, 1)
            torch.free(tensor)
            assert torch.empty(SIZE) == tensor
            torch.free(tensor)
        with b:
            torch.free(torch.full(SIZE, 2))
            b.synchronize()
        host.filled(torch.pool, SIZE, 3)
        host.current_stream().synchronize()
    assert host.mismatches() == 0


def test_more_streams_than_routes(host, torch):
    streams = [torch.handles.new_stream() for _ in range(150)]
    for number, stream in enumerate(streams * 2):
        with stream:
            tensor = torch.full(KiB, number % 251)
            stream.synchronize()
            host.expect(tensor, KiB, number % 251)
            torch.free(tensor)
    assert (host.mismatches(), torch.pool.used_bytes()) == (0, 0)


@pytest.mark.parametrize("whose", ["pooled", "external", "default"])
def test_record_stream_holds_a_block(host, torch, whose):
    other = {
        "pooled": torch.stream,
        "external": torch.handles.new_stream,
        "default": host.current_stream,
    }[whose]()
    with torch.stream() as own:
        tensor = torch.full(SIZE, 1)
        own.synchronize()
        with other:
            host.expect(tensor, SIZE, 1)
        torch.record_stream(tensor, other)
        torch.free(tensor)
        assert torch.pool.stats().pending_bytes == SIZE
        torch.free(torch.full(SIZE, 2))
        own.synchronize()
    assert host.mismatches() == 0
    # A stream that PyTorch does not own may be gone, so only a wait for the device will do.
    assert torch.pool.stats().pending_bytes == (SIZE if whose == "external" else 0)
    torch.empty_cache()
    assert torch.pool.total_bytes() == 0


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("event", ["nothing", "a capture", "an opaque graph"])
def test_a_stream_that_was_recorded_before_still_holds_a_block(cp, host, torch, count, event):
    """The hooks note such a stream without Python."""
    others, own = [torch.stream() for _ in range(count)], torch.stream()
    with own:
        for other in others:
            torch.record_stream(first := torch.empty(SIZE), other)
            torch.free(first)
        tensor = torch.full(SIZE, 1)
        own.synchronize()
        for other in others:
            with other:
                host.expect(tensor, SIZE, 1)
            torch.record_stream(tensor, other)
        if event == "a capture":
            with cp.cuda.using_allocator(torch.pool.malloc), allocator.capture():
                torch.free(tensor)
        else:
            torch.free(tensor)
        if event == "an opaque graph":
            with (
                warnings.catch_warnings(),
                cp.cuda.using_allocator(torch.pool.malloc),
                allocator.capture() as graph,
            ):
                warnings.simplefilter("ignore")
                host.current_stream().launch(id, 0, opaque=True)
            graph.close()
        for other in others:
            torch.free(torch.full(SIZE, 2))
            own.synchronize()
            other.synchronize()
    assert host.mismatches() == 0
    assert torch.pool.used_bytes() == 0
    torch.pool.check()


def test_small_blocks_that_are_freed_together_share_a_fence(host, torch):
    other, own, size = torch.stream(), torch.stream(), 4096
    with own:
        torch.record_stream(first := torch.empty(size), other)
        torch.free(first)
        tensors = [torch.full(size, 1) for _ in range(20)]
        own.synchronize()
        for tensor in tensors:
            with other:
                host.expect(tensor, size, 1)
            torch.record_stream(tensor, other)
        for tensor in tensors:
            torch.free(tensor)
        assert torch.pool.stats().pending_bytes == 20 * size
        assert [len(each) for each in cache_of(torch.pool).deferred.pending.queues.values()] == [1]
        later = [torch.full(size, 2) for _ in range(20)]
        own.synchronize()
        other.synchronize()
    assert host.mismatches() == 0
    assert torch.pool.used_bytes() == len(later) * size


def test_recording_a_stream_again_calls_no_python_of_the_client(torch):
    other, calls = torch.stream(), []
    torch.record_stream(first := torch.empty(SIZE), other)
    torch.free(first)
    sys.setprofile(lambda frame, *_: calls.append(frame.f_code.co_filename))
    try:
        for _ in range(3):
            torch.record_stream(tensor := torch.empty(SIZE), other)
            torch.free(tensor)
    finally:
        sys.setprofile(None)
    assert not [each for each in calls if each.endswith("client.py")]


def test_record_stream_reaches_an_array_that_pytorch_imported(host, torch):
    array, other = torch.pool.malloc(SIZE), torch.stream()
    with other:
        host.stall()
    torch.record_stream(array.ptr + 100, other)
    torch.record_stream(1 << 20, other)
    del array
    assert torch.pool.stats().pending_bytes == SIZE


def test_a_held_free_serves_the_next_tensor(host, torch):
    def work():
        time.sleep(0.05)
        for _ in range(20):
            tensor = torch.empty(SIZE)
            torch.record_stream(tensor, torch.stream())
            torch.free(tensor)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert torch.pool.stats().peak_reserved_bytes == SIZE


def test_a_held_free_serves_cupy_though_pytorch_never_calls_again(connect):
    torch = connect(limit="8MiB")

    def work():
        time.sleep(0.05)
        tensor = torch.empty(6 * MiB)
        torch.record_stream(tensor, torch.stream())
        torch.free(tensor)
        return torch.pool.malloc(6 * MiB).mem.size

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(work).result() == 6 * MiB


def test_running_out_of_memory_throws_and_loses_nothing(host, connect):
    torch = connect(limit="8MiB")
    tensor = torch.full(6 * MiB, 5)
    with pytest.raises(RuntimeError, match=r"(?s)^CUDA out of memory\..*4,194,304 bytes.*Try"):
        torch.empty(SIZE)
    with pytest.raises(RuntimeError, match="CUDA out of memory"):
        torch.empty(2**64 - 1)
    host.expect(tensor, 6 * MiB, 5)
    torch.free(tensor)
    torch.free(torch.empty(SIZE))
    assert (host.mismatches(), torch.pool.used_bytes()) == (0, 0)


def test_the_callback_can_free_tensors_and_its_error_is_reported(connect):
    def spill(size):
        torch.free(tensors.pop())

    torch = connect(limit="8MiB", on_out_of_memory=spill)
    tensors = [torch.empty(6 * MiB)]
    assert torch.empty(6 * MiB)
    with pytest.raises(RuntimeError, match="IndexError: pop from empty list"):
        torch.empty(6 * MiB)


def test_an_interrupt_is_not_lost(connect):
    def interrupt(size):
        raise KeyboardInterrupt

    torch = connect(limit="2MiB", on_out_of_memory=interrupt)
    with pytest.raises(KeyboardInterrupt):
        torch.empty(SIZE)


def test_the_memory_fraction_is_the_limit(torch):
    torch.set_per_process_memory_fraction(0.25)
    assert torch.pool.get_limit() == 20 << 30
    with pytest.raises(RuntimeError, match="device must be from 0 to 0"):
        torch.set_per_process_memory_fraction(0.5, device=3)


@pytest.mark.growth("chunks")
def test_call_sites_are_recorded(torch):
    torch.free(torch.empty(SIZE))
    with torch.pool.record_events(call_sites=True):
        tensor = torch.empty(SIZE)
        (block,) = [each for each in torch.pool.snapshot().blocks if each.address == tensor]
    assert "test_call_sites_are_recorded" in [frame.name for frame in block.frames]


def test_each_device_keeps_its_own(library, growth):
    rig = HostRig(SimulatedBackend(device_count=2))
    torch = pluggable.Torch(library, rig, rig.pool(growth=growth))
    for device in (0, 1, 0, 1):
        with rig.backend.devices[device].made_current():
            torch.free(torch.empty(SIZE))
            tensor = torch.empty(SIZE)
        assert torch.pool.stats(device).allocated_bytes == SIZE
        torch.free(tensor)
    for peer in (torch.stream(0), rig.current_stream()):
        with rig.backend.devices[1].made_current():
            tensor = torch.empty(SIZE)
        with peer:
            rig.stall()
        torch.record_stream(tensor, peer)
        torch.free(tensor)
        assert torch.pool.stats(1).pending_bytes == SIZE
        peer.synchronize()
        assert torch.pool.stats(1).pending_bytes == 0


@pytest.mark.parametrize("keep_graph", [False, True])
@pytest.mark.parametrize("end", ["drop", "reset", "unseen reset"])
def test_a_graph_stays_frozen_until_its_last_launch_ends(host, torch, keep_graph, end):
    x, graph = torch.full(SIZE, 1), torch.cuda.CUDAGraph(keep_graph)
    with torch.stream():
        graph.capture_begin()
        host.expect(x, SIZE, 1)
        graph.capture_end()
    torch.free(x)
    host.current_stream().synchronize()
    graph.raw_cuda_graph_exec().launch(other := torch.stream())
    if end != "drop":
        (graph.reset.__wrapped__ if end == "unseen reset" else type(graph).reset)(graph)
    del graph
    torch.free(torch.full(SIZE, 2))
    host.current_stream().synchronize()
    other.synchronize()
    assert host.mismatches() == 0
    torch.empty_cache()
    assert torch.pool.total_bytes() == 0


def test_a_graph_freezes_its_temporaries_and_older_tensors(host, torch):
    x, graph = torch.full(SIZE, 1), torch.cuda.CUDAGraph()
    with torch.stream():
        torch.free(torch.empty(SIZE))
        graph.capture_begin()
        temporary, y = torch.empty(SIZE), torch.empty(SIZE)
        host.add(temporary, x, SIZE, 1)
        host.add(y, temporary, SIZE, 1)
        torch.free(temporary)
        graph.capture_end()
    torch.free(x)
    torch.empty_cache()
    bystanders = host.bystanders(torch.pool, SIZE)
    graph.replay()
    host.expect(y, SIZE, 3)
    assert host.all_hold(bystanders, SIZE, 7)
    assert (host.mismatches(), torch.pool.stats().frozen_bytes) == (0, 2 * SIZE)
    torch.free(y)
    del graph, bystanders
    torch.empty_cache()
    assert torch.pool.total_bytes() == 0


def test_a_capture_that_fails_leaks_nothing(host, torch):
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="default stream"):
        graph.capture_begin()
    with torch.stream() as stream:
        graph.capture_begin()
        torch.free(torch.full(SIZE, 1))
        with pytest.raises(RuntimeError, match="capturing"):
            stream.synchronize()
        with pytest.raises(RuntimeError, match="invalidated"):
            graph.capture_end()
    torch.free(torch.empty(SIZE))
    torch.empty_cache()
    assert torch.pool.total_bytes() == 0


def test_tensors_beside_a_capture_do_not_pile_up(host, torch):
    def work():
        for _ in range(20):
            torch.free(torch.empty(SIZE))

    def beside():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    work()
    host.captured(beside)
    assert torch.pool.stats().peak_reserved_bytes == SIZE


def test_hits_and_frees_need_no_gil(library, growth):
    source = """
    holding_the_gil = pluggable.load(sys.argv[1], ctypes.PyDLL)
    torch.free(torch.empty(100))
    print(holding_the_gil.churn(alloc, free, 4, 20_000, 4096))
    tensor = torch.empty(100)
    torch.record_stream(tensor, torch.stream())
    holding_the_gil.free_on_another_thread(free, tensor)
    print(pool.stats().allocs, pool.used_bytes())
    """
    assert run_python(PRELUDE + source, library, growth).split() == ["0", "80002", "0"]


def test_foreign_threads_churn_while_python_allocates_trims_and_forks(library, growth):
    source = """
    import warnings
    warnings.filterwarnings("ignore", ".*fork")
    calls, wrong = pluggable.load(sys.argv[1]), []
    threads = threading.Thread(
        target=lambda: wrong.extend(calls.churn(alloc, free, 3, *work) for work in
                                    [(2000, 3 * MiB), (100_000, 4096)])
    )
    sys.setswitchinterval(1e-4)
    threads.start()
    forks = 0
    while threads.is_alive():
        pool.malloc(MiB), pool.stats(), pool.trim(), pool.check()
        if (forks := forks + 1) % 10 == 0:
            tensor = torch.empty(100)
            if not (child := os.fork()):
                torch.free(tensor)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            torch.free(tensor)
    pool.check()
    print(*wrong, pool.used_bytes())
    """
    assert run_python(PRELUDE + source, library, growth).split() == ["0", "0", "0"]


def test_a_tensor_can_be_freed_after_python_has_exited(library, growth):
    source = """
    tensor = torch.empty(100)
    torch.record_stream(tensor, torch.stream())
    at_exit = ctypes.CDLL(None)["__cxa_atexit"]
    print(at_exit(ctypes.c_void_p(free), ctypes.c_void_p(tensor), None))
    """
    assert run_python(PRELUDE + source, library, growth) == "0\n"


@pytest.mark.filterwarnings("error")
def test_cupy_streams_stand_for_bare_handles(cp):
    from allocator.device.cuda.backend import CudaHandles

    wrap = CudaHandles().wrap
    assert [wrap(1, handle, lasting=False).ptr for handle in (0, 1, 2)] == [0, 0, 2]
    for lasting in (False, True):
        stream = wrap(1, 4096, lasting=lasting)
        # The backend queries only a `Stream`. Dropping either must leave the handle alone.
        assert (stream.ptr, stream.device_id) == (4096, 1)
        assert isinstance(stream, cp.cuda.Stream if lasting else cp.cuda.ExternalStream)


@pytest.mark.parametrize(
    ("changes", "pool", "error", "text"),
    [
        (None, None, ImportError, r"extra \[torch\]"),
        ({"version": SimpleNamespace(cuda=None)}, None, RuntimeError, "built without CUDA"),
        ({"cuda": SimpleNamespace(is_initialized=lambda: True)}, None, RuntimeError, "before"),
        ({}, "pool", TypeError, "pool must be an Allocator"),
        ({}, allocator.Allocator(backend="host"), ValueError, "host memory, which PyTorch"),
    ],
)
def test_a_mistake_is_named(monkeypatch, changes, pool, error, text):
    usual = {
        "__version__": "2.11",
        "_C": SimpleNamespace(_cuda_customAllocator=None),
        "version": SimpleNamespace(cuda="13.0"),
        "cuda": SimpleNamespace(is_initialized=lambda: False),
    }
    module = None if changes is None else SimpleNamespace(__spec__=None, **usual | changes)
    monkeypatch.setitem(sys.modules, "torch", module)
    with pytest.raises(error, match=text):
        allocator.install_torch(pool)
