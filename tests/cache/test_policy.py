"""The adaptive release policy, on programs that users reported or that waste memory easily."""

import itertools
import random
from functools import partial

import pytest

import allocator
from allocator.cache.tuning import TUNING
from allocator.device.simulator.backend import DryBackend
from benchmarks import workloads
from benchmarks.programs_at_random import random_loop, random_pass, random_program, random_stages
from tests.rigs import GiB, HostRig, MiB, cache_of, driver_calls, run_python


def ratio(pool):
    return pool.stats().peak_reserved_bytes / pool.stats().peak_requested_bytes


def dry(growth, **options):
    return allocator.Allocator(backend=DryBackend(80 * GiB), growth=growth, **options)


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


def last_pass_with_calls(pool, seed, carried):
    calls, state = [], []
    for _ in range(12):
        state[:] = [random_pass(pool.malloc, seed)][:carried]
        calls.append(driver_calls(pool))
    return calls.index(calls[-1]) + 1


@pytest.mark.parametrize("carried", [False, True])
def test_a_loop_soon_goes_silent(growth, carried):
    passes = [last_pass_with_calls(dry(growth), seed, carried) for seed in range(40)]
    late, very_late = (sum(last > limit for last in passes) for limit in (5, 8))
    if growth == "chunks":
        assert (late <= carried, very_late) == (True, 0)
    elif carried:  # That array lands somewhere new in each pass, which then needs other moves.
        assert (late <= 12, very_late <= 5) == (True, True)
    else:
        assert (late <= 1, very_late) == (True, 0)


@pytest.mark.parametrize("seed", range(20))
def test_a_loop_keeps_to_the_budget_in_virtual_growth(seed):
    random_loop((pool := dry("virtual")).malloc, seed)
    stats = pool.stats()
    assert stats.peak_reserved_bytes <= 1.08 * stats.peak_requested_bytes + 24 * MiB


@pytest.mark.parametrize(
    "program",
    [
        workloads.patches,
        workloads.levels,
        *(partial(random_loop, seed=seed) for seed in range(8)),
        *(partial(random_program, seed=seed, steps=30) for seed in range(4)),
        *(partial(random_stages, seed=seed) for seed in range(4)),
    ],
)
def test_no_request_grows_the_pool_by_much_more_than_it_needs(growth, program):
    pool = dry(growth)
    heap = cache_of(pool).heap

    def malloc(size):
        before, pointer = heap.reserved, pool.malloc(size)
        # A chunk may have room for the array to grow, or for a few more like it.
        needed = size * (1.2 if growth == "chunks" else 1)
        assert heap.reserved - before <= max(needed, heap.peak_live / 16) + 4 * MiB
        return pointer

    program(malloc)


def pipeline(pool, size):
    """Makes three arrays and two small ones, and trims the pool."""
    arrays = [pool.malloc(each) for each in (size, 4096, size // 2)]
    arrays[0] = pool.malloc(2 * size + 1)
    arrays[2] = pool.malloc(512)
    del arrays
    pool.trim()


@pytest.mark.parametrize("size", [6 * MiB, 40 * MiB, 700 * MiB])
def test_a_program_that_trims_after_each_step_makes_few_calls_for_each_array(growth, size):
    pool = dry(growth)
    for _ in range(2):
        pipeline(pool, size)
    before = pool.stats().driver_allocs
    for step in range(10):
        pipeline(pool, size - step * size // 100)
    assert pool.stats().driver_allocs - before <= 10 * (4 if growth == "chunks" else 6)
    assert pool.total_bytes() == 0


@pytest.mark.parametrize("piece", [300_000, 2_500_000])
def test_an_array_that_grows_again_after_each_trim_costs_no_more_than_at_first(piece):
    pool, calls, peaks = dry("chunks"), [], []
    for _ in range(8):
        before = driver_calls(pool)
        for length in range(1, 150):
            array = pool.malloc(length * piece)
        calls.append(driver_calls(pool) - before)
        peaks.append(pool.stats().peak_reserved_bytes)
        del array
        pool.trim()
    assert max(calls) <= 1.3 * calls[0]
    assert peaks[-1] <= 1.3 * peaks[0]


@pytest.mark.parametrize("size", [MiB // 8, MiB // 4])
def test_a_step_of_small_arrays_fits_beside_the_one_that_is_kept(growth, size):
    pool = dry(growth)
    for _ in range(3):
        pool.trim()
    _kept, before = pool.malloc(size), driver_calls(pool)
    for _ in range(10):
        [pool.malloc(size) for _ in range(5)]
        pool.trim()
    assert driver_calls(pool) == before


@pytest.mark.parametrize("trims", [1, 5])
def test_the_peak_before_a_trim_is_forgotten_once_the_trims_stop(growth, trims):
    pool = dry(growth)
    for _ in range(trims):
        pipeline(pool, 8 * GiB)
    for _ in range(TUNING.routine_trim * (trims > 1)):
        pool.malloc(2 * MiB)
    pool.reset_peak_stats()
    for length in range(100, 200):
        _array = pool.malloc(length * MiB)
    assert ratio(pool) < 1.4


def test_a_trim_with_nothing_to_release_does_not_wait_for_the_lock(growth):
    """This has a process of its own, since any earlier capture leaves work for a trim."""
    run_python(f"""
        from concurrent.futures import ThreadPoolExecutor
        import allocator
        from tests.rigs import MiB, cache_of

        pool = allocator.Allocator(backend="host", growth={growth!r})
        kept = pool.malloc(100)
        pool.malloc(8 * MiB)
        assert pool.trim() >= 8 * MiB
        pool.malloc(100)
        with ThreadPoolExecutor() as other_thread, cache_of(pool).lock:
            assert other_thread.submit(pool.trim).result(timeout=5) == 0
        del kept
        assert pool.trim() == 2 * MiB
    """)


def test_a_small_program_after_a_trim_does_not_pay_for_a_large_one():
    fresh, used = dry("virtual"), dry("virtual")
    random_program(used.malloc, 0)
    used.trim()
    before = driver_calls(used)
    for pool in (fresh, used):
        rng, arrays = random.Random(0), [None] * 8
        for _ in range(300):
            arrays[rng.randrange(8)] = pool.malloc(rng.randint(10 * MiB, 60 * MiB))
    assert driver_calls(used) - before <= 1.2 * driver_calls(fresh)


def test_an_array_that_grows_by_concatenation_makes_few_calls(growth):
    pool = dry(growth)
    for length in range(1, 202):
        _array = pool.malloc(length * 800_000)
    assert driver_calls(pool) <= (90 if growth == "chunks" else 320)
    assert ratio(pool) < (1.25 if growth == "chunks" else 1.05)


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
    per_request, footprint = (0.01, 1.7) if host.growth == "chunks" else (1.5, 1.08)
    assert calls[-1] - calls[-2] <= min(per_request * 3600, calls[0])
    assert stats.peak_reserved_bytes < footprint * stats.peak_allocated_bytes


@pytest.mark.parametrize(
    ("first", "pairs", "large", "small"),
    [(60, 1000, 58, 2), (20, 300, 30, 3), (8, 40, 180, 7), (40, 1, 100, 1.5), (30, 100, 250, 12)],
)
def test_a_small_block_does_not_pin_a_large_page(first, pairs, large, small):
    pool = dry("virtual")
    pool.malloc(first * GiB)
    blocks = [pool.malloc(int(size * MiB)) for _ in range(pairs) for size in (large, small)]
    del blocks[::2]
    pool.trim()
    assert pool.stats().stranded_bytes <= pairs * 2 * MiB
    assert pool.malloc(70 * GiB).mem.size == 70 * GiB
    pool.check()


@pytest.mark.parametrize("size", [4096, 2 * MiB, 5 * MiB])
def test_small_blocks_that_take_over_a_large_one_and_thin_out(size):
    pool = dry("virtual")
    pool.malloc(4 * GiB)
    kept = [pool.malloc(size) for _ in range(min(4 * GiB // size, 100_000))][::32]
    assert ratio(pool) < 1.08
    pool.trim()
    assert pool.stats().stranded_bytes <= len(kept) * 2 * MiB + (size > 4 * MiB) * 128 * MiB


@pytest.mark.growth("virtual")
def test_large_pages_give_way_to_small_ones_only_after_their_kernels(rig):
    pool, size = rig.pool(), 640 * MiB
    block = rig.filled(pool, size, 1)
    rig.stall()
    rig.expect(block.ptr + size - MiB, MiB, 1)
    del block
    blocks = [rig.filled(pool, MiB, 2) for _ in range(100)]
    assert (rig.mismatches(), rig.all_hold(blocks, MiB, 2)) == (0, True)
    assert pool.stats().driver_frees > 0
    assert ratio(pool) < 1.08


@pytest.mark.growth("virtual")
def test_a_loop_whose_pages_must_move_stays_within_its_limit(rig):
    pool = rig.pool(limit="24MiB")
    for step in range(30):
        walls = [rig.filled(pool, 4 * MiB, step) for _ in range(6)][::2]
        block = rig.filled(pool, 12 * MiB, step + 100)
        assert rig.all_hold(walls, 4 * MiB, step)
        assert rig.holds(block, 12 * MiB, step + 100)
        del walls, block
        pool.check()
    assert pool.stats().page_moves


@pytest.mark.parametrize("turn", [1, 7, 200])
@pytest.mark.parametrize("seed", range(3))
def test_work_that_rotates_through_ten_streams(turn, seed):
    backend, requests = DryBackend(80 * GiB), itertools.count()
    pool = allocator.Allocator(backend=backend, growth="virtual")

    def malloc(size):
        backend.use_stream(3 + next(requests) // turn % 10)
        return pool.malloc(size)

    random_program(malloc, seed, steps=40)
    assert ratio(pool) < 1.3


@pytest.mark.parametrize("count", [3, 8, 150])
def test_the_same_requests_on_ten_streams_in_turn(count):
    backend = DryBackend(80 * GiB)
    pool = allocator.Allocator(backend=backend, growth="virtual")
    for turn in range(60):
        backend.use_stream(3 + turn % 10)
        [pool.malloc((index + 1) * 600 * MiB // count**2) for index in range(count)]
    assert ratio(pool) < 1.3


def test_the_few_busy_streams_of_many_are_waited_for():
    pool, rng = (rig := HostRig()).pool(growth="virtual"), random.Random(0)
    for stream in [rig.new_stream() for _ in range(10)] * 5:
        with stream:
            [pool.malloc(rng.randint(20, 100) * MiB) for _ in range(10)]
        stream.synchronize()
    assert ratio(pool) < 1.3


def test_chunks_that_cannot_be_released_grow_geometrically():
    pool = (host := HostRig()).pool()
    host.backend.devices[0].becomes_idle = lambda seconds: False
    for size in range(64, 1000, 8):
        pool.malloc(size * MiB)
    assert ratio(pool) < 2.2


@pytest.mark.parametrize("carried", [False, True])
@pytest.mark.parametrize(
    "size_at",
    [
        lambda step: (step + 1) * MiB,
        lambda step: 100 * MiB + step * 100_000,
        lambda step: int(4 * MiB * 1.02**step),
        lambda step: (step + 1) * 77_777,
    ],
)
def test_a_temporary_that_grows_in_a_capture(host, cp, size_at, carried):
    pool = host.current_pool()
    with allocator.capture() as _graph:
        for step in range(200):
            _block = pool.malloc(size_at(step))
            _block = _block if carried else None
    assert ratio(pool) <= 4


@pytest.mark.parametrize("step", [20_000, MiB])
def test_a_temporary_that_grows_on_two_branches_in_turn(host, cp, step):
    pool, side = host.current_pool(), host.new_stream()
    with allocator.capture() as _graph:
        main = host.current_stream()
        for index in range(200):
            side.wait_event(main.record())
            with side if index % 2 else main:
                host.filled(pool, (index + 1) * step, 1)
            main.wait_event(side.record())
    assert ratio(pool) <= 2 * 4


@pytest.mark.parametrize("seed", range(8))
def test_a_long_job_stays_small(growth, seed):
    random_program((pool := dry(growth)).malloc, seed, steps=300)
    assert ratio(pool) < {"chunks": 1.7, "virtual": 1.08}[growth]
