"""Each figure, on layouts worked out by hand."""

import json

import pytest

import allocator
from tests.rigs import MiB


@pytest.fixture
def layout(rig):
    """Large: [a 3][free 4][c 2][free 7] and [free 16], in MiB. Small: [s 1,024 B][free]."""
    pool = rig.pool(chunk_size=16 * MiB, small_chunk_size=2 * MiB, release="on_demand")
    a, b, c = pool.malloc(3 * MiB - 100), pool.malloc(4 * MiB), pool.malloc(2 * MiB)
    whole, s = pool.malloc(16 * MiB), pool.malloc(1000)
    del b, whole
    return pool, (a, c, s)


@pytest.mark.growth("chunks")
def test_totals(layout):
    stats = layout[0].stats()
    assert stats.reserved_bytes == 34 * MiB
    assert stats.allocated_bytes == 5 * MiB + 1024
    assert stats.requested_bytes == 5 * MiB + 900
    assert stats.rounding_bytes == 124
    assert stats.free_bytes == 29 * MiB - 1024
    assert stats.stranded_bytes == 13 * MiB - 1024
    assert (stats.largest_free_block, stats.free_blocks) == (16 * MiB, 4)
    assert stats.fragmentation == pytest.approx(1 - 16 * MiB / (29 * MiB - 1024))
    assert stats.free_histogram == {MiB: 1, 4 * MiB: 2, 16 * MiB: 1}
    assert layout[0].trim() == stats.free_bytes - stats.stranded_bytes


@pytest.mark.growth("chunks")
def test_counters_and_peaks(layout):
    pool = layout[0]
    stats = pool.stats()
    assert (stats.allocs, stats.frees, stats.cache_hits, stats.cache_misses) == (5, 2, 2, 3)
    assert stats.peak_allocated_bytes == 25 * MiB + 1024
    assert stats.peak_requested_bytes == 25 * MiB + 900
    pool.set_limit(34 * MiB)
    pool.malloc(17 * MiB + 1 - 2 * MiB)
    with pytest.raises(allocator.OutOfMemoryError):
        pool.malloc(17 * MiB)
    pool.reset_peak_stats()
    stats = pool.stats()
    assert (stats.retries, stats.failures, stats.driver_allocs, stats.driver_frees) == (1, 1, 3, 1)
    assert (stats.peak_reserved_bytes, stats.peak_requested_bytes) == (18 * MiB, 5 * MiB + 900)


@pytest.mark.growth("chunks")
def test_by_size(layout):
    small, large = (layout[0].stats().by_size[kind] for kind in ("small", "large"))
    assert (small.reserved_bytes, small.rounding_bytes, small.fragmentation) == (2 * MiB, 24, 0)
    assert (large.reserved_bytes, large.stranded_bytes) == (32 * MiB, 11 * MiB)
    assert large.fragmentation == pytest.approx(1 - 16 / 27)


@pytest.mark.growth("chunks")
def test_by_stream_with_a_pending_block(host):
    pool = host.pool(chunk_size=8 * MiB, release="on_demand")
    kept = pool.malloc(2 * MiB)
    with host.new_stream() as stream:
        used_elsewhere = pool.malloc(3 * MiB)
    host.stall()
    pool.record_stream(used_elsewhere, host.current_stream())
    del used_elsewhere
    by_stream = pool.stats().by_stream
    assert by_stream.keys() == {0, stream.ptr}
    assert (by_stream[0].allocated_bytes, by_stream[0].free_bytes) == (kept.mem.size, 6 * MiB)
    other = by_stream[stream.ptr]
    assert (other.pending_bytes, other.stranded_bytes) == (3 * MiB, 5 * MiB)


def test_by_pool_counts_shared_pages_once(rig, cp):
    pool = rig.current_pool()
    x = rig.filled(pool, 8 * MiB, 1)
    pool_id, kept = allocator.new_pool_id(), []
    for _ in range(2):
        with allocator.capture(pool_id) as graph:
            kept += [graph, rig.chain(pool, x, 8 * MiB, steps=2)]
    stats = pool.stats()
    # Two outputs, and one temporary for both graphs.
    assert stats.by_pool[pool_id].allocated_bytes == 16 * MiB
    assert stats.by_pool[pool_id].frozen_bytes == stats.frozen_bytes == 8 * MiB
    assert stats.frozen_bytes_by_pool == {pool_id: 8 * MiB}
    for groups in (stats.by_pool, stats.by_stream, stats.by_size):
        assert sum(usage.reserved_bytes for usage in groups.values()) == stats.reserved_bytes


@pytest.mark.growth("chunks")
def test_it_prints_shows_and_converts(layout):
    stats = layout[0].stats()
    rows = [line.split() for line in str(stats).splitlines()]
    share = f"{stats.stranded_bytes / stats.reserved_bytes:.1%}"
    assert " ".join(rows[0]) == f"device 0: stranded share of reserved {share}"
    assert ["reserved", "34.0", "MiB"] in rows
    assert ["rounding", "124", "B"] in rows
    assert "<td>34.0 MiB</td>" in stats._repr_html_()
    plain = stats.to_dict()
    assert json.loads(json.dumps(plain)) == plain
    assert plain["by_size"]["large"]["stranded_bytes"] == 11 * MiB


def test_an_empty_pool(host):
    stats = host.pool().stats()
    assert (stats.reserved_bytes, stats.fragmentation, stats.free_histogram) == (0, 0, {})
    assert "default stream" not in str(stats)


def test_the_counts_of_bytes_follow_a_graph_without_a_survey(rig, cp):
    pool = rig.current_pool()
    source = rig.filled(pool, MiB, 1)
    with allocator.capture() as graph:
        rig.plus(pool, source, MiB, 1)
    graph.keep(pool.malloc(4 * MiB))
    stats = pool.stats()
    assert (pool.total_bytes(), pool.free_bytes()) == (stats.reserved_bytes, stats.free_bytes)
    assert pool.n_free_blocks() == stats.free_blocks
    graph.launch()
    graph.close()
    rig.synchronize()
    assert pool.used_bytes() == MiB
    assert pool.n_free_blocks() == pool.stats().free_blocks
