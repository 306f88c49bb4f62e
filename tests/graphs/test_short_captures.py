"""What keeps a capture cheap, and the cases in which each shortcut must not be taken."""

import ctypes
from collections import Counter
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import allocator
from allocator.cupy_patches.streams import unwrapped
from allocator.device.simulator.backend import SimulatedBackend
from allocator.graphs.memory import GraphMemory
from allocator.runtime import runtime_of
from tests.rigs import HostRig, KiB, MiB, cache_of, placement, run_python, table_of

SIZE, LARGE = 256 * KiB, 8 * MiB
WAYS = pytest.mark.parametrize("how", ["begin_capture", "capture", "pool"])


@pytest.fixture
def pool(rig, cp):
    """An allocator with clean memory to spare, so that a capture's first request can be a hit."""
    pool = rig.current_pool()
    blocks = [pool.malloc(SIZE) for _ in range(16)]
    del blocks
    cache_of(pool).streams.clean()
    return pool


@pytest.fixture
def slow_requests(monkeypatch):
    """The sizes that capturing streams have asked Python for."""
    sizes, allocate = [], GraphMemory.allocate

    def noted(self, requested, stream_id, repeats):
        if stream_id is None:
            sizes.append(requested)
        return allocate(self, requested, stream_id, repeats)

    monkeypatch.setattr(GraphMemory, "allocate", noted)
    return sizes


@contextmanager
def captured(how, stream):
    """Yields a list, which holds the graph once the block has ended."""
    graphs = []
    if how == "begin_capture":
        with stream:
            stream.begin_capture()
            yield graphs
            graphs.append(stream.end_capture())
    else:
        pool_id = allocator.new_pool_id() if how == "pool" else None
        with allocator.capture(pool_id, stream=stream) as graph:
            yield graphs
        graphs.append(graph)
        del graph


# Hits on a capturing stream


@WAYS
@pytest.mark.parametrize("size", [SIZE, LARGE])
def test_a_simple_captures_hits_stay_on_the_fast_path(rig, pool, slow_requests, how, size):
    x = rig.filled(pool, size, 1)
    with captured(how, rig.new_stream()) as graphs:
        y = rig.chain(pool, x, size, 50)
    assert len(slow_requests) <= (0 if size == SIZE else 2)
    bystanders = rig.bystanders(pool, size)
    graphs[0].launch()
    assert rig.all_hold(bystanders, size, 7)
    assert rig.holds(y, size, 51)


def test_a_pools_hits_are_private_only_up_to_the_allowance(rig, pool):
    with allocator.capture(allocator.new_pool_id()) as graph:
        blocks = [pool.malloc(SIZE) for _ in range(12)]
        blocks.clear()
    assert (graph.private_bytes, graph.shared_bytes > 0) == (3 * SIZE, True)


def test_a_tagged_request_takes_no_untagged_block(rig, pool):
    with allocator.capture():
        freed = placement(pool, SIZE)
        with allocator.tagged("results"):
            tagged = pool.malloc(SIZE)
    assert tagged.ptr != freed
    assert pool.stats().by_tag["results"].allocated_bytes == SIZE


def test_a_persistent_request_takes_no_temporarys_block(rig, pool):
    with allocator.capture():
        freed = placement(pool, SIZE)
        with allocator.persistent():
            assert placement(pool, SIZE) != freed


def test_a_stream_that_joins_unseen_takes_no_block_of_the_first(rig, pool):
    side = rig.new_stream()
    with allocator.capture():
        main = rig.current_stream()
        unwrapped(side, "wait_event")(main.record())
        freed = rig.filled(pool, SIZE, 1).ptr
        with side:
            beside = rig.filled(pool, SIZE, 2)
        main.wait_event(side.record())
    assert beside.ptr != freed


def test_a_forked_capture_takes_the_slow_path(rig, pool, slow_requests):
    side = rig.new_stream()
    with allocator.capture():
        main, _before = rig.current_stream(), pool.malloc(512)
        side.wait_event(main.record())
        pool.malloc(SIZE)
        main.wait_event(side.record())
    assert slow_requests == [SIZE]


@pytest.mark.filterwarnings("ignore:A graph could not be scanned")
def test_a_capture_that_follows_unseen_takes_no_block_of_the_last(rig, pool):
    with rig.new_stream() as stream:
        stream.begin_capture()
        freed = rig.filled(pool, SIZE, 1).ptr
        _first = unwrapped(stream, "end_capture")()
        unwrapped(stream, "begin_capture")()
        block = rig.filled(pool, SIZE, 2)
        _second = unwrapped(stream, "end_capture")()
    assert block.ptr != freed
    pool.stats()  # This notices that the first capture has ended.


def test_a_capture_that_another_library_began_freezes_its_inputs(rig, pool):
    older = [rig.filled(pool, SIZE, 1)]
    with rig.new_stream() as stream:
        unwrapped(stream, "begin_capture")()
        with pytest.warns(RuntimeWarning, match="another library began its capture"):
            y = rig.plus(pool, older[0], SIZE, 1)
        graph = unwrapped(stream, "end_capture")()
    older.clear()
    _bystanders = rig.bystanders(pool, SIZE)
    graph.launch()
    assert rig.holds(y, SIZE, 2)
    del graph, y
    rig.eventually(lambda: pool.stats().frozen_bytes == 0)


def test_ending_a_capture_that_followed_unseen_keeps_the_last_one_frozen(rig, pool):
    older = [rig.filled(pool, SIZE, 1)]
    with rig.new_stream() as stream:
        stream.begin_capture()
        y = rig.plus(pool, older.pop(), SIZE, 1)
        first = unwrapped(stream, "end_capture")()
        unwrapped(stream, "begin_capture")()
        with pytest.warns(RuntimeWarning, match="not ended by end_capture"):
            stream.end_capture()
    _bystanders = rig.bystanders(pool, SIZE)
    first.launch()
    assert rig.holds(y, SIZE, 2)


def test_a_capture_with_a_body_takes_the_slow_path(rig, xp, slow_requests):
    pool, x, flag = rig.pools[0], xp.asarray(np.ones(8, "f")), xp.asarray(np.array(True))
    branch = partial(allocator.cond, flag, lambda v: xp.add(v, v), lambda v: xp.add(v, 1), x)
    branch(), xp.add(x, 1)
    with allocator.capture():
        branch()
        placement(pool, SIZE)
        slow_requests.clear()
        placement(pool, SIZE)
    assert slow_requests == [SIZE]


def test_a_graphed_function_sees_each_of_its_blocks(rig, xp, slow_requests):
    def chain(v):
        for _ in range(20):
            v = xp.add(v, 1)
        return v

    fast, x = allocator.graphed(chain), xp.asarray(np.ones(8, "f"))
    results = [xp.asnumpy(fast(x))[0] for _ in range(4)]
    assert (results, fast.stats().captures) == ([21] * 4, 1)
    assert len(slow_requests) >= 20


def test_the_debug_mode_sees_each_block(rig, cp, slow_requests):
    pool = rig.current_pool(debug=True)
    with allocator.capture():
        for _ in range(5):
            placement(pool, SIZE)
    assert slow_requests == [SIZE] * 5


def test_a_recording_has_the_call_site_of_a_hit(rig, pool, slow_requests):
    with pool.record_events(call_sites=True), allocator.capture():
        block = pool.malloc(SIZE)
    blocks = [each for chunk in pool.snapshot().chunks for each in chunk.blocks]
    (found,) = [each for each in blocks if each.address == block.ptr]
    assert (found.site.filename, slow_requests) == (__file__, [])


# What a dead graph leaves


def short_life(rig, pool, how, stream):
    """Capture, launch and drop a graph, and return its temporary's address and its output."""
    with captured(how, stream) as graphs:
        temporary = rig.filled(pool, LARGE, 1)
        address, output = temporary.ptr, rig.plus(pool, temporary, 512, 1)
        del temporary
    graphs.pop().launch(stream)
    return address, output


def settle(rig, pool):
    rig.synchronize()
    assert rig.eventually(lambda: pool.stats().frozen_bytes == 0)


@pytest.mark.parametrize("how", ["begin_capture", "capture"])
def test_a_loop_of_captures_neither_grows_nor_waits(rig, pool, how):
    stream, costs = rig.new_stream(), set()
    for _ in range(20):
        _, output = short_life(rig, pool, how, stream)
        settle(rig, pool)
        assert rig.holds(output, 512, 2)
        costs.add((pool.stats().driver_calls, pool.stats().device_waits))
    assert len(costs) == 1


def test_a_graph_that_is_still_running_keeps_its_temporaries(rig, pool):
    stream = rig.new_stream()
    cache_of(pool).device.stock_streams()  # Otherwise the driver could wait to make a graph.
    with stream, rig.without_waiting():
        first, _ = short_life(rig, pool, "capture", stream)
        with allocator.capture(stream=stream):
            assert placement(pool, LARGE) != first


def test_temporaries_go_only_to_a_capture_on_their_own_stream(rig, pool):
    stream = rig.new_stream()
    first, _ = short_life(rig, pool, "capture", stream)
    settle(rig, pool)
    with allocator.capture(stream=rig.new_stream()):
        assert placement(pool, LARGE) != first


@pytest.mark.growth("chunks")
@pytest.mark.parametrize("used", [None, "as an output", "on a recorded stream", "in a pool"])
def test_a_block_that_other_work_may_use_is_not_reused_without_a_wait(rig, cp, used):
    size = 60 * KiB  # This is large here, but too small for a pool's scratch.
    pool, stream = rig.current_pool(small_threshold=KiB, chunk_size=0), rig.new_stream()
    pool_id = allocator.new_pool_id() if used == "in a pool" else None
    with allocator.capture(pool_id, stream=stream) as graph:
        blocks = [pool.malloc(size)]
        address = blocks[0].ptr
        if used == "on a recorded stream":
            pool.record_stream(blocks[0], rig.new_stream())
        if used != "as an output":
            blocks.clear()
    blocks.clear()
    graph.close()
    settle(rig, pool)
    with allocator.capture(stream=stream):
        is_reused = placement(pool, size) == address
    assert (is_reused, pool.stats().device_waits) == (used is None, 0)


@pytest.mark.growth("chunks")
def test_a_small_output_does_not_strand_a_large_temporarys_chunk(rig, cp):
    pool, stream = rig.current_pool(), rig.new_stream()
    with allocator.capture(stream=stream) as graph:
        placement(pool, 64 * MiB)
    graph.close()
    with allocator.capture(stream=stream) as graph:
        _output = pool.malloc(2 * MiB)
    pool.trim()
    assert pool.total_bytes() < 64 * MiB


def test_dead_graphs_do_not_keep_an_arena_each(host, cp):
    pool = host.current_pool()
    for _ in range(50):
        with allocator.capture() as graph:
            _output = host.chain(pool, pool.malloc(512), 512)
        graph.close()
        pool.stats()
    assert len(cache_of(pool).heap.free_arenas()) < 6


@pytest.mark.parametrize("launches", [0, 2])
def test_a_graph_whose_streams_are_idle_needs_no_fence(rig, pool, launches):
    with allocator.capture() as graph:
        rig.filled(pool, SIZE, 1)
    for _ in range(launches):
        graph.launch(rig.new_stream())
    rig.synchronize()
    with mock.patch.object(runtime_of(pool).backend.captures, "after_launches") as after_launches:
        graph.close()
    assert (after_launches.call_count, pool.used_bytes()) == (0, 0)


@pytest.mark.parametrize("remembered", [16, 1])
def test_one_busy_stream_among_idle_ones_keeps_a_graph_frozen(rig, pool, monkeypatch, remembered):
    monkeypatch.setattr("allocator.graphs.rebind._MOST_REMEMBERED", remembered)
    with allocator.capture() as graph:
        rig.filled(pool, SIZE, 1)
    graph.launch(idle := rig.new_stream())
    idle.synchronize()
    with rig.new_stream(), rig.without_waiting():
        graph.launch()
        graph.close()
        assert pool.used_bytes() == SIZE


def test_a_null_stream_that_names_another_device_does_not_speak_for_a_graph(cp):
    rig = HostRig(SimulatedBackend(device_count=2))
    pool, null_stream = rig.current_pool(), rig.current_stream()
    with rig.backend.devices[1].made_current():
        with allocator.capture() as graph:
            rig.filled(pool, SIZE, 1)
        graph.launch(null_stream)
        graph.close()
        assert pool.used_bytes() == SIZE
        rig.synchronize()
        assert pool.used_bytes() == 0


def test_each_graph_on_a_known_stream_protects_what_it_was_rebound_from(rig, xp):
    pool, stream = rig.pools[0], rig.new_stream()
    for _ in range(2):
        old, new, total = (xp.asarray(np.full(SIZE // 4, each, "f")) for each in (1, 10, 0))
        xp.add(new, new)
        with allocator.capture() as graph:
            rig.stall()
            xp.add(total, old, out=total)
        rig.synchronize()
        graph.launch(stream)
        graph.rebind(old, new)
        del old
        assert pool.stats().pending_bytes == SIZE
        rig.synchronize()


# The number of calls


COUNT_CALLS = """
    import sys
    from tests.graphs.test_short_captures import captured
    from tests.rigs import HostRig

    pool, stream = (host := HostRig()).current_pool(), host.new_stream()
    x, calls = host.filled(pool, 512, 1), []
    for _ in range(3):
        calls.clear()
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_globals))
        with captured(sys.argv[1], stream) as graphs:
            y = host.chain(pool, x, 512, 2)
        graphs.pop().launch(stream)
        stream.synchronize()
        sys.setprofile(None)
    names = [each["__name__"] for each in calls]
    print(sum(name.startswith("allocator.") and "simulator" not in name for name in names))
"""


@pytest.mark.parametrize(("how", "most"), [("begin_capture", 120), ("capture", 160)])
def test_a_short_life_makes_few_python_calls(cp, how, most):
    """Each allocator that is alive enters every capture, so this needs a process of its own."""
    assert int(run_python(COUNT_CALLS, how)) <= most


# The flag of CuPy's graph, over a driver that only counts references


class CountingDriver:
    """Keeps the references to one user object by their owners, and destroys it after the last."""

    HANDLE, CALLER = 77, "caller"

    def __init__(self):
        self.references = Counter()
        word, count = ctypes.c_size_t, ctypes.c_uint
        signatures = {
            "cuUserObjectCreate": (self._create, ctypes.POINTER(word), word, word, count, count),
            "cuUserObjectRetain": (lambda _, n: self._add(self.CALLER, n), word, count),
            "cuUserObjectRelease": (lambda _, n: self._add(self.CALLER, -n), word, count),
            "cuGraphRetainUserObject": (self._give, word, word, count, count),
            "cuGraphReleaseUserObject": (lambda g, _, n: self._add(g, -n), word, word, count),
        }
        self._functions = {
            name: ctypes.CFUNCTYPE(ctypes.c_int, *types)(function)
            for name, (function, *types) in signatures.items()
        }
        self.table = table_of(
            **{name: ctypes.cast(f, ctypes.c_void_p).value for name, f in self._functions.items()}
        )

    def _create(self, handle, argument, destructor, count, _flags):
        handle[0] = self.HANDLE
        self._destroy = lambda: ctypes.CFUNCTYPE(None, ctypes.c_size_t)(destructor)(argument)
        return self._add(self.CALLER, count)

    def _give(self, graph, _user_object, count, is_moved):
        return self._add(graph, count) or self._add(self.CALLER, -count if is_moved else 0)

    def _add(self, owner, count):
        self.references[owner] += count
        if not self.references.total():
            self._destroy()
        return 0


@pytest.mark.parametrize("outcome", ["ended", "left open", "failed"])
def test_only_cupys_executable_goes_without_the_flag(cp, outcome):
    from allocator.device.cuda._driver import GraphEnds
    from allocator.device.cuda.capture_api import CudaCaptureApi

    driver, api, graph = CountingDriver(), CudaCaptureApi.__new__(CudaCaptureApi), 5
    api._ends, api.open_graph = GraphEnds(driver.table), mock.Mock(return_value=graph)
    flag = api.attach_flag(graph)
    assert +driver.references == {graph: 1}

    def end_capture():
        assert (driver.references[graph], flag.is_set) == (0, False)
        api.open_graph.return_value = graph if outcome == "left open" else None
        if outcome != "ended":
            raise RuntimeError(outcome)
        return SimpleNamespace(graph=graph)

    if outcome == "ended":
        assert api.end_without_flag(None, flag, end_capture).graph == graph
    else:
        with pytest.raises(RuntimeError, match=outcome):
            api.end_without_flag(None, flag, end_capture)
    is_gone = outcome == "failed"
    assert (+driver.references, flag.is_set) == ({} if is_gone else {graph: 1}, is_gone)
