"""Guarantee 2: what a graph can touch is frozen, under a stream's own capture methods."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import allocator
from allocator.cupy_patches.streams import unwrapped
from allocator.graphs.record import GraphRecord
from tests.rigs import KiB, MiB, placement

SIZE = 256 * KiB


def frozen(pool):
    return pool.stats().frozen_bytes


def test_a_replay_spares_bystanders_and_survives_a_trim(rig):
    pool = rig.pool()
    x = rig.filled(pool, SIZE, 1)
    graph, y = rig.captured(lambda: rig.chain(pool, x, SIZE))
    pool.trim()
    bystanders = rig.bystanders(pool, SIZE)
    graph.launch()
    assert rig.all_hold(bystanders, SIZE, 7)
    assert rig.holds(y, SIZE, 4)
    assert pool.stats().frozen_bytes_by_pool == {None: frozen(pool)} == {None: SIZE}


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("dropped", ["during", "after"])
def test_reading_the_nodes_is_what_protects_an_older_array(rig, watch, dropped):
    pool = rig.pool(watch_captures=watch)
    older, y = [rig.filled(pool, SIZE, 1)], pool.malloc(SIZE)

    def body():
        rig.add(y.ptr, older[0].ptr + 512, SIZE - 512, 1)
        if dropped == "during":
            older.clear()

    graph, _ = rig.captured(body)
    older.clear()
    _bystanders = rig.bystanders(pool, SIZE)
    graph.launch()
    assert rig.holds(y, SIZE - 512, 2 if watch else 8)


def test_an_array_that_a_graph_only_writes_is_frozen(rig):
    pool = rig.pool()
    _before, target = pool.malloc(512), [pool.malloc(SIZE)]
    graph, _ = rig.captured(lambda: rig.fill(target.pop().ptr, SIZE, 1))
    bystanders = rig.bystanders(pool, SIZE)
    graph.launch()
    assert rig.all_hold(bystanders, SIZE, 7)


def test_reading_the_nodes_clears_what_the_graph_does_not_use(rig):
    pool = rig.pool()
    used, unused = pool.malloc(SIZE), [pool.malloc(SIZE)]

    def body():
        unused.clear()
        rig.fill(used.ptr, SIZE, 1)
        return pool.stats().pending_bytes

    _graph, withheld = rig.captured(body)
    stats = pool.stats()
    assert (withheld, stats.pending_bytes, stats.frozen_bytes) == (SIZE, 0, 0)


def test_memory_thaws_after_the_last_graph_and_the_last_launch(rig, no_gc):
    pool = rig.pool()
    x = [rig.filled(pool, SIZE, 1)]
    first, y = rig.captured(lambda: rig.chain(pool, x[0], SIZE))
    second, _ = rig.captured(lambda: rig.chain(pool, x.pop(), SIZE))
    del second, _
    rig.synchronize()
    assert frozen(pool) == 2 * SIZE
    first.launch()
    with rig.new_stream(), rig.without_waiting():
        for _ in range(100):
            first.launch()
        del first
        assert frozen(pool) == 2 * SIZE
    _others = [rig.filled(pool, SIZE, 7) for _ in range(8)]
    assert rig.holds(y, SIZE, 4)
    assert frozen(pool) == 0


def test_a_trim_waits_for_the_last_launch_of_a_dropped_graph(rig, no_gc):
    pool = rig.pool()
    graph = rig.captured(lambda: rig.fill(pool.malloc(SIZE).ptr, SIZE, 1))[0]
    rig.stall(200)
    graph.launch()
    del graph
    pool.trim()
    assert pool.total_bytes() == 0


def test_the_statistics_wait_a_moment_for_a_closed_graph(host, cp, monkeypatch):
    """On a GPU, the fence after a graph's launches comes a moment after their end."""
    pool, clock = host.current_pool(), mock.Mock(monotonic=lambda: 0)
    with allocator.capture() as graph:
        host.filled(pool, SIZE, 1)
    graph.launch()
    fence = mock.Mock(done=lambda: clock.sleep.called)
    monkeypatch.setattr("allocator.graphs.registry.time", clock)
    monkeypatch.setattr(host.backend.captures, "after_launches", lambda _: fence)
    graph.close()
    assert frozen(pool) == 0


@pytest.mark.parametrize("total", ["used_bytes", "free_bytes", "total_bytes"])
def test_the_totals_never_wait_for_a_dropped_graph(rig, cp, total):
    pool = rig.current_pool()
    with allocator.capture() as graph:
        rig.filled(pool, SIZE, 1)
    with rig.without_waiting(), mock.patch("time.sleep", side_effect=AssertionError):
        graph.launch()
        graph.close()
        getattr(pool, total)()
        assert pool.used_bytes() == SIZE
    assert rig.eventually(lambda: rig.synchronize() or pool.used_bytes() == 0)


def test_the_statistics_wait_only_once_for_a_graph_that_is_still_running(host, cp):
    pool = host.current_pool()
    with allocator.capture() as graph:
        host.filled(pool, SIZE, 1)
    graph.launch()
    graph.close()
    assert frozen(pool) == SIZE
    with mock.patch("time.sleep", side_effect=AssertionError):
        assert frozen(pool) == SIZE


@pytest.mark.filterwarnings("ignore:A graph could not be scanned")
def test_another_librarys_capture_is_over_once_its_graph_is_gone(host, monkeypatch):
    """That holds even if its stream cannot be queried, and no cache has polled since."""
    pool = host.pool()
    monkeypatch.setattr(host.backend.captures, "owns_handle", lambda _: False)
    with host.new_stream() as stream:
        unwrapped(stream, "begin_capture")()
        host.filled(pool, SIZE, 1)
        assert host.backend.captures.any_open()
        unwrapped(stream, "end_capture")()
    assert not host.backend.captures.any_open()


def test_a_dropped_allocator_needs_no_collection_while_a_fence_is_pending(host, cp, no_gc):
    pool, device = host.current_pool(), host.backend.devices[0]
    with allocator.capture(allocator.new_pool_id()) as graph:
        output = host.filled(pool, 4 * MiB, 1)
    graph.close()
    with host.new_stream() as side:
        host.stall()
    pool.record_stream(output, side)
    del output, graph
    assert pool.stats().pending_bytes
    side.synchronize()
    cp.cuda.set_allocator(None)
    del pool, host.pools[:]
    assert device.used == 0


def test_an_end_that_fails_leaves_the_capture_protected(host, monkeypatch):
    pool, stream = host.pool(), host.new_stream()
    with stream:
        stream.begin_capture()
        host.filled(pool, SIZE, 1)
    with monkeypatch.context() as patch:
        patch.setattr(stream.capture, "origin", None)
        with pytest.raises(RuntimeError, match="not begun on this stream"):
            stream.end_capture()
    assert frozen(pool) == SIZE
    graph = stream.end_capture()
    assert frozen(pool) == SIZE
    del graph
    assert frozen(pool) == 0


def test_forty_dropped_graphs_leave_nothing(rig):
    pool = rig.pool()
    x = rig.filled(pool, 8 * MiB, 1)
    baseline = pool.total_bytes()
    for _ in range(40):
        rig.captured(lambda: rig.chain(pool, x, 8 * MiB))[0].launch()
        rig.synchronize()
    assert pool.stats().peak_reserved_bytes < 16 * 8 * MiB
    pool.trim()
    assert pool.total_bytes() == baseline


def test_one_graphs_output_stays_frozen_for_the_next(rig):
    pool = rig.pool()
    x = rig.filled(pool, SIZE, 1)
    first, *middle = rig.captured(lambda: rig.chain(pool, x, SIZE))
    second, z = rig.captured(lambda: rig.chain(pool, middle.pop(), SIZE))
    first.launch()
    del first
    _bystanders = rig.bystanders(pool, SIZE)
    second.launch()
    assert rig.holds(z, SIZE, 7)


def test_temporaries_are_reused_along_one_stream(rig):
    pool = rig.pool()
    x = rig.filled(pool, SIZE, 1)
    graph, y = rig.captured(lambda: rig.chain(pool, x, SIZE, 100))
    graph.launch()
    assert rig.holds(y, SIZE, 101)
    assert frozen(pool) == SIZE


def test_a_capture_takes_no_block_that_queued_work_can_touch(rig):
    pool = rig.pool()
    with rig.new_stream() as stream:
        block = rig.filled(pool, SIZE, 1)
        rig.stall()
        rig.expect(block.ptr, SIZE, 1)
        del block
        stream.begin_capture()
        _output = rig.filled(pool, SIZE, 2)
        graph = stream.end_capture()
    with rig.new_stream() as other:
        graph.launch()
        other.synchronize()
    assert rig.mismatches() == 0


@pytest.mark.parametrize("recorded", [False, True])
def test_a_branch_keeps_what_it_reads_until_the_join(rig, recorded):
    pool, side = rig.pool(), rig.new_stream()
    y = pool.malloc(SIZE)

    def body():
        main = rig.current_stream()
        temporary = rig.filled(pool, SIZE, 1)
        address = temporary.ptr
        side.wait_event(main.record())
        with side:
            rig.stall()
            rig.add(y.ptr, address, SIZE, 1)
        if recorded:
            pool.record_stream(temporary, side)
        del temporary
        beside = rig.filled(pool, SIZE, 9)
        main.wait_event(side.record())
        after = rig.filled(pool, SIZE, 9)
        return beside.ptr == address, after.ptr == address

    graph, reused = rig.captured(body)
    graph.launch()
    assert rig.holds(y, SIZE, 2)
    assert reused == (False, not recorded)


def test_a_fork_that_cannot_be_read_reuses_nothing(rig):
    pool, side = rig.pool(), rig.new_stream()

    def body():
        main, temporary = rig.current_stream(), pool.malloc(SIZE)
        side.wait_event(main.record())
        with side:
            address = temporary.ptr
            rig.unreadable()
        del temporary
        later = [placement(pool, SIZE) for _ in range(3)]
        main.wait_event(side.record())
        return address in later

    with pytest.warns(RuntimeWarning, match="could not be scanned"):
        assert not rig.captured(body)[1]


def test_each_branch_reuses_its_own_temporaries(rig):
    pool, side = rig.pool(), rig.new_stream()
    x = rig.filled(pool, SIZE, 1)

    def body():
        main, a, b = rig.current_stream(), x, x
        side.wait_event(main.record())
        for _ in range(50):
            a = rig.plus(pool, a, SIZE, 1)
            with side:
                b = rig.plus(pool, b, SIZE, 2)
        main.wait_event(side.record())
        return a, b

    graph, (a, b) = rig.captured(body)
    graph.launch()
    assert rig.holds(a, SIZE, 51)
    assert rig.holds(b, SIZE, 101)
    assert frozen(pool) == 2 * SIZE


def test_eager_work_beside_a_capture_does_not_pile_up(rig):
    pool, stream = rig.pool(), rig.new_stream()

    def eagerly(function):
        def run():
            with stream:
                return function()

        return thread.submit(run).result()

    def body():
        addresses = eagerly(lambda: {placement(pool, SIZE) for _ in range(100)})
        eagerly(older.clear)
        eagerly(lambda: older.append(pool.malloc(SIZE)))
        older.clear()
        return len(addresses), pool.stats().pending_bytes

    with ThreadPoolExecutor(1) as thread:
        older = [eagerly(lambda: pool.malloc(SIZE))]
        assert rig.captured(body)[1] == (1, 2 * SIZE)


def test_two_open_captures_both_hold_a_freed_block(rig):
    pool, outer = rig.pool(), rig.new_stream()
    x, y = [rig.filled(pool, SIZE, 1)], pool.malloc(SIZE)
    with outer:
        outer.begin_capture()
        rig.add(y.ptr, x[0].ptr, SIZE, 1)
        rig.captured(x.clear)
        graph = outer.end_capture()
    _bystanders = rig.bystanders(pool, SIZE)
    graph.launch()
    assert rig.holds(y, SIZE, 2)


def test_arrays_of_an_earlier_allocator_are_frozen_too(rig):
    x, pool = [rig.filled(rig.pool(), 4 * MiB, 1)], rig.pool()
    rig.pools.pop(0)
    graph, y = rig.captured(lambda: rig.chain(pool, x.pop(), 4 * MiB))
    _bystanders = rig.bystanders(pool, 4 * MiB)
    graph.launch()
    assert rig.holds(y, 4 * MiB, 4)


@pytest.mark.filterwarnings("ignore:A graph could not be scanned")
def test_another_librarys_capture_freezes_what_it_allocates(rig):
    pool = rig.pool()
    x = rig.filled(pool, SIZE, 1)
    with rig.new_stream() as stream:
        unwrapped(stream, "begin_capture")()
        y = rig.chain(pool, x, SIZE, 10)
        graph = unwrapped(stream, "end_capture")()
    bystanders = rig.bystanders(pool, SIZE)
    graph.launch()
    assert rig.all_hold(bystanders, SIZE, 7)
    assert rig.holds(y, SIZE, 11)
    assert frozen(pool) == SIZE
    del graph
    assert rig.eventually(lambda: frozen(pool) == 0)


@pytest.mark.filterwarnings("ignore:A graph could not be scanned")
def test_another_librarys_capture_does_not_reuse_a_recorded_block(rig):
    pool, side = rig.pool(), rig.new_stream()
    with rig.new_stream() as stream:
        unwrapped(stream, "begin_capture")()
        block = rig.filled(pool, SIZE, 1)
        pool.record_stream(block, side)
        address = block.ptr
        del block
        later = placement(pool, SIZE)
        graph = unwrapped(stream, "end_capture")()
    assert later != address
    del graph
    assert rig.eventually(lambda: frozen(pool) == 0)


def test_misusing_the_capture_methods_raises_and_withholds_nothing(rig):
    pool, stream = rig.pool(), rig.new_stream()
    block = pool.malloc(SIZE)
    with pytest.raises(RuntimeError):
        stream.end_capture()
    with pytest.raises(TypeError):
        stream.begin_capture(no_such_option=1)
    stream.begin_capture()
    with pytest.raises(RuntimeError):
        stream.begin_capture()
    stream.end_capture()
    del block
    assert pool.used_bytes() == 0


@pytest.mark.parametrize("why", ["unreadable", "abandoned"])
def test_without_a_complete_reading_everything_live_is_frozen(rig, why):
    pool, stream = rig.pool(), rig.new_stream()
    unrelated = [pool.malloc(SIZE), pool.malloc(SIZE)]

    def capture():
        stream.begin_capture()
        if why == "unreadable":
            with stream:
                rig.unreadable()
        graph = (unwrapped(stream, "end_capture") if why == "abandoned" else stream.end_capture)()
        pool.stats()
        return graph

    with pytest.warns(RuntimeWarning, match="could not be scanned"):
        graphs = [capture()]
    graphs.append(capture())  # The warning is given once.
    later = pool.malloc(SIZE)
    del unrelated, later
    assert (frozen(pool), pool.stats().pending_bytes) == (2 * SIZE, 0)
    graphs.clear()
    assert rig.eventually(lambda: frozen(pool) == 0)


def test_an_invalidated_capture_leaks_nothing(rig):
    pool = rig.pool()
    older = [pool.malloc(SIZE)]

    def body():
        rig.chain(pool, older.pop(), SIZE)
        with pytest.raises(RuntimeError):
            rig.current_stream().synchronize()
        pool.malloc(SIZE)

    with pytest.raises(RuntimeError):
        rig.captured(body)
    pool.trim()
    assert pool.total_bytes() == 0


@pytest.mark.parametrize("mode", ["relaxed", "thread_local", "global"])
@pytest.mark.parametrize("pooled", [False, True])
def test_housekeeping_never_invalidates_a_capture(rig, cp, mode, pooled):
    pool, other = rig.current_pool(limit="64MiB"), rig.new_stream()
    pool_id = allocator.new_pool_id() if pooled else None
    x, recorded = rig.filled(pool, 4 * MiB, 1), [pool.malloc(MiB)]
    old = [rig.captured(lambda: rig.chain(pool, x, 4 * MiB))]
    with allocator.capture(pool_id) as old_graph:
        old.append(rig.chain(pool, x, 4 * MiB))
    with other:
        pool.malloc(30 * MiB)
    pool.record_stream(recorded[0], other)
    with allocator.capture(pool_id, mode=mode) as graph:
        old.clear()
        old_graph.close()
        recorded.clear()
        pool.malloc(36 * MiB)
        y = rig.chain(pool, x, 4 * MiB)
        pool.trim()
        with pytest.raises(allocator.OutOfMemoryError):
            pool.malloc(60 * MiB)
        pool.check()
    graph.launch()
    assert rig.holds(y, 4 * MiB, 4)


def test_a_stream_dropped_in_a_capture_is_not_queried_while_it_is_destroyed(host, monkeypatch):
    pool, api, queried = host.pool(), host.backend.captures, []

    class Dying(type(host.new_stream())):
        dead = False

        def __del__(self):
            self.dead = True
            pool.stats()  # As another thread may, while CuPy destroys the handle.

    pool.stats()
    stream = Dying(host.current_stream().device)
    stream.begin_capture()
    capture_of = api.capture_of
    monkeypatch.setattr(api, "capture_of", lambda s: queried.append(s.dead) or capture_of(s))
    with pytest.warns(RuntimeWarning, match="not ended by end_capture"):  # noqa: PT031
        del stream
        pool.stats()
    monkeypatch.undo()
    assert not any(queried)


@pytest.mark.parametrize("made", ["before", "meanwhile", "by a third thread"])
def test_only_what_a_thread_makes_beside_a_capture_is_freed_at_once(rig, cp, made):
    pool, stream = rig.current_pool(), rig.new_stream()

    def make():
        with stream:
            return pool.malloc(4096)

    with ThreadPoolExecutor(1) as other, ThreadPoolExecutor(1) as third:
        blocks = [other.submit(make).result()]
        with allocator.capture():
            if made != "before":
                blocks.append((other if made == "meanwhile" else third).submit(make).result())
            other.submit(lambda: blocks.pop() and None).result()
            assert pool.stats().pending_bytes == (0 if made == "meanwhile" else 4096)


@pytest.mark.parametrize("joined", [(), (0,), (1,), (0, 1)])
def test_a_join_frees_only_what_the_joined_branches_read(rig, joined):
    pool, sides = rig.pool(), [rig.new_stream(), rig.new_stream()]
    outputs = [pool.malloc(SIZE) for _ in sides]

    def body():
        main, sources = rig.current_stream(), [rig.filled(pool, SIZE, 1) for _ in sides]
        addresses = [source.ptr for source in sources]
        for side, output, address in zip(sides, outputs, addresses, strict=True):
            side.wait_event(main.record())
            with side:
                rig.stall()
                rig.add(output.ptr, address, SIZE, 1)
        for index in joined:
            main.wait_event(sides[index].record())
        rig.stall(1)
        sources.clear()
        later = [rig.filled(pool, SIZE, 9) for _ in range(3)]
        for side in sides:
            main.wait_event(side.record())
        return tuple(i for i in (0, 1) if addresses[i] in [block.ptr for block in later])

    graph, reused = rig.captured(body)
    graph.launch()
    assert rig.all_hold(outputs, SIZE, 2)
    assert reused == joined


@pytest.mark.parametrize("is_pooled", [False, True])
def test_end_capture_inside_a_with_block_is_refused(rig, cp, is_pooled):
    """Nothing would keep the memory of the graph that it returned."""
    pool = rig.current_pool()
    x = rig.filled(pool, SIZE, 1)
    with allocator.capture(allocator.new_pool_id() if is_pooled else None) as graph:
        y = rig.chain(pool, x, SIZE)
        with pytest.raises(RuntimeError, match="ends by itself"):
            rig.current_stream().end_capture()
    graph.launch()
    assert rig.holds(y, SIZE, 4)


def test_a_failure_to_add_the_last_nodes_ends_the_capture(rig, cp):
    pool, stream = rig.current_pool(), rig.new_stream()
    failing = mock.patch.object(GraphRecord, "add_last_nodes", side_effect=MemoryError)
    with failing, pytest.raises(MemoryError), allocator.capture(stream=stream):
        pool.malloc(SIZE)
    assert frozen(pool) == 0
    with allocator.capture(stream=stream):
        pass


def test_a_warning_about_a_graph_names_the_programs_line(rig, cp):
    rig.current_pool()
    with pytest.warns(RuntimeWarning, match="could not be scanned") as caught, allocator.capture():
        rig.unreadable()
    assert [each.filename for each in caught] == [__file__]
