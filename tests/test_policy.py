"""The adaptive release policy, on programs that users have reported."""

import math
import random

import pytest

from tests.rigs import MiB, driver_calls


def test_a_tiny_block_does_not_strand_a_large_chunk(rig):
    pool = rig.pool()
    pool.malloc(512 * MiB)
    _tiny = pool.malloc(32)
    pool.trim()
    assert pool.total_bytes() <= 4 * MiB


def test_a_medium_block_does_not_strand_a_large_chunk(rig):
    pool = rig.pool()
    pool.malloc(512 * MiB)
    _medium = pool.malloc(3 * MiB)
    pool.trim()
    assert pool.total_bytes() <= 16 * MiB


def test_a_growing_array_leaves_no_trail(rig):
    pool = rig.pool()
    array = None
    for length in range(1, 202):
        array = pool.malloc(length * MiB)
    assert array.mem.size == 201 * MiB
    assert pool.stats().peak_reserved_bytes < 700 * MiB


def test_a_chunk_is_not_kept_whole_only_for_another_like_it_to_be_made(host):
    """An attention cache, with sizes at which a chunk for four blocks is worth keeping whole."""
    pool, cache = host.pool(), {}
    _weights = pool.malloc(100 * MiB)
    for length in range(256, 600):
        for layer in range(32):
            cache[layer] = pool.malloc(length * 112_128)
            [pool.malloc(length * 112_128) for _ in range(2)]
    stats = pool.stats()
    assert stats.peak_reserved_bytes < 1.5 * stats.peak_requested_bytes


@pytest.mark.parametrize("largest", [80 * MiB, 115 * MiB, 400 * MiB])
def test_results_that_pile_up_do_not_pin_the_chunks_of_temporaries(host, largest):
    pool, rng, results = host.pool(), random.Random(0), []
    for _ in range(200):
        size = int(largest * rng.uniform(0.9, 1))
        _temporaries = [pool.malloc(size) for _ in range(2)]
        results.append(pool.malloc(size // 64))
        del _temporaries
    stats = pool.stats()
    assert stats.peak_reserved_bytes < 1.5 * stats.peak_requested_bytes


def test_headroom_is_used_when_nothing_else_is_left(host):
    pool = host.pool(limit="102MiB")
    pool.malloc(100 * MiB)
    blocks = [pool.malloc(size * MiB) for size in (96, 2, 2, 2)]
    assert pool.used_bytes() == sum(block.mem.size for block in blocks) == 102 * MiB


def test_small_and_large_phases_do_not_add_up(host):
    pool = host.pool()
    for size, count in ((MiB // 4, 2048), (128 * MiB, 4), (MiB // 8, 4096)):
        blocks = [pool.malloc(size) for _ in range(count)]
        del blocks
    assert pool.stats().peak_reserved_bytes < 1.3 * 512 * MiB


def random_pass(pool, seed):
    rng, live = random.Random(seed), []
    width, largest = rng.choice([2, 4, 10, 40]), rng.choice([16, 64, 512]) * MiB
    for _ in range(rng.choice([5, 30, 100])):
        while live and (len(live) >= width or rng.random() < 0.35):
            live.pop(rng.randrange(len(live)))
        live.append(pool.malloc(int(math.exp(rng.uniform(math.log(MiB / 16), math.log(largest))))))
    return live[-1]


def falls_silent(pool, seed, carried):
    calls, state = [], []
    for _ in range(12):
        state[:] = [random_pass(pool, seed)][:carried]
        calls.append(driver_calls(pool))
    return calls[4] == calls[-1]


@pytest.mark.parametrize("carried", [False, True])
def test_a_loop_goes_silent_by_its_sixth_pass(host, carried):
    noisy = [seed for seed in range(40) if not falls_silent(host.pool(), seed, carried)]
    # An array that is carried over lands somewhere new each pass, and can split a hole late.
    assert len(noisy) <= (3 if carried and host.growth == "virtual" else 0)


def test_a_loop_that_keeps_results_does_not_thrash(host):
    pool, results = host.pool(), []
    for _ in range(100):
        pool.malloc(1024 * MiB)
        pool.malloc(400 * MiB)
        results.append(pool.malloc(2 * MiB))
    assert pool.stats().driver_frees < 15


def test_the_policy_releases_again_after_a_loop(host):
    pool = host.pool()
    for _ in range(10):
        blocks = [pool.malloc(8 * MiB) for _ in range(64)]
        del blocks
    _array = None
    for length in range(1, 200):
        _array = pool.malloc(length * MiB)
    assert pool.stats().peak_reserved_bytes < 1.3 * 512 * MiB


@pytest.mark.parametrize(
    "sizes", [[50 * MiB] * 2, [33 * MiB, 67 * MiB], [MiB] * 100, [512, 99 * MiB]]
)
def test_spare_bytes_do_not_keep_a_limit_from_being_filled(rig, sizes):
    # In virtual growth, small and large blocks each take whole pages.
    pool = rig.pool(limit="102MiB" if rig.growth == "virtual" and 512 in sizes else "100MiB")
    blocks = [pool.malloc(size) for size in sizes]
    assert pool.used_bytes() == sum(block.mem.size for block in blocks) == sum(sizes)


def test_a_long_job_with_random_sizes_stays_small_and_calms_down(host):
    pool, rng, calls, kept = host.pool(), random.Random(0), [], {}
    for _ in range(10):
        for _ in range(300):
            rows = rng.randint(1, 300) * MiB + rng.randrange(MiB)
            for name, share in enumerate([1, 2, 0.25, 2, 0.5, 1]):
                _temporary = pool.malloc(int(rows * share * 2))
                kept[name] = pool.malloc(int(rows * share))
        calls.append(driver_calls(pool))
    stats = pool.stats()
    # A page moves without waiting for the device, so virtual growth need not give way at all.
    # The mean request is 16 pages, so this allows about a tenth of them to move.
    per_request, footprint = (0.01, 1.6) if host.growth == "chunks" else (1.5, 1.08)
    assert calls[-1] - calls[-2] <= min(per_request * 3600, calls[0])
    assert stats.peak_reserved_bytes < footprint * stats.peak_allocated_bytes
