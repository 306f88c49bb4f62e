"""Programs that once took many times their live bytes."""

import itertools
import random

import pytest

import allocator
from allocator.backends.simulator.dry import DryBackend
from benchmarks.programs_at_random import random_program
from tests.rigs import GiB, HostRig, MiB, driver_calls

virtual = pytest.mark.growth("virtual")


def ratio(pool):
    return pool.stats().peak_reserved_bytes / pool.stats().peak_requested_bytes


def dry(growth, **options):
    return allocator.Allocator(backend=DryBackend(80 * GiB), growth=growth, **options)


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


@virtual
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


@virtual
def test_pages_move_back_with_no_driver_call(rig):
    pool, calls = rig.pool(limit="24MiB"), []
    for step in range(30):
        walls = [rig.filled(pool, 4 * MiB, step) for _ in range(6)][::2]
        block = rig.filled(pool, 12 * MiB, step + 100)
        assert rig.all_hold(walls, 4 * MiB, step)
        assert rig.holds(block, 12 * MiB, step + 100)
        del walls, block
        calls.append(driver_calls(pool))
        pool.check()
    assert calls[4] == calls[-1]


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
    host.backend.await_idle = lambda device, seconds: False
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
    assert ratio(pool) < {"chunks": 1.6, "virtual": 1.12}[growth]
