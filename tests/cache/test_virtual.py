"""What only virtual growth does. The other suites run in both modes."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import allocator
from allocator.cache import virtual
from allocator.device.simulator.backend import DryBackend
from tests.faults import FaultyBackend, InjectedFault
from tests.rigs import GiB, HostRig, KiB, MiB, cache_of, placement, run_python

pytestmark = pytest.mark.growth("virtual")


def test_holes_cost_no_memory_and_live_data_stays(rig):
    pool = rig.pool(limit="1GiB")
    blocks = [pool.malloc(8 * MiB) for _ in range(128)][::2]
    for block in blocks:
        rig.fill(block.ptr, 8 * MiB, 1)
    large = rig.filled(pool, 480 * MiB, 2)
    assert rig.all_hold(blocks, 8 * MiB, 1)
    assert rig.holds(large, 480 * MiB, 2)
    stats = pool.stats()
    assert (stats.peak_reserved_bytes, stats.driver_frees, stats.device_waits) == (GiB, 0, 0)


def test_a_free_tail_is_extended(rig):
    pool = rig.pool()
    _first = pool.malloc(2 * MiB)
    tail = placement(pool, 2 * MiB)
    assert placement(pool, 4 * MiB) == tail
    assert pool.total_bytes() == 6 * MiB


@pytest.fixture
def holed(rig):
    """[a 3][free 8][c 3][free 4] MiB in pages of 2, and one small block."""
    pool = rig.pool(page_size="2MiB")
    a, b, c, d = (rig.filled(pool, n * MiB, n) for n in (3, 8, 3, 4))
    small = rig.filled(pool, KiB, 1)
    del b, d
    return pool, a, c, small


def test_the_figures_of_a_known_layout(holed):
    stats = holed[0].stats()
    assert (stats.reserved_bytes, stats.free_bytes) == (20 * MiB, 14 * MiB - KiB)
    assert (stats.by_size["large"].stranded_bytes, stats.stranded_bytes) == (2 * MiB, 4 * MiB - KiB)
    assert (stats.largest_free_block, stats.free_blocks) == (8 * MiB, 3)
    assert (stats.driver_allocs, stats.page_moves) == (10, 0)


def test_trim_returns_idle_pages_between_live_blocks(rig, holed):
    pool, a, c, _ = holed
    assert pool.trim() == 10 * MiB
    assert rig.all_hold([a, c], 3 * MiB, 3)
    assert pool.free_bytes() == pool.stats().stranded_bytes == 4 * MiB - KiB
    assert [chunk.size for chunk in pool.snapshot().chunks if chunk.large] == [4 * MiB] * 2
    assert "strands 1.00 MiB" in pool.snapshot().why_kept(a)


def test_small_and_large_blocks_trade_pages(rig):
    pool = rig.pool(limit="8MiB")
    for size in (MiB // 4, 8 * MiB, MiB):
        blocks = [rig.filled(pool, size, 5) for _ in range(8 * MiB // size)]
        assert rig.all_hold(blocks, size, 5)
        del blocks
    assert pool.stats().driver_allocs == 4


def test_a_huge_array_takes_one_page_which_no_smaller_block_pins():
    pool = allocator.Allocator(backend=DryBackend(80 * GiB), growth="virtual")
    arrays = [pool.malloc(2 * GiB - 1000) for _ in range(8)]
    assert pool.stats().driver_allocs == 8
    arrays[3] = None
    arrays[3] = pool.malloc(2 * GiB - 5 * MiB)
    assert pool.stats().driver_allocs == 8
    del arrays
    survivors = [pool.malloc(size) for size in (512, 3 * MiB, 20 * MiB, 700 * MiB, 1900 * MiB)]
    pool.trim()
    pool.check()
    assert pool.total_bytes() <= sum(each.mem.size for each in survivors) + 8 * MiB


def test_a_dedicated_page_is_found_free_though_its_rest_is_clean(host):
    pool = host.pool()
    array = pool.malloc(63 * MiB)
    cache_of(pool).streams.clean()
    del array
    pool.malloc(40 * MiB)
    assert pool.stats().peak_reserved_bytes == 64 * MiB


def test_a_dedicated_page_goes_only_after_its_kernels(rig):
    pool = rig.pool()
    block = rig.filled(pool, 32 * MiB, 1)
    rig.stall()
    rig.expect(block.ptr, 32 * MiB, 1)
    del block
    block = rig.filled(pool, 20 * MiB, 2)
    assert (rig.mismatches(), rig.holds(block, 20 * MiB, 2)) == (0, True)
    assert pool.total_bytes() == 20 * MiB


def test_a_dedicated_page_stays_while_the_device_is_busy_until_memory_runs_out(host):
    pool = host.pool(limit="100MiB")
    host.backend.devices[0].becomes_idle = lambda seconds: False
    pool.malloc(64 * MiB)
    _first = pool.malloc(20 * MiB)
    assert pool.total_bytes() == 84 * MiB
    _second = pool.malloc(80 * MiB)
    pool.check()


def fragmenting_pass(rig, pool, value):
    """Frees every other block, and then needs their pages side by side. It waits for nothing."""
    blocks = [rig.filled(pool, 4 * MiB, value) for _ in range(8)]
    for block in blocks:
        rig.expect(block.ptr, 4 * MiB, value)
    del block, blocks[::2]
    joined = rig.filled(pool, 14 * MiB, value + 100)
    for block in blocks:
        rig.expect(block.ptr, 4 * MiB, value)
    rig.expect(joined.ptr, 14 * MiB, value + 100)


@pytest.mark.parametrize("trims", [False, True])
def test_a_short_loop_repeats_its_moves_without_the_driver(rig, trims):
    pool, calls = rig.pool(), []
    rig.stall()
    for step in range(20):
        fragmenting_pass(rig, pool, step)
        calls.append(pool.stats().driver_calls)
        if trims and step == 9:
            pool.trim()
        pool.check()
    assert rig.mismatches() == 0
    assert (calls[4], calls[14]) == (calls[9], calls[19])
    assert pool.stats().peak_reserved_bytes <= 40 * MiB


def test_pages_that_moved_back_go_to_another_stream_only_after_their_kernels(rig):
    pool, first, second = rig.pool(limit="40MiB"), rig.new_stream(), rig.new_stream()
    for step in range(30):
        with second if step // 6 % 2 else first:
            rig.stall(2)
            fragmenting_pass(rig, pool, step)
    pool.check()
    assert rig.mismatches() == 0


def test_frozen_pages_never_move_or_go(rig, cp):
    pool = rig.current_pool(limit="32MiB")
    x = rig.filled(pool, 4 * MiB, 1)
    with allocator.capture() as graph:
        y = rig.chain(pool, x, 4 * MiB)
    del x
    pool.trim()
    room = 32 * MiB - pool.used_bytes()
    pool.malloc(room // 2)
    other = rig.filled(pool, room, 7)
    with pytest.raises(allocator.OutOfMemoryError):
        pool.malloc(2 * MiB)
    graph.launch()
    assert rig.holds(y, 4 * MiB, 4)
    assert rig.holds(other, room, 7)


SLOW_READER = """
import sys
from tests.rigs import CudaRig, HostRig, MiB

rig = HostRig() if sys.argv[1] == "host" else CudaRig()
pool = rig.pool(growth="virtual", limit="24MiB")
streams = {name: rig.new_stream() for name in ("owner", "other", "third")}
with streams["owner"] as owner:
    first, wall, second = (rig.filled(pool, 8 * MiB, 1) for _ in range(3))
owner.synchronize()
with streams[sys.argv[2]] as reader:
    rig.stall()
    rig.stall()
    rig.expect(first.ptr, 8 * MiB, 1)
del first, second
with streams[sys.argv[3]]:
    if sys.argv[4] == "trim":
        assert pool.trim() == 16 * MiB
    moved = pool.malloc(16 * MiB)
    stalled = reader.done
    rig.fill(moved.ptr, 16 * MiB, 2)
assert sys.argv[4] == "trim" or pool.stats().page_moves == 4
print(stalled, rig.mismatches(), rig.holds(moved, 16 * MiB, 2), rig.holds(wall, 8 * MiB, 1))
"""


@pytest.mark.parametrize(
    ("reader", "taker", "action", "stalls"),
    [
        ("owner", "owner", "move", False),
        ("owner", "other", "move", True),
        ("other", "third", "move", True),
        ("owner", "owner", "trim", True),
        ("other", "owner", "trim", True),
    ],
)
def test_a_slow_kernel_still_reads_a_freed_block(rig, reader, taker, action, stalls):
    output = run_python(SLOW_READER, rig.name, reader, taker, action)
    assert output.split() == [str(stalls), "0", "True", "True"]


@pytest.mark.parametrize(("most_stale", "most_left"), [(8, 30), (4096, 200)])
def test_stale_mappings_and_spent_ranges_go_only_after_their_kernels(rig, most_stale, most_left):
    source = """
        import sys
        from allocator.cache import tuning
        from allocator.cache.pages import Role
        from tests.rigs import CudaRig, HostRig, MiB, cache_of

        most_stale = int(sys.argv[2])
        tuning.TUNING = tuning.Tuning(
            most_ranges=2, least_range=64 * MiB, most_stale=most_stale, short_loop=0
        )
        rig = HostRig() if sys.argv[1] == "host" else CudaRig()
        pool = rig.pool(growth="virtual", limit="12MiB")
        for step in range(100):
            walls = [pool.malloc(2 * MiB) for _ in range(6)][::2]
            block = rig.filled(pool, 6 * MiB, step)
            if step % 30 == 0:
                rig.stall()
            rig.expect(block.ptr, 6 * MiB, step)
            del block, walls
        pool.check()
        ranges = cache_of(pool).ranges.by_role[Role.GROWTH]
        print(rig.mismatches(), pool.stats().page_moves, sum(len(span.pages) for span in ranges))
        print(len(ranges))
    """
    output = run_python(source, rig.name, str(most_stale))
    mismatches, moves, mappings, ranges = map(int, output.split())
    assert (mismatches, moves >= 100, ranges <= 3) == (0, True, True)
    assert mappings < most_left


def test_a_failed_move_leaves_the_pages_where_they_were():
    rig = HostRig(FaultyBackend())
    pool = rig.pool(growth="virtual", release="before_growth")
    blocks = [rig.filled(pool, 4 * MiB, 1) for _ in range(4)]
    holes = {block.ptr for block in blocks[::2]}
    del blocks[::2]
    rig.backend.calls.clear()
    rig.backend.fail_at = 2
    with pytest.raises(InjectedFault, match="map"):
        pool.malloc(12 * MiB)
    pool.check()
    assert pool.total_bytes() == rig.backend.devices[0].used == 16 * MiB
    assert {block.ptr for block in [rig.filled(pool, 4 * MiB, 2) for _ in "ab"]} == holes
    assert rig.all_hold(blocks, 4 * MiB, 1)


@pytest.fixture
def fake_driver(cp, monkeypatch):
    """Three devices, of which 2 can reach 0. The third page cannot be mapped."""
    from allocator.device.cuda import pages as cuda_pages

    seen = SimpleNamespace(mapped=set(), users=[], pages=lambda n: cuda_pages.CudaPages(n, None))

    def cuMemMap(address, size, offset, page, flags):
        if page == 3:
            raise InjectedFault
        seen.mapped.add(address)

    fakes = {
        "cuDeviceGetCount": lambda: 3,
        "cuDeviceCanAccessPeer": lambda user, owner: (user, owner) == (2, 0),
        "cuMemMap": cuMemMap,
        "cuMemUnmap": lambda address, size: seen.mapped.remove(address),
        "cuMemSetAccess": lambda _, __, grants, n: seen.users.append(
            [grant.location.id for grant in grants[:n]]
        ),
    }
    monkeypatch.setattr(cuda_pages, "call", lambda f, *arguments: fakes[f.__name__](*arguments))
    monkeypatch.setattr(cuda_pages, "relaxed_in_primary", nullcontext)
    monkeypatch.setattr(cuda_pages, "are_peers", cuda_pages.are_peers.__wrapped__)
    monkeypatch.setattr(cuda_pages, "_access", cuda_pages._access.__wrapped__)
    return seen


def test_peers_that_can_reach_a_device_get_access(fake_driver):
    for device in (0, 1):
        fake_driver.pages(device).map(0, [(1, 2 * MiB)])
    assert fake_driver.users == [[0, 2], [1]]


def test_a_driver_failure_part_way_unmaps_the_earlier_pages(fake_driver):
    with pytest.raises(InjectedFault):
        fake_driver.pages(0).map(0, [(page, 2 * MiB) for page in (1, 2, 3)])
    assert not fake_driver.mapped


@pytest.mark.parametrize("capacity", [32 << 40, 64 << 40])
def test_ranges_stay_within_what_the_heap_can_index(capacity):
    pool = allocator.Allocator(backend=DryBackend(capacity), growth="virtual", page_size=GiB)
    blocks = [pool.malloc(size) for size in ((16 << 40) - (64 << 20), 1000, 2 * MiB)]
    pool.check()
    assert len({block.ptr for block in blocks}) == 3
    with pytest.raises(MemoryError, match="cannot index"):
        cache_of(pool).heap.add_chunk(1 << 50, 1 << 48, True, None)


def test_a_device_without_virtual_memory_is_named(host):
    host.backend.devices[0].pages.page_size = lambda: 0
    pool = allocator.Allocator(backend=host.backend, growth="virtual")
    with pytest.raises(RuntimeError, match=r'device 0 has no virtual memory.*growth="chunks"'):
        pool.malloc(1)


def test_only_chunk_mode_recommends_it_and_it_helps(host):
    def program(growth):
        pool = host.pool(growth=growth, limit="64MiB", chunk_size="64MiB")
        kept = [pool.malloc(8 * MiB) for _ in range(8)][::2]
        return pool, kept, pool.malloc(30 * MiB)

    with pytest.raises(allocator.OutOfMemoryError, match='Try growth="virtual"'):
        program("chunks")
    pool, *_live = program("virtual")
    with pytest.raises(allocator.OutOfMemoryError) as caught:
        pool.malloc(4 * MiB)
    assert "virtual" not in str(caught.value)


def test_a_trim_while_another_thread_splits_an_idle_block(host, monkeypatch):
    """A hit takes no lock, so the search for idle pages can meet the rest of a block again."""

    def search_and_hit(span, block):
        pages = search(span, block)
        if not taken:
            taken.append(pool.malloc(160 * MiB))
        return pages

    pool, search, taken = host.pool(page_size="8MiB"), virtual._whole_pages, []
    pool.malloc(256 * MiB)
    monkeypatch.setattr(virtual, "_whole_pages", search_and_hit)
    pool.trim()
    assert pool.total_bytes() == pool.used_bytes() == 160 * MiB
