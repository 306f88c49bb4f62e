"""`offload` and `restore`, and the lending of idle scratch."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import allocator
from allocator.cache import backing
from allocator.device.simulator.backend import SimulatedBackend
from tests.interrupts import Interrupter
from tests.rigs import HostRig, KiB, MiB, cache_of

SIZE = 8 * MiB


@pytest.fixture
def pool(rig, cp):
    return rig.current_pool()


def tagged(rig, pool, tag, value, size=SIZE):
    with allocator.tagged(tag):
        return rig.filled(pool, size, value)


def captured(rig, pool, x, pool_id=None, size=SIZE):
    """A graph, and the block in which it leaves x + 3."""
    with allocator.capture(pool_id) as graph:
        y = rig.chain(pool, x, size)
    return graph, y


def test_a_tag_leaves_and_returns_with_its_contents(rig, pool):
    with rig.new_stream():
        rig.stall()  # The fills are still queued.
        blocks = [tagged(rig, pool, "a", n + 1, size) for n, size in enumerate([100, MiB, SIZE])]
    other, plain = tagged(rig, pool, "b", 9), rig.filled(pool, SIZE, 9)
    before = pool.stats()

    assert pool.offload("a") == before.by_tag["a"].reserved_bytes == 10 * MiB
    stats = pool.stats()
    assert stats.host_bytes == stats.by_tag["a"].host_bytes == 10 * MiB
    assert stats.reserved_bytes == before.reserved_bytes - 10 * MiB
    assert stats.allocated_bytes == 2 * SIZE
    assert rig.holds(rig.plus(pool, blocks[2], SIZE, 1), SIZE, 4)
    assert pool.offload("a") == 0
    rig.fill(blocks[1].ptr, MiB, 7)

    assert (pool.restore("a"), pool.restore("a")) == (10 * MiB, 0)
    assert (pool.stats().host_bytes, pool.stats().allocated_bytes) == (0, before.allocated_bytes)
    assert all(map(rig.holds, blocks, [100, MiB, SIZE], [1, 7, 3]))
    assert rig.all_hold([other, plain], SIZE, 9)


def test_idle_pages_are_released_and_not_copied(rig, pool):
    kept = tagged(rig, pool, "a", 1)
    tagged(rig, pool, "a", 2, 4 * SIZE)
    assert pool.offload("a") == 5 * SIZE
    assert pool.stats().peak_host_bytes == kept.mem.size


@pytest.mark.parametrize("is_new", [False, True])
def test_new_arrays_of_an_offloaded_tag_are_on_the_host(rig, pool, is_new):
    pool.set_limit(SIZE)
    first = None if is_new else [tagged(rig, pool, "cold", 1, 100) for _ in range(2)]
    pool.offload("cold")
    blocks = [tagged(rig, pool, "cold", 2, size) for size in (100, 4 * SIZE)]
    assert (pool.stats().reserved_bytes, pool.stats().overflow_bytes) == (0, 0)
    assert rig.all_hold(blocks, 100, 2)
    del blocks, first
    assert pool.stats().host_bytes == 0
    pool.restore("cold")
    assert tagged(rig, pool, "cold", 1).ptr
    assert pool.stats().reserved_bytes == SIZE


def test_with_no_tag_all_that_can_move_does(rig, pool):
    x, small, mine = rig.filled(pool, SIZE, 1), rig.filled(pool, 100, 5), tagged(rig, pool, "a", 6)
    pool_id = allocator.new_pool_id()
    graphs = [captured(rig, pool, x, each) for each in (None, pool_id, pool_id)]
    pool.malloc(5 * SIZE)
    before = pool.total_bytes()
    freed = pool.offload()
    assert pool.total_bytes() == before - freed
    assert not any(chunk.paged for chunk in pool.snapshot().chunks)
    assert rig.growth == "chunks" or pool.total_bytes() == 0

    for value in (1, 11):
        for graph, _ in graphs:
            graph.launch()
        assert rig.all_hold([y for _, y in graphs], SIZE, value + 3)
        assert rig.holds(small, 100, 5)
        assert rig.holds(mine, SIZE, 6)
        allocated = pool.stats().allocated_bytes
        new = pool.malloc(512)
        assert pool.stats().allocated_bytes == allocated + new.mem.size
        del new
        pool.restore()
        rig.fill(x.ptr, SIZE, 11)
    assert pool.stats().host_bytes == 0


@pytest.mark.growth("virtual")
def test_pages_that_have_moved_between_addresses_can_leave(rig, cp):
    pool, blocks = rig.current_pool(release="before_growth"), []
    for number in range(1, 8):
        blocks = [*blocks[-1:], rig.filled(pool, number * SIZE, number)]
    assert pool.stats().page_moves
    pool.offload()
    pool.restore()
    assert all(map(rig.holds, blocks, [6 * SIZE, 7 * SIZE], [6, 7]))
    blocks.clear()
    calls = pool.stats().driver_allocs
    assert pool.malloc(7 * SIZE).ptr
    assert pool.stats().driver_allocs == calls


def test_with_too_little_room_a_restore_loses_nothing(rig, pool):
    pool.set_limit(3 * SIZE)
    blocks = [tagged(rig, pool, "a", 1) for _ in range(2)]
    pool.offload("a")
    filler = pool.malloc(2 * SIZE)
    with pytest.raises(allocator.OutOfMemoryError, match="nothing is lost") as caught:
        pool.restore("a")
    assert "overflow" not in str(caught.value)
    assert pool.stats().host_bytes == 2 * SIZE
    assert rig.all_hold(blocks, SIZE, 1)
    del filler  # The idle chunk is released to make room.
    assert pool.restore("a") == 2 * SIZE
    assert rig.all_hold(blocks, SIZE, 1)


def test_a_host_with_too_little_room_refuses():
    rig = HostRig(SimulatedBackend(host_capacity=SIZE))
    block = tagged(rig, pool := rig.pool(), "a", 1)
    with pytest.raises(allocator.OutOfMemoryError, match="needs that much on the host"):
        pool.offload("a")
    assert (pool.stats().host_bytes, rig.holds(block, SIZE, 1)) == (0, True)
    pool.offload("b")
    with pytest.raises(allocator.OutOfMemoryError, match="'b' is offloaded"):
        tagged(rig, pool, "b", 1)


def test_every_device_is_covered():
    rig, blocks = HostRig(SimulatedBackend(device_count=2)), []
    pool = rig.pool()
    for device in range(2):
        with rig.backend.devices[device].made_current():
            blocks.append(tagged(rig, pool, "a", 1))
    assert pool.offload("a") == pool.restore("a") == 2 * SIZE


@pytest.mark.parametrize("action", ["offload", "restore"])
def test_they_are_refused_during_a_capture(rig, xp, action):
    call, x = getattr(pool := rig.pools[0], action), xp.asarray(np.ones(4))
    with allocator.capture() as graph:
        y = xp.add(x, x)
        with pytest.raises(RuntimeError, match="during a capture"):
            call()
        with pytest.raises(RuntimeError, match="during a capture"), ThreadPoolExecutor() as other:
            other.submit(call).result()
    with pytest.raises(RuntimeError, match="during a capture"):
        rig.captured(call)
    with pytest.raises(RuntimeError, match="inside a graphed function"):
        allocator.graphed(call)()
    graph.launch()
    assert (xp.asnumpy(y) == 2).all()
    assert pool.stats().peak_host_bytes == 0


@pytest.mark.parametrize("how", ["graph", "pooled graph", "function", "scan"])
def test_other_threads_launches_are_held_back(rig, xp, how):
    """Without that, one would fault between an unmap and a map, or its write would be lost."""
    pool, stop, count = rig.pools[0], threading.Event(), 0
    with allocator.tagged("a"):
        x = xp.asarray(np.zeros(MiB // 4, "i"))
    rig.synchronize()

    def step(*_):
        xp.add(x, np.int32(1), out=x)
        return None, None

    if "graph" in how:
        with allocator.capture(allocator.new_pool_id() if "pooled" in how else None) as graph:
            step()
    launch = {
        "function": allocator.graphed(step),
        "scan": lambda: allocator.scan(step, None, length=1),
    }
    launch = launch.get(how) or graph.launch

    def keep_launching():
        nonlocal count
        with rig.new_stream() as stream:
            while not stop.is_set():
                launch()
                stream.synchronize() if rig.name == "cuda" and count % 16 == 0 else time.sleep(0)
                count += 1

    if rig.name == "host":  # Queued work runs between a page's copy and its exchange.
        finish = (pages := rig.backend.devices[0].pages).finish_copies
        pages.finish_copies = lambda: (finish(), time.sleep(0.003), rig.synchronize())
    with ThreadPoolExecutor(1) as other:
        running = other.submit(keep_launching)
        try:
            assert rig.eventually(lambda: count > 5)
            for _ in range(5):
                assert pool.offload("a") == pool.restore("a") == 2 * MiB
        finally:
            stop.set()
        running.result()
    rig.synchronize()
    assert (xp.asnumpy(x) == count).all()


def test_a_held_back_launch_that_another_is_waiting_for_is_let_through(host, cp):
    pool, inside = host.current_pool(), threading.Event()
    graph, _ = captured(host, pool, host.filled(pool, SIZE, 1))

    def waits_for_a_helper():
        inside.set()
        time.sleep(0.02)
        threads.submit(graph.launch).result(timeout=8)

    with ThreadPoolExecutor(2) as threads:
        running = threads.submit(allocator.graphed(waits_for_a_helper))
        inside.wait()
        pool.offload("a")
        assert running.result() is None


@pytest.mark.parametrize("action", ["offload", "restore"])
def test_an_interrupt_at_any_line_leaves_every_array_whole(rig, pool, monkeypatch, action):
    monkeypatch.setattr(backing, "_GROUP_BYTES", 4 * MiB)
    blocks, interrupter = [tagged(rig, pool, "a", 1, 3 * MiB) for _ in range(4)], Interrupter()
    graph, y = captured(rig, pool, blocks[0], size=3 * MiB)
    stopped_part_way = False
    while True:
        pool.restore() if action == "offload" else pool.offload("a")
        if not interrupter.run(lambda: getattr(pool, action)("a")):
            break
        stopped_part_way |= 0 < pool.stats().host_bytes < 12 * MiB
        graph.launch()
        assert rig.all_hold(blocks, 3 * MiB, 1)
        assert rig.holds(y, 3 * MiB, 4)
        pool.check()
    assert stopped_part_way


def test_what_a_signal_handler_writes_meanwhile_is_kept(rig, pool, monkeypatch):
    monkeypatch.setattr(backing, "_GROUP_BYTES", 4 * MiB)
    monkeypatch.setattr("allocator.cache.backing._BATCH_BYTES", 2 * MiB)
    blocks, runs = [tagged(rig, pool, "a", 0, 2 * MiB) for _ in range(5)], []

    def handler():
        for block in blocks:
            rig.add(block.ptr, block.ptr, 2 * MiB, 1)
        runs.append(None)

    def finish_and_run():
        """Queued work runs between a page's copy and its exchange."""
        finish()
        rig.synchronize() if started else None
        started.clear()

    if rig.name == "host":
        pages, started = rig.backend.devices[0].pages, []
        start, finish = pages.start_copies, pages.finish_copies
        monkeypatch.setattr(pages, "start_copies", lambda *a: (start(*a), started.append(True)))
        monkeypatch.setattr(pages, "finish_copies", finish_and_run)
    monkeypatch.setattr(backing, "run_handlers", handler)
    pool.offload("a")
    pool.restore("a")
    assert rig.all_hold(blocks, 2 * MiB, len(runs))


@pytest.mark.gpu
@pytest.mark.parametrize("captured_on", ["device", "host"])
def test_copy_and_memset_nodes_follow_their_memory(cp, growth, captured_on):
    pool = allocator.install(growth=growth)
    with allocator.tagged("a"):
        a = cp.ones(MiB, "f")
    with allocator.tagged("b"):
        b = cp.ones(MiB, "f")
    if captured_on == "host":
        pool.offload()
    with allocator.capture() as graph:
        a.data.memset_async(0, a.nbytes)
        a += 3
        b[...] = a
        result = b.copy() + 1
    for tag in ("a", "b", None):
        for move in (pool.restore, pool.offload):
            move(tag)
            b.set(np.zeros(MiB, "f"))
            graph.launch()
            assert (b.get() == 3).all()
            assert float(result.min()) == float(result.max()) == 4


def test_a_discard_keeps_no_copy(rig, pool):
    cache = tagged(rig, pool, "cache", 1, SIZE - KiB)
    assert (pool.offload("cache", discard=True), pool.offload("cache")) == (SIZE, 0)
    stats = pool.stats()
    assert (stats.peak_host_bytes, stats.reserved_bytes, stats.discarded_bytes) == (0, 0, SIZE)
    new = tagged(rig, pool, "cache", 2, 512)  # It must not get the rest of a discarded page.
    pool.restore("cache")
    rig.fill(cache.ptr, SIZE - KiB, 3)
    assert (rig.holds(cache, SIZE - KiB, 3), rig.holds(new, 512, 2)) == (True, True)
    pool.offload("cache")
    pool.offload("cache", discard=True)
    assert pool.stats().host_bytes == 0
    del cache, new
    assert (pool.stats().discarded_bytes, pool.restore()) == (0, 0)


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("what", ["input", "output", "input, before the capture"])
def test_a_launch_on_discarded_memory_raises(rig, pool, pooled, what):
    pool_id = allocator.new_pool_id() if pooled else None
    x = tagged(rig, pool, "input", 1)
    unrelated, z = captured(rig, pool, rig.filled(pool, SIZE, 1), pool_id)
    tag, is_early = what.split(",")[0], "before" in what
    if is_early:
        pool.offload(tag, discard=True)
    with allocator.tagged("output"):
        graph, y = captured(rig, pool, x, pool_id)
    if not is_early:
        graph.launch()
        pool.offload(tag, discard=True)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"restore\('{tag}'\)"):
            graph.launch()
    unrelated.launch()
    pool.restore(tag)
    rig.fill(x.ptr, SIZE, 5)
    graph.launch()
    assert (rig.holds(y, SIZE, 8), rig.holds(z, SIZE, 4)) == (True, True)


@pytest.mark.parametrize("tag", ["input", "output", None])
def test_a_discard_keeps_the_memory_of_a_graph_whose_launches_are_unseen(rig, pool, tag):
    x, unused = tagged(rig, pool, "input", 1), tagged(rig, pool, "input", 9, 4 * SIZE)
    with allocator.tagged("output"):
        graph, y = rig.captured(lambda: rig.plus(pool, x, SIZE, 1))
    pool.offload(tag, discard=True)
    assert pool.stats().discarded_bytes >= (0 if tag == "output" else unused.mem.size)
    graph.launch()
    assert rig.holds(y, SIZE, 2)


@pytest.mark.parametrize("how", ["argument", "global", "attribute", "xs", "init"])
def test_a_function_on_discarded_memory_raises_and_later_replays(rig, xp, how):
    pool, other = rig.pools[0], xp.asarray(np.ones((4, 4)))
    with allocator.tagged("cache"):
        cache = xp.asarray(np.ones((4, 4)))

    class Model:
        @allocator.graphed
        def step(self):
            return xp.add(self.cache, self.cache)

    (model := Model()).cache = cache
    fast = allocator.graphed(lambda x: xp.add(x, cache if how == "global" else x))
    call = {
        "argument": lambda: fast(cache),
        "global": lambda: fast(other),
        "attribute": model.step,
        "xs": lambda: allocator.scan(lambda _, x: (None, xp.add(x, x)), None, cache)[1],
        "init": lambda: allocator.scan(lambda c, _: (xp.add(c, other), None), cache, length=1)[0],
    }[how]
    for _ in range(3):
        call()
    captures = fast.stats().captures
    pool.offload("cache", discard=True)
    with pytest.raises(RuntimeError, match="discard=True"):
        call()
    pool.restore()
    xp.multiply(other, other, out=cache)
    assert (xp.asnumpy(call()) == 2).all()
    assert fast.stats().captures == captures


@pytest.mark.parametrize("how", ["dropped", "kept", "kept in a list"])
@pytest.mark.parametrize("tag", ["a", None])
def test_a_discard_keeps_what_only_a_graph_holds(rig, xp, how, tag):
    """Nobody could fill its constants again, or an input that has been dropped."""
    pool, y = rig.pools[0], xp.asarray(np.zeros(MiB))
    with allocator.tagged("a"):
        x = xp.asarray(np.full(MiB, 2.0))
    with allocator.capture() as graph:
        xp.add(xp.asarray(np.full(MiB, 5.0)), x, out=y)
    graph.keep({"dropped": None, "kept": x, "kept in a list": [x]}[how])
    del x
    pool.offload(tag, discard=True)
    bystander = tagged(rig, pool, "b", 0, 4 * SIZE)
    if tag:  # Nothing that it uses was discarded.
        graph.launch()
    pool.restore(tag)
    graph.launch()
    assert (xp.asnumpy(y) == 7).all()
    assert bystander.ptr


def test_a_function_s_own_memory_is_not_discarded_with_its_caller_s_tag(rig, xp):
    x = xp.asarray(np.ones((4, 4)))
    fast = allocator.graphed(lambda x, t: xp.add(xp.add(x, xp.asarray([1.0])), t), dynamic=("t",))

    def body(carry, row):
        return None, xp.add(xp.add(row, row), row)

    def both():
        return fast(x, 1.0), allocator.scan(body, None, x)[1]

    with allocator.tagged("cache"):
        for _ in range(3):
            both()
    rig.pools[0].offload("cache", discard=True)
    assert rig.pools[0].stats().host_bytes == 0
    assert all((xp.asnumpy(each) == 3).all() for each in both())


def test_running_out_of_memory_can_offload_the_request_s_own_tag(rig, cp):
    pool = rig.pool(limit=SIZE, on_out_of_memory=lambda _: pool.offload("a"))
    blocks = [tagged(rig, pool, "a", 1) for _ in range(2)]
    assert (pool.stats().host_bytes, rig.all_hold(blocks, SIZE, 1)) == (2 * SIZE, True)


def test_a_function_replays_on_the_host_and_back(rig, xp):
    with allocator.tagged("model"):
        weights = xp.asarray(np.full(MiB, 2.0))
    fast = allocator.graphed(lambda x: xp.add(xp.multiply(x, weights), xp.multiply(x, x)))
    x, pool = xp.asarray(np.full(MiB, 3.0)), rig.pools[0]
    for move in [tuple] * 3 + [lambda: pool.offload("model"), pool.offload, pool.restore] * 2:
        move()
        assert (xp.asnumpy(fast(x)) == 15).all()
    assert fast.stats().captures == 1


@pytest.mark.parametrize(("tag", "discard"), [(3, False), ("", False), ("a", "yes")])
def test_bad_arguments_are_refused(host, tag, discard):
    with pytest.raises((TypeError, ValueError), match=r"tag|discard"):
        host.pool().offload(tag, discard=discard)


def test_a_real_device_that_is_full_overflows_offloads_and_restores(rig, cp):
    pool = rig.current_pool(overflow="1GiB")
    backend, kept = cache_of(pool).backend, tagged(rig, pool, "a", 1, 256 * MiB)
    rig.synchronize()
    taken = [
        (backend.devices[0].allocate(size := backend.devices[0].free_memory() - 64 * MiB), size)
    ]
    try:
        with pytest.warns(RuntimeWarning, match="is on the host"):
            blocks = [rig.filled(pool, size, 2) for size in [MiB] * 100 + [128 * MiB]]
        assert rig.all_hold(blocks, MiB, 2)
        assert pool.offload("a") == 256 * MiB
        assert backend.devices[0].free_memory() >= 250 * MiB
        taken.append((backend.devices[0].allocate(128 * MiB), 128 * MiB))
        with pytest.raises(allocator.OutOfMemoryError):
            pool.restore("a")
        assert rig.holds(kept, 256 * MiB, 1)
    finally:
        for each in taken:
            backend.devices[0].release(*each)
    pool.restore()
    assert rig.holds(kept, 256 * MiB, 1)
    assert rig.all_hold(blocks, MiB, 2)


# Lending


def test_a_function_s_scratch_and_an_eager_array_take_turns(rig, xp):
    pool = rig.current_pool(limit="128MiB")
    x = xp.asarray(np.ones((1, 4 * KiB), "b"))
    column = xp.asarray(np.ones((8 * KiB, 1), "b"))

    @allocator.graphed
    def fast(x):
        a, b = xp.add(x, column), xp.multiply(x, column)
        return xp.max(xp.add(a, b), axis=0)

    for _ in range(5):
        assert (xp.asnumpy(fast(x)) == 3).all()
        assert rig.holds(rig.filled(pool, 100 * MiB, 7), 100 * MiB, 7)
    assert (fast.stats().captures, fast.stats().replays) == (1, 3)
    held = rig.filled(pool, 100 * MiB, 7)
    with pytest.raises(allocator.OutOfMemoryError, match="was lent"):
        fast(x)
    assert rig.holds(held, 100 * MiB, 7)
    del held
    assert (xp.asnumpy(fast(x)) == 3).all()
    assert fast.stats().captures == 1


@pytest.fixture
def lender(rig, pool):
    """A pooled graph with its result, under a limit that has room for its scratch and no more."""
    graph, y = captured(rig, pool, rig.filled(pool, SIZE, 1), allocator.new_pool_id())
    rig.synchronize()
    pool.trim()
    pool.set_limit(pool.total_bytes())
    assert graph.shared_bytes == SIZE
    return graph, y


def test_scratch_is_not_lent_while_a_launch_is_in_flight(rig, pool, lender):
    graph, y = lender
    with rig.new_stream() as stream:
        (timer := threading.Timer(0.6, rig.spin())).start()  # That outlasts any optional wait.
        graph.launch(stream)
    block = rig.filled(pool, SIZE, 7)
    timer.join()
    assert (rig.holds(y, SIZE, 4), rig.holds(block, SIZE, 7)) == (True, True)
    assert pool.stats().frozen_bytes_by_pool == {graph.pool_id: SIZE}  # Its dropped input.


def test_nothing_is_lent_in_vain(rig, pool, lender):
    with pytest.raises(allocator.OutOfMemoryError):
        pool.malloc(2 * SIZE)
    assert pool.total_bytes() == pool.get_limit()


def test_scratch_is_not_lent_during_its_function_s_eager_call(rig, xp):
    pool, x, crowd = rig.pools[0], xp.asarray(np.ones(SIZE, "b")), []

    @allocator.eager
    def greedy():
        if crowd:
            pool.set_limit(pool.total_bytes())
            with suppress(allocator.OutOfMemoryError):
                while True:
                    crowd.append(rig.filled(pool, SIZE, 7))

    @allocator.graphed
    def fast(x):
        temporary = xp.add(x, x)
        greedy()
        return xp.add(temporary, x)

    for _ in range(3):
        fast(x)
    crowd.append(None)
    assert (xp.asnumpy(fast(x)) == 3).all()


def test_a_small_graph_runs_while_its_pool_s_scratch_is_lent(rig, pool):
    x, pool_id = rig.filled(pool, 4 * SIZE, 1), allocator.new_pool_id()
    large, big = captured(rig, pool, x, pool_id, 4 * SIZE)
    pool.trim()
    pool.set_limit(pool.total_bytes())
    held = pool.malloc(2 * SIZE)
    small, y = captured(rig, pool, x, pool_id, 2 * MiB)
    small.launch()
    with pytest.raises(allocator.OutOfMemoryError):
        large.launch()
    del held
    pool.set_limit(pool.get_limit() + SIZE)
    large.launch()
    assert (rig.holds(y, 2 * MiB, 4), rig.holds(big, 4 * SIZE, 4)) == (True, True)


def test_a_graph_is_rebound_while_its_scratch_is_lent_but_not_to_discarded_memory(rig, xp):
    pool, old = rig.pools[0], xp.asarray(np.ones(SIZE, "b"))
    with allocator.tagged("new"):
        new = xp.asarray(np.ones(SIZE, "b"))
    with allocator.capture(allocator.new_pool_id()) as graph:
        y = xp.add(xp.add(old, old).copy() if rig.name == "cuda" else xp.add(old, old), old)
    pool.offload("new", discard=True)
    with pytest.raises(RuntimeError, match="rebind was given"):
        graph.rebind(old, new)
    pool.restore()
    xp.add(old, old, out=new)
    pool.offload()
    graph.rebind(old, new)
    graph.launch()
    assert (xp.asnumpy(y) == 6).all()


def test_a_graph_whose_scratch_is_lent_can_be_closed(rig, pool, lender):
    held = pool.malloc(SIZE)
    lender[0].close()
    pool.trim()
    assert pool.total_bytes() == held.mem.size + lender[1].mem.size


@pytest.mark.parametrize("during", ["create_on_host", "unreserve"])
def test_a_launch_by_a_signal_handler_does_not_slip_past_a_discard(host, cp, monkeypatch, during):
    """Handlers run while the graph's dropped input is copied, before and after the last wait."""
    pool, results = host.current_pool(), []
    dropped, x = tagged(host, pool, "a", 1), tagged(host, pool, "a", 2)
    with allocator.capture() as graph:
        outputs = [host.plus(pool, each, SIZE, 1) for each in (dropped, x)]
    del dropped
    pages = host.backend.devices[0].pages
    original = getattr(pages, during)

    def signalling(*arguments):
        signal.raise_signal(signal.SIGUSR1)
        return original(*arguments)

    monkeypatch.setattr(pages, during, signalling)
    previous = signal.signal(signal.SIGUSR1, lambda *_: results.append(graph.launch()))
    try:
        pool.offload("a", discard=True)
    finally:
        monkeypatch.undo()
        signal.signal(signal.SIGUSR1, previous)
    assert results
    with pytest.raises(RuntimeError, match="discarded"):
        graph.launch()
    assert host.holds(outputs[1], SIZE, 3)


def test_a_discard_that_lacks_host_memory_asks_only_for_what_it_keeps(cp):
    rig = HostRig(SimulatedBackend(host_capacity=MiB))
    pool = rig.current_pool()
    dropped, large = tagged(rig, pool, "a", 1, 2 * MiB), tagged(rig, pool, "a", 2, 64 * MiB)
    _graph = captured(rig, pool, dropped, size=MiB)
    del dropped
    with pytest.raises(allocator.OutOfMemoryError) as caught:
        pool.offload("a", discard=True)
    assert caught.value.size == 2 * MiB
    assert rig.holds(large, 64 * MiB, 2)


@pytest.mark.filterwarnings("ignore:A graph could not be scanned")
def test_lent_scratch_returns_after_its_pool_has_stopped_lending(rig, pool):
    x, pool_id = rig.filled(pool, SIZE, 1), allocator.new_pool_id()
    graph, y = captured(rig, pool, x, pool_id)
    pool.offload()
    with allocator.capture(pool_id) as _unreadable:
        rig.unreadable()
    graph.launch()
    assert rig.holds(y, SIZE, 4)
