"""Several devices, on the host backend."""

import threading

import pytest

import allocator
from allocator.device.simulator.backend import SimulatedBackend
from tests.arrays import unwatched
from tests.rigs import HostRig, MiB, cache_of, placement

SIZE = 4 * MiB


@pytest.fixture
def two(growth):
    rig = HostRig(SimulatedBackend(device_count=2))
    rig.growth = growth
    yield rig
    for pool in rig.pools:
        pool.check()


@pytest.mark.parametrize("where", ["this thread", "another thread"])
def test_a_block_returns_to_its_own_device(two, where):
    pool = two.pool()
    with two.backend.devices[1].made_current():
        blocks = [pool.malloc(SIZE)]
    address = blocks[0].ptr
    if where == "this thread":
        blocks.clear()
    else:
        (thread := threading.Thread(target=blocks.clear)).start()
        thread.join()
    assert [pool.stats(device).frees for device in (0, 1)] == [0, 1]
    assert placement(pool, SIZE) != address
    with two.backend.devices[1].made_current():
        assert placement(pool, SIZE) == address


def test_a_full_device_neither_takes_from_the_other_nor_trims_it(two):
    pool = two.pool(limit="8MiB")
    pool.malloc(8 * MiB)
    with two.backend.devices[1].made_current():
        block = two.filled(pool, 6 * MiB, 5)
        with pytest.raises(allocator.OutOfMemoryError, match="on device 1"):
            pool.malloc(SIZE)
        assert two.holds(block, 6 * MiB, 5)
    figures = [(each.free_bytes, each.failures) for each in (pool.stats(0), pool.stats(1))]
    assert (figures[0], figures[1][1]) == ((8 * MiB, 0), 1)
    assert [two.backend.devices[device].used for device in (0, 1)] == [8 * MiB, 6 * MiB]


def test_peaks_are_reset_for_one_device(two):
    pool = two.pool()
    for device in (0, 1):
        with two.backend.devices[device].made_current():
            pool.malloc(SIZE)
    pool.reset_peak_stats(1)
    assert [pool.stats(device).peak_allocated_bytes for device in (0, 1)] == [SIZE, 0]


def test_one_pool_id_has_memory_on_each_device(two, cp):
    pool, pool_id, made = two.current_pool(), allocator.new_pool_id(), []
    for device in (0, 1):
        with two.backend.devices[device].made_current():
            source = two.filled(pool, SIZE, 10 * device)
            with allocator.capture(pool_id) as graph:
                made.append((graph, two.chain(pool, source, SIZE)))
    for device, (graph, output) in enumerate(made):
        graph.launch()
        assert two.holds(output, SIZE, 10 * device + 3)
        assert pool.stats(device).frozen_bytes_by_pool[pool_id] >= SIZE
    del source, output, made
    allocator.teardown()
    assert [two.backend.devices[device].used for device in (0, 1)] == [0, 0]


def test_each_device_has_its_own_memory_and_limit(two):
    pool = two.pool(limit="8MiB")
    with two.backend.devices[1].made_current():
        pool.set_limit("16MiB")
        block = pool.malloc(12 * MiB)
    assert (block.device_id, pool.get_limit(), pool.used_bytes()) == (1, 8 * MiB, 0)
    peer_stream = two.new_stream()
    with peer_stream:
        two.stall()
    pool.record_stream(block, peer_stream)
    del block
    assert pool.stats(1).pending_bytes == 12 * MiB
    two.synchronize()
    assert (pool.trim(), pool.trim(device=1)) == (0, 12 * MiB)


def test_a_peers_stream_that_takes_no_event_is_waited_for(two, monkeypatch):
    monkeypatch.setattr(two.backend.devices[1], "fence", lambda *_: None)
    pool = two.pool()
    block = two.filled(pool, SIZE, 1)
    two.synchronize()
    with two.backend.devices[1].made_current(), two.new_stream() as peer_stream:
        two.expect(block.ptr, SIZE, 1)
    pool.record_stream(block, peer_stream)
    del block
    two.filled(pool, SIZE, 2)
    two.current_stream().synchronize()
    assert not peer_stream.done  # Neither the free nor the allocation has waited for it.
    assert pool.stats().pending_bytes == SIZE
    pool.trim()
    assert (peer_stream.done, two.mismatches(), pool.total_bytes()) == (True, 0, 0)


def test_blocks_that_wait_for_an_idle_peer_do_not_pile_up(two, monkeypatch):
    monkeypatch.setattr(two.backend.devices[1], "fence", lambda *_: None)
    monkeypatch.setattr(two.backend.devices[1], "is_stream_idle", lambda *_: False)
    pool = two.pool()
    with two.backend.devices[1].made_current():
        peer_stream = two.new_stream()
    for _ in range(100):
        pool.record_stream(pool.malloc(SIZE), peer_stream)
    assert pool.stats().peak_reserved_bytes <= 80 * MiB


def test_a_capture_refuses_another_devices_stream(two, cp):
    two.current_pool()
    with two.backend.devices[1].made_current():
        stream = two.new_stream()
    with pytest.raises(ValueError, match="is on device 1"), allocator.capture(stream=stream):
        pass


def test_each_device_has_its_own_figures(two):
    pool = two.pool()
    with two.backend.devices[1].made_current():
        block = pool.malloc(4096)
    assert [pool.stats(n).allocated_bytes for n in (0, 1)] == [0, block.mem.size]
    assert pool.snapshot(1).blocks[0].address == block.ptr


@pytest.mark.parametrize("is_pooled", [False, True])
@pytest.mark.parametrize("is_given", [False, True])
def test_a_launch_under_another_device_uses_its_own_null_stream(two, cp, is_pooled, is_given):
    pool, null = two.current_pool(), two.current_stream()
    source = two.filled(pool, SIZE, 0)
    with allocator.capture(allocator.new_pool_id() if is_pooled else None) as graph:
        output = two.chain(pool, source, SIZE)
    for value in (10, 20):
        two.fill(source.ptr, SIZE, value)
        with two.backend.devices[1].made_current():
            graph.launch(null if is_given else None)
            assert two.current_stream().done
        assert two.holds(output, SIZE, value + 3)


def test_a_pooled_graph_refuses_another_devices_stream(two, cp):
    pool = two.current_pool()
    with allocator.capture(allocator.new_pool_id()) as graph:
        two.filled(pool, SIZE, 1)
    with (
        two.backend.devices[1].made_current(),
        pytest.raises(ValueError, match="stream is on device 1"),
    ):
        graph.launch(two.new_stream())


@pytest.mark.parametrize("kind", ["does not name its device", "is capturing"])
def test_a_peers_stream_is_waited_for_on_its_own_device(two, kind):
    pool = two.pool()
    block = two.filled(pool, SIZE, 1)
    two.synchronize()
    with two.backend.devices[1].made_current(), two.new_stream() as peer_stream:
        two.expect(block.ptr, SIZE, 1)
    if kind == "is capturing":
        peer_stream.begin_capture()
    else:
        peer_stream.names_its_device = False
    pool.record_stream(block, peer_stream)
    del block
    cache_of(pool).streams.clean()
    others = [two.filled(pool, SIZE, 2) for _ in range(4)]
    two.current_stream().synchronize()
    if kind == "is capturing":
        peer_stream.end_capture()
    del others
    pool.trim()
    assert (two.mismatches(), pool.total_bytes()) == (0, 0)


def adding_on_device_1(rig, pool):
    with rig.backend.devices[1].made_current():
        far = rig.filled(pool, SIZE, 0)

    def add():
        with rig.backend.devices[1].made_current():
            rig.add(far.ptr, far.ptr, SIZE, 1)

    return far, add


@pytest.mark.parametrize("how", ["graphed", "scan", "after a cut"])
def test_work_on_another_device_is_refused_and_does_not_run(two, cp, how):
    far, add = adding_on_device_1(two, two.current_pool())

    def step(carry=None, _=None):
        if how == "after a cut":
            allocator.eager(tuple)()
        add()
        return carry, None

    fast = allocator.graphed(step)
    with pytest.raises(RuntimeError, match=r"queues work on another device.*allocator\.eager"):
        allocator.scan(step, None, length=5) if how == "scan" else (fast(), fast())
    assert two.holds(far, SIZE, 1)
    add()
    assert two.holds(far, SIZE, 2)


def test_an_allocation_on_another_device_freezes_nothing_there(two, cp):
    pool, far = two.current_pool(), two.backend.devices[1]
    with far.made_current():
        older = two.filled(pool, SIZE, 0)

    def step():
        with far.made_current():
            pool.malloc(SIZE)

    fast = allocator.graphed(unwatched(step))
    fast(), fast()
    del older
    assert pool.stats(1).frozen_bytes == 0


def test_work_on_another_device_in_an_eager_call_is_repeated(two, cp):
    far, add = adding_on_device_1(two, two.current_pool())
    fast = allocator.graphed(lambda: allocator.eager(add)())
    for _ in range(5):
        fast()
    assert fast.stats().replays == 3
    assert two.holds(far, SIZE, 5)


def test_a_launch_that_fails_on_another_device_names_its_line(two, cp):
    def step():
        with two.backend.devices[1].made_current():
            if two.current_stream().device.number != 1:  # As the driver finds.
                raise RuntimeError("CUDA_ERROR_INVALID_HANDLE: invalid resource handle")

    two.current_pool()
    fast = allocator.graphed(step)
    with pytest.raises(RuntimeError, match=r"test_devices\.py:\d+ in step .* another device"):
        fast(), fast()
