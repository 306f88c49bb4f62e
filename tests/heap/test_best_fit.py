"""Placement, splitting and merging."""

import random

import pytest

from tests.rigs import KiB, MiB, cache_of, placement


def holes(pool, sizes):
    """Free blocks of these sizes, kept apart by live ones: (their addresses, the live ones)."""
    pairs = [(pool.malloc(size), pool.malloc(512)) for size in sizes]
    return [block.ptr for block, _ in pairs], [fence for _, fence in pairs]


def test_a_freed_block_is_reused(rig):
    pool = rig.pool()
    assert placement(pool, 1000) == placement(pool, 1000)
    assert pool.stats().driver_allocs == 1


def test_the_smallest_block_that_fits_is_taken(rig):
    pool = rig.pool()
    addresses, _fences = holes(pool, [16 * KiB, 4 * KiB, 8 * KiB, 2 * KiB])
    assert placement(pool, 3 * KiB) == addresses[1]
    assert placement(pool, 5 * KiB) == addresses[2]


@pytest.mark.parametrize(("size", "count"), [(32 * KiB, 50), (4 * KiB, 4)])
def test_a_tie_goes_to_the_lowest_address(rig, size, count):
    pool = rig.pool()
    addresses, _fences = holes(pool, [size] * count)
    taken = [pool.malloc(size) for _ in addresses]
    assert [block.ptr for block in taken] == sorted(addresses)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 1)])
def test_neighbours_merge_in_any_order(rig, order):
    pool = rig.pool(chunk_size=3 * KiB)
    blocks = [pool.malloc(KiB) for _ in range(3)]
    first = blocks[0].ptr
    assert [block.ptr - first for block in blocks] == [0, KiB, 2 * KiB]
    for index in order:
        blocks[index] = None
    assert pool.n_free_blocks() == 1
    assert placement(pool, 3 * KiB) == first


@pytest.mark.growth("chunks")
def test_chunks_never_merge(rig):
    pool = rig.pool(chunk_size=0)
    blocks = [pool.malloc(2 * MiB) for _ in range(4)]
    del blocks
    assert (pool.n_free_blocks(), pool.stats().largest_free_block) == (4, 2 * MiB)


def test_small_and_large_blocks_are_kept_apart(rig):
    pool = rig.pool()
    large = placement(pool, 8 * MiB)
    assert not large <= placement(pool, MiB) < large + 8 * MiB
    assert placement(pool, MiB + 1) == large


def test_placement_equals_a_plain_search(host):
    rng, total = random.Random(0), 64 * MiB
    pool = host.pool(chunk_size=total, small_threshold=total)
    base = placement(pool, 1)
    live = {}
    for _ in range(3000):
        if live and rng.random() < 0.45:
            del live[rng.choice(list(live))]
            continue
        size = 512 * int(2 ** rng.uniform(0, 9))
        starts = sorted(live)
        ends = [base] + [start + live[start].mem.size for start in starts]
        gaps = [(b - a, a) for a, b in zip(ends, [*starts, base + total], strict=True)]
        best = min(gap for gap in gaps if gap[0] >= size)
        block = pool.malloc(size)
        live[block.ptr] = block
        assert (best[0], block.ptr) in gaps
        assert block.ptr == best[1] or best[0] < 32 * KiB
        del block


@pytest.mark.growth("chunks")
def test_statistics_of_a_known_layout(rig):
    pool = rig.pool(chunk_size=8 * KiB)
    blocks = [pool.malloc(size) for size in (1000, 2048, 100)]  # 1024, 2048, 512; 4608 left
    pool.malloc(8 * KiB)
    del blocks[1]
    stats = pool.stats()
    assert (stats.requested_bytes, stats.allocated_bytes) == (1100, 1536)
    assert (stats.frozen_bytes, stats.pending_bytes) == (0, 0)
    assert (stats.free_bytes, stats.reserved_bytes) == (14848, 16384)
    assert (stats.largest_free_block, stats.stranded_bytes, stats.free_blocks) == (8192, 6656, 3)
    assert stats.fragmentation == pytest.approx(1 - 8192 / 14848)
    assert (stats.peak_allocated_bytes, stats.peak_reserved_bytes) == (11776, 16384)
    assert (stats.allocs, stats.frees, stats.driver_allocs, stats.driver_frees) == (4, 2, 2, 0)
    assert ["stranded", "6.50", "KiB"] in [line.split() for line in str(stats).splitlines()]

    assert pool.trim() == 8192
    pool.reset_peak_stats()
    stats = pool.stats()
    assert (stats.peak_allocated_bytes, stats.peak_reserved_bytes) == (1536, 8192)


def test_nothing_free_is_no_fragmentation(rig):
    assert rig.pool().stats().fragmentation == 0


def test_check_names_a_broken_invariant(host):
    pool = host.pool()
    _live = pool.malloc(1)
    cache_of(pool).inventory.counters.driver_frees += 1
    with pytest.raises(AssertionError, match=r"device 0: .*do not add up"):
        pool.check()
    cache_of(pool).heap.add_chunk(0x10001, 512, False, None)
    with pytest.raises(AssertionError, match=r"misaligned \(at 0x10001\)"):
        pool.check()
    host.pools.clear()
