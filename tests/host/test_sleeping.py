"""Putting a tag to sleep again and again: its graphs' scratch, and the kept host pages."""

import gc
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest

import allocator
from allocator.device.simulator.backend import SimulatedBackend
from allocator.runtime import runtime_of
from tests.rigs import HostRig, MiB, cache_of

SIZE = 8 * MiB
POOLS = pytest.mark.parametrize("ordered", [False, True])


@pytest.fixture
def pool(rig, cp):
    return rig.current_pool()


def under(tag):
    return allocator.tagged(tag) if tag else nullcontext()


class Model:
    """A graph that leaves its input plus 4 in its output, all made under one tag."""

    def __init__(self, rig, pool, tag, pool_id):
        self.rig = rig
        with under(tag):
            self.x = rig.filled(pool, SIZE, 1)
            with allocator.capture(pool_id) as self.graph:
                self.y = rig.chain(pool, self.x, SIZE, 4)

    def works(self):
        self.rig.fill(self.x.ptr, SIZE, 2)
        self.graph.launch()
        return self.rig.holds(self.y, SIZE, 6)


def on_device(pool):
    pool.trim()
    return pool.stats().reserved_bytes


@POOLS
@pytest.mark.parametrize("discard", [False, True])
def test_a_tag_takes_its_graphs_scratch_along(rig, pool, ordered, discard):
    pool_id = allocator.new_pool_id(ordered=ordered)
    models = [Model(rig, pool, "a", pool_id) for _ in range(2)]
    for _ in range(2):  # The first offload comes before any launch.
        stats = pool.stats()
        assert stats.by_tag["a"].frozen_bytes == stats.frozen_bytes >= SIZE
        assert pool.offload("a", discard=discard) == stats.reserved_bytes
        if discard:
            with pytest.raises(RuntimeError, match="discarded"):
                models[0].graph.launch()
        else:
            assert all(each.works() for each in models)
        pool.restore("a")
        assert all(each.works() for each in models)
        assert pool.stats().host_bytes == pool.stats().discarded_bytes == 0


@POOLS
@pytest.mark.parametrize("other", [None, "b"])
@pytest.mark.parametrize("discard", [False, True])
def test_scratch_that_another_tag_needs_stays(rig, pool, ordered, other, discard):
    pool_id = allocator.new_pool_id(ordered=ordered)
    _, staying = (Model(rig, pool, tag, pool_id) for tag in ("a", other))
    assert staying.works()
    shared = pool.stats().shared_bytes_by_pool[pool_id]
    pool.offload("a", discard=discard)
    assert pool.stats().shared_bytes_by_pool[pool_id] == shared >= SIZE
    assert not pool.stats().by_tag["a"].reserved_bytes
    assert staying.works()


@POOLS
@pytest.mark.parametrize("discards", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("first_awake", "ab")
def test_shared_scratch_leaves_with_the_last_tag_and_returns_with_the_first(
    rig, pool, ordered, discards, first_awake
):
    pool_id = allocator.new_pool_id(ordered=ordered)
    models = {tag: Model(rig, pool, tag, pool_id) for tag in "ab"}
    for tag, discard in zip("ab", discards, strict=True):
        pool.offload(tag, discard=discard)
    assert on_device(pool) == 0
    assert all(models[tag].works() for tag, lost in zip("ab", discards, strict=True) if not lost)
    pool.restore(first_awake)
    assert models[first_awake].works()
    assert on_device(pool) >= 3 * SIZE
    pool.restore()
    assert all(each.works() for each in models.values())


def test_a_later_graph_takes_no_scratch_that_has_been_offloaded(rig, pool):
    pool_id = allocator.new_pool_id(ordered=True)
    sleeping = Model(rig, pool, "a", pool_id)
    pool.offload("a")
    later = Model(rig, pool, None, pool_id)
    assert later.works()
    assert pool.stats().by_tag[None].host_bytes == 0
    assert sleeping.works()


def test_a_graphed_function_s_scratch_goes_with_the_tag_of_its_capture(rig, xp):
    pool, fast = rig.pools[0], allocator.graphed(lambda x: xp.add(xp.add(xp.add(x, x), x), x))
    with allocator.tagged("a"):
        x = xp.asarray(np.ones(SIZE, "b"))
        for _ in range(3):
            fast(x)
    frozen = pool.stats().frozen_bytes
    pool.offload("a")
    assert pool.stats().frozen_bytes <= frozen - SIZE
    pool.restore("a")
    assert (xp.asnumpy(fast(x)) == 4).all()
    assert fast.stats().captures == 1


def test_an_ordered_pool_shares_what_passes_between_tagged_graphs(rig, pool):
    pool_id, stages = allocator.new_pool_id(ordered=True), []
    with allocator.tagged("a"):
        x, y = rig.filled(pool, SIZE, 1), pool.malloc(SIZE)
        for amount in range(6):
            with allocator.capture(pool_id) as maker:
                hidden = rig.plus(pool, x, SIZE, amount)
            with allocator.capture(pool_id) as reader:
                rig.add(y.ptr, hidden.ptr, SIZE, 1)
            del hidden
            stages.append((maker, reader))
    for amount, (maker, reader) in enumerate(stages):
        maker.launch()
        assert on_device(pool) <= 4 * SIZE
        pool.offload("a")
        assert on_device(pool) == 0
        pool.restore("a")
        reader.launch()
        assert rig.holds(y, SIZE, amount + 2)


@pytest.mark.parametrize("discard", [False, True])
def test_a_workspace_is_on_the_device_while_any_graph_that_uses_it_is(rig, pool, discard):
    workspaces, graphs, pool_id = [], {}, allocator.new_pool_id(ordered=True)
    runtime_of(pool).drop_workspaces = workspaces.clear
    for tag in "ab":
        with allocator.tagged(tag), allocator.capture(pool_id) as graphs[tag]:
            workspaces[:] = workspaces or [pool.malloc(SIZE)]
            rig.fill(workspaces[0].ptr, SIZE, 1)
    pool.offload("a", discard=discard)
    assert (workspaces, on_device(pool)) == ([], SIZE)
    pool.offload("b", discard=discard)
    assert on_device(pool) == 0
    pool.restore("b")
    assert (on_device(pool), pool.stats().host_bytes) == (SIZE, 0)
    graphs["b"].launch()
    pool.restore("a")
    for tag in "abb":
        graphs[tag].launch()


def test_a_workspace_is_not_taken_for_an_array_that_passes_between_graphs(rig, pool):
    workspaces, graphs, pool_id = [], {}, allocator.new_pool_id(ordered=True)
    runtime_of(pool).drop_workspaces = workspaces.clear
    for name in "ab":
        with allocator.capture(pool_id) as graphs[name]:
            workspaces[:] = workspaces or [pool.malloc(SIZE)]
            rig.fill(workspaces[0].ptr, SIZE, 1)
    pool.offload("another")
    graphs["c"] = (later := Model(rig, pool, None, pool_id)).graph
    for name in "abcb":  # For such an array, the last launch would raise.
        graphs[name].launch()
    assert later.works()


# Kept host pages


def asleep_and_awake(rig, pool, tag, size=SIZE):
    with allocator.tagged(tag):
        block = rig.filled(pool, size, 1)
    pool.offload(tag)
    pool.restore(tag, keep_host=True)
    return block


@pytest.mark.parametrize("tag", ["a", None])
def test_the_next_offload_pins_nothing(rig, pool, tag):
    block = asleep_and_awake(rig, pool, "a", 5 * SIZE)
    pages = cache_of(pool).device.pages
    for value in (2, 3):
        stats = pool.stats()
        assert stats.kept_host_bytes == stats.host_bytes == stats.peak_host_bytes == 5 * SIZE
        rig.fill(block.ptr, 5 * SIZE, value)
        with mock.patch.object(pages, "create_on_host", side_effect=AssertionError):
            pool.offload(tag)
        assert (pool.stats().kept_host_bytes, pool.stats().host_bytes) == (0, 5 * SIZE)
        assert rig.holds(block, 5 * SIZE, value)
        assert pool.restore(tag, keep_host=True) == 5 * SIZE
        assert rig.holds(block, 5 * SIZE, value)


@pytest.mark.parametrize(
    "end",
    [
        lambda pool: pool.trim(),
        lambda pool: pool.free_all_blocks(),
        lambda pool: pool.restore("a"),
        lambda pool: pool.offload("a", discard=True),
    ],
)
def test_kept_pages_go(host, end):
    _block = asleep_and_awake(host, pool := host.pool(), "a")
    pool.offload("b"), pool.restore("b")
    assert host.backend.host.used == SIZE
    end(pool)
    assert host.backend.host.used == pool.stats().host_bytes == 0


def test_they_go_with_their_allocator_and_never_pile_up(host):
    pool = host.pool()
    for size in (2, 4, 8, 16, 2):
        asleep_and_awake(host, pool, "a", size * MiB)
        assert host.backend.host.used == size * MiB
    host.pools.clear()
    del pool
    gc.collect()
    assert host.backend.host.used == 0


@pytest.mark.filterwarnings("ignore:Device 0 is out of memory")
@pytest.mark.parametrize("need", ["offload", "overflow", "another allocator"])
def test_they_give_way_to_any_other_need_for_host_memory(need):
    rig = HostRig(SimulatedBackend(host_capacity=8 * SIZE))
    pool = rig.pool(overflow="100%")
    _kept = asleep_and_awake(rig, pool, "a", 5 * SIZE)
    user = rig.pool() if need == "another allocator" else pool
    if need == "overflow":
        pool.set_limit(5 * SIZE)
    with allocator.tagged("b"):
        block = rig.filled(user, 5 * SIZE, 2)
    if need != "overflow":
        user.offload("b")
    assert (pool.stats().kept_host_bytes, rig.backend.host.used) == (0, 5 * SIZE)
    assert rig.holds(block, 5 * SIZE, 2)


def test_none_are_kept_on_a_host_that_has_run_short():
    rig = HostRig(SimulatedBackend(host_capacity=8 * SIZE))
    pool = rig.pool()
    _block = asleep_and_awake(rig, pool, "a", 5 * SIZE)
    pool.offload("a")
    rig.backend.host.used += 3 * SIZE
    pool.restore("a", keep_host=True)
    assert pool.stats().host_bytes == 0


def test_a_saved_snapshot_has_them(host, tmp_path):
    _block = asleep_and_awake(host, pool := host.pool(), "a")
    pool.snapshot().save(tmp_path / "s.pickle")
    assert allocator.load_snapshot(tmp_path / "s.pickle").stats == pool.stats()
    assert "kept host" in str(pool.stats())
    with pytest.raises(TypeError, match="keep_host must be True or False"):
        pool.restore("a", keep_host="yes")
