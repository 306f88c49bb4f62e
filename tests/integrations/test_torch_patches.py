"""What is patched into PyTorch, over a stand-in for it on the host backend."""

import pickle
import sys
from types import SimpleNamespace

import pytest

import allocator
from allocator.integrations.torch.client import patch_allocator
from allocator.integrations.torch.graphs import GraphWatcher, patch_mem_pool
from allocator.integrations.torch.statistics import MemoryHistory, Statistics
from allocator.runtime import runtime_of
from tests import pluggable
from tests.rigs import KiB, MiB

SIZE = 4 * MiB


@pytest.fixture
def torch(connect):
    return connect()


def figures(current, peak, allocated, freed):
    return {"current": current, "peak": peak, "allocated": allocated, "freed": freed}


def test_statistics_count_tensors_and_arrays(torch):
    read, pool = torch._C._cuda_memoryStats, torch.pool
    assert read(0)["allocated_bytes"]["all"] == figures(0, 0, 0, 0)
    assert runtime_of(pool).open_caches() == []
    small, large = torch.empty(1000), torch.empty(SIZE)
    array = pool.malloc(2 * SIZE)
    torch.free(large)
    stats = read(0)
    assert stats == torch._C._accelerator_getDeviceStats(0)
    assert stats["allocated_bytes"] == {
        "all": figures(2 * SIZE + KiB, 3 * SIZE + KiB, 3 * SIZE + KiB, SIZE),
        "small_pool": figures(KiB, KiB, KiB, 0),
        "large_pool": figures(2 * SIZE, 3 * SIZE, 3 * SIZE, SIZE),
    }
    assert stats["allocation"]["all"] == stats["active"]["all"] == figures(2, 3, 3, 1)
    assert stats["requested_bytes"]["small_pool"]["current"] == 1000
    del array
    torch.empty_cache()
    ours, reserved = pool.stats(), read(0)["reserved_bytes"]["all"]
    assert (reserved["current"], reserved["peak"]) == (
        ours.reserved_bytes,
        ours.peak_reserved_bytes,
    )
    assert reserved["allocated"] - reserved["freed"] == ours.reserved_bytes
    assert read(0)["segment"]["all"]["current"] == ours.driver_allocs - ours.driver_frees
    torch._C._cuda_resetPeakMemoryStats(0)
    torch._C._cuda_resetAccumulatedMemoryStats(0)
    assert read(0)["allocated_bytes"]["all"] == figures(KiB, KiB, 0, 0)
    assert (read(0)["num_device_alloc"], pool.stats().peak_allocated_bytes) == (0, KiB)
    torch.free(small)
    with pytest.raises(RuntimeError, match="Invalid device"):
        read(1)


def test_statistics_begin_with_what_is_live_and_leave_out_the_host(library, host):
    pool = host.pool()
    with allocator.tagged("a"):
        kept, _ = pool.malloc(SIZE), pool.malloc(SIZE)
    del _
    read = pluggable.Torch(library, host, pool)._C._cuda_memoryStats
    assert read(0)["allocated_bytes"]["all"] == figures(SIZE, 2 * SIZE, SIZE, 0)
    pool.offload("a")
    assert [read(0)[f"{n}_bytes"]["all"]["current"] for n in ("allocated", "reserved")] == [0, 0]
    assert kept.ptr


@pytest.mark.growth("chunks")
def test_the_fraction_comes_back_as_it_was_set(torch):
    assert torch._C._cuda_getMemoryFraction(0) == 1.0
    torch.set_per_process_memory_fraction(0.37)
    assert torch._C._cuda_getMemoryFraction(0) == 0.37


def actions(snapshot):
    return [each["action"] for each in snapshot["device_traces"][0] if "segm" not in each["action"]]


@pytest.mark.growth("chunks")
def test_history_goes_through_the_recorder(torch, tmp_path):
    record, snapshot = torch._C._cuda_record_memory_history, torch._C._cuda_memorySnapshot
    torch.free(torch.empty(SIZE))
    record("all", "all", "all", sys.maxsize, False, False, False, [])
    torch.free(torch.empty(SIZE))
    record("all", "all", "all", sys.maxsize, False, False, False, [])
    kept = torch.empty(SIZE)
    assert actions(snapshot(None)) == ["alloc", "free_requested", "free_completed", "alloc"]
    (tmp_path / "dump.pickle").write_bytes(pickle.dumps(snapshot(None)))
    (block,) = [b for b in allocator.load_snapshot(tmp_path / "dump.pickle").blocks if b.requested]
    assert (block.address, block.frames[1].filename) == (kept, __file__)
    record("all", "all", "all", sys.maxsize, True, False, False, ["free_requested"])
    torch.free(kept)
    assert actions(snapshot(None)) == ["free_completed"]
    record(None, "all", "all", sys.maxsize, False, False, False, [])
    assert (actions(snapshot(None)), torch._C._cuda_isHistoryEnabled()) == ([], False)
    with torch.pool.record_events() as own:
        torch._C._cuda_record_memory_history_legacy(True, True, 1, False, False, False)
        torch.empty(SIZE)
        record(None, None, "all", 1, False)
        assert (own.active, actions(snapshot(None))) == (True, ["alloc"])


@pytest.mark.growth("chunks")
def test_max_entries_bounds_the_history(torch):
    torch._C._cuda_record_memory_history("all", "all", "all", 4, False, False, False, [])
    for _ in range(5):
        torch.free(torch.empty(SIZE))
    expected = ["free_completed", "alloc", "free_requested", "free_completed"]
    assert actions(torch._C._cuda_memorySnapshot(None)) == expected


@pytest.mark.growth("chunks")
def test_an_observer_hears_of_running_out(connect):
    torch, heard = connect(limit=SIZE), []
    torch._C._cuda_attach_out_of_memory_observer(lambda *arguments: heard.append(arguments[:3]))
    with pytest.raises(RuntimeError, match="CUDA out of memory"):
        torch.empty(2 * SIZE)
    assert (heard, torch._C._cuda_memoryStats(0)["num_ooms"]) == ([(0, 2 * SIZE, SIZE)], 1)


def captured(host, torch, x, amount, pool=None, *, by_accelerator=False, stream=None):
    """A graph that computes x + 3 * amount by way of large temporaries, and its output."""
    graph = torch.accelerator.Graph(pool) if by_accelerator else torch.cuda.CUDAGraph()
    with stream or torch.stream():
        graph.capture_begin() if by_accelerator else graph.capture_begin(pool=pool)
        first, second, y = torch.empty(8 * SIZE), torch.empty(8 * SIZE), torch.empty(SIZE)
        for target, source in ((first, x), (second, first), (y, second)):
            host.add(target, source, SIZE, amount)
        torch.free(first), torch.free(second)
        graph.capture_end()
    return graph, y


@pytest.mark.parametrize("how", ["handle", "first graph", "accelerator"])
def test_graphs_in_a_pool_share_scratch_in_any_order_and_on_any_streams(host, torch, how):
    x, options = torch.full(SIZE, 0), {"by_accelerator": how == "accelerator"}
    options["stream"] = torch.stream()
    host.synchronize()
    pool = torch.cuda.graph_pool_handle() if how == "handle" else None
    graphs = [captured(host, torch, x, 1, pool, **options)]
    graphs += [captured(host, torch, x, n, graphs[0][0].pool(), **options) for n in (2, 3, 4)]
    assert torch.pool.stats().frozen_bytes <= 18 * SIZE
    for graph, _ in reversed(graphs):
        with torch.stream():
            graph.replay()
    host.synchronize()
    for number, (_, y) in enumerate(graphs, 1):
        host.expect(y, SIZE, 3 * number)
    assert host.mismatches() == 0
    for graph, y in graphs:
        graph.reset()
        torch.free(y)
    torch.free(x)
    torch.empty_cache()
    assert torch.pool.total_bytes() == 0


def passing(host, torch, x, amount, pool, stream):
    """Two graphs that compute x + amount by way of a dropped tensor, and their output."""
    make, read = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with stream:
        make.capture_begin(pool=pool)
        host.add(hidden := torch.empty(8 * SIZE), x, SIZE, amount)
        make.capture_end()
        read.capture_begin(pool=pool)
        host.add(y := torch.empty(SIZE), hidden, SIZE, 0)
        torch.free(hidden)
        read.capture_end()
    return make, read, y


@pytest.mark.parametrize(
    "unless", [None, "on several streams", "a handle is taken", "it is taken early"]
)
def test_a_pool_shares_what_passes_between_its_graphs(host, torch, unless):
    x, pool = torch.full(SIZE, 0), torch.cuda.graph_pool_handle()
    streams = [torch.stream() for _ in range(3)]
    host.synchronize()
    steps = []
    for amount in (1, 2, 3):
        stream = streams[amount - 1 if unless == "on several streams" else 0]
        steps.append(passing(host, torch, x, amount, pool, stream))
        if unless == "it is taken early":
            steps[0][0].raw_cuda_graph_exec()
    for make, read, _ in steps[::-1]:
        if unless in ("a handle is taken", "it is taken early"):
            make.raw_cuda_graph_exec().launch(host.current_stream())
        else:
            make.replay()
        read.replay()
    assert torch.pool.stats().frozen_bytes == (24 if unless else 8) * SIZE
    if unless:
        steps[2][1].replay()
    else:
        with pytest.raises(RuntimeError, match="has overwritten"):
            steps[2][1].replay()
    for amount, (*_, y) in enumerate(steps, 1):
        host.expect(y, SIZE, amount)
    assert host.mismatches() == 0
    torch.pool.set_limit(torch.pool.total_bytes())
    with pytest.raises(RuntimeError, match="out of memory") as caught:
        torch.empty(64 * SIZE)
    assert ("on one stream" in str(caught.value)) == (unless == "on several streams")
    assert "pool id" not in str(caught.value)


def test_a_replay_follows_the_last_one_in_its_pool(host, torch):
    x = torch.full(SIZE, 0)
    first, y = captured(host, torch, x, 1)
    second, z = captured(host, torch, y, 1, first.pool())
    host.synchronize()
    for graph in (first, second):
        with torch.stream() as stream:
            graph.replay()
    stream.synchronize()
    host.expect(z, SIZE, 6)
    assert host.mismatches() == 0


def test_an_output_that_is_held_by_its_address_survives_a_request_that_finds_no_room(host, connect):
    torch = connect(limit=24 * SIZE)
    graph, x = torch.cuda.CUDAGraph(), torch.full(SIZE, 0)
    with torch.stream():
        graph.capture_begin()
        host.add(y := torch.empty(16 * SIZE), x, SIZE, 3)
        torch.free(y)
        graph.capture_end()
    graph.replay()
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.empty(16 * SIZE)
    host.expect(y, SIZE, 3)
    for move in (torch.pool.offload, torch.pool.restore):
        move()
        host.expect(y, SIZE, 3)
    graph.raw_cuda_graph_exec().launch(host.current_stream())
    assert host.mismatches() == 0
    graph.reset()
    assert torch.empty(16 * SIZE)


def test_a_capture_that_is_ended_unseen_does_not_hold_up_frees(host, torch):
    graph = torch.cuda.CUDAGraph()
    with torch.stream() as stream:
        graph.capture_begin()
        kept = torch.empty(8 * SIZE)
        unseen = type(stream).end_capture.__wrapped__(stream)
    with pytest.warns(RuntimeWarning, match="could not be scanned"):
        torch.pool.trim()
    torch.free(torch.empty(SIZE))
    assert torch.pool.stats().pending_bytes == 0
    del unseen
    host.fill(kept, SIZE, 1)


@pytest.mark.parametrize(
    ("patch", "lost"),
    [
        (lambda torch: Statistics(SimpleNamespace(open_caches=list)).patch(torch), "pool.stats"),
        (lambda torch: MemoryHistory(None, torch, None).patch(torch), "pool.record_events"),
        (lambda torch: GraphWatcher(None).patch(torch), "freeze only what they allocate"),
        (patch_mem_pool, "making one raises"),
        (patch_allocator, "cudnn.benchmark raises"),
    ],
)
def test_a_patch_that_does_not_fit_says_what_is_lost_and_changes_nothing(library, patch, lost):
    class Changed:
        def __init__(self, other):
            pass

        def capture_begin(self, other):
            pass

    cuda = SimpleNamespace(CUDAGraph=Changed, MemPool=Changed, memory=None)
    private = SimpleNamespace(__file__=library, _cuda_memoryStats=print)
    before = dict(vars(Changed)), dict(vars(private))
    with pytest.warns(RuntimeWarning, match=f"does not fit this version of PyTorch.*{lost}"):
        patch(SimpleNamespace(_C=private, cuda=cuda, accelerator=None, observers=[]))
    assert (dict(vars(Changed)), vars(private)) == before
