"""Each rule in `Tuning` is turned off in turn, and some program must suffer for it."""

import random
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import pytest

import allocator
from allocator.cache import tuning
from allocator.cache.pages import Role
from allocator.device.simulator.backend import DryBackend
from benchmarks.programs_at_random import random_program
from benchmarks.recorded import replay
from tests.cache.test_policy import last_pass_with_calls
from tests.rigs import GiB, HostRig, KiB, MiB, cache_of

NEVER = 1 << 40

# Programs


def trace(name, passes=1, scale=1):
    return lambda rig, pool: [replay(name, pool.malloc, scale=scale) for _ in range(passes)]


def growing_array(rig, pool):
    for length in range(1, 202):
        _array = pool.malloc(length * MiB)


def small_arrays_under_a_tag(rig, pool):
    with allocator.tagged("a"):
        [pool.malloc(MiB) for _ in range(2048)]


def arrays_just_past_a_page(rig, pool):
    cache_of(pool).inventory.ceiling = 1 << 40  # `pages_in_ceiling` would hide this rule.
    with allocator.tagged("a"):
        [pool.malloc(size) for size in (8 * GiB, 2 * MiB)]


def tiny_growing_array(rig, pool):
    for length in range(1, 200):
        _array = pool.malloc(MiB + length * 16 * KiB)


def short_loops(rig, pool, seeds=range(20)):
    """Returns the number of loops that still called the driver after their fifth pass."""
    noisy = 0
    for seed in seeds:
        noisy += last_pass_with_calls(pool, seed, carried=False) > 5
        pool.trim()
        cache_of(pool).policy.forget()
    return noisy


def trimming_after_each_step(rig, pool):
    for _ in range(20):
        [pool.malloc(12 * MiB) for _ in range(4)]
        pool.trim()


def small_arrays_between_trims(rig, pool):
    """Returns the bytes that were taken from the driver."""
    taken = 0
    for _ in range(20):
        pool.malloc(KiB)
        taken += pool.trim()
    return taken


def concatenating(rig, pool, first=0):
    [pool.malloc(first // 10) for _ in range(10)]
    for length in range(1, 202):
        _array = pool.malloc(length * 800_000)


def batches(rig, pool, most=64 * MiB):
    rng = random.Random(5)
    for _ in range(200):
        size = rng.randint(most // 50, most)
        _x = pool.malloc(size)
        _temporaries = pool.malloc(size), pool.malloc(size)
        _y = pool.malloc(size)
        del _temporaries
        pool.malloc(size * 3 // 2)


def random_programs(rig, pool, seeds=range(10)):
    for seed in seeds:
        random_program(pool.malloc, seed)
        pool.trim()


def tiny_arrays_of_two_classes(rig, pool):
    for step in range(20):
        pool.malloc(4 * MiB - step * KiB)
        pool.malloc(KiB)


def huge_arrays(rig, pool):
    return [pool.malloc(2 * GiB) for _ in range(8)]


def thinning_out(rig, pool, size=20 * MiB, first=4 * GiB):
    """Once sizes have been seen to change, arrays take over large pages, and half of them go."""
    for step in range(10):
        pool.malloc(first + step * first // 50)
    kept = [pool.malloc(size) for _ in range(first // size)][::2]
    pool.trim()
    return kept


def a_small_result_after_a_large_temporary(rig, pool):
    kept = [pool.malloc(8 * GiB)]
    pool.malloc(2 * GiB)
    kept.append(pool.malloc(3 * MiB))
    pool.trim()
    return kept


def many_blocks_of_a_few_pages(rig, pool):
    return [pool.malloc(3 * MiB) for _ in range(2000)]


def random_sizes(rig, pool, most):
    rng, arrays = random.Random(0), [None] * 6
    for _ in range(500):
        arrays[rng.randrange(6)] = pool.malloc(rng.randint(most // 4, most))


def small_program(rig, pool):
    for size in (30 * MiB, MiB + 1):
        pool.malloc(size)


def growing_in_a_capture(rig, pool):
    with allocator.capture():
        growing_array(rig, pool)


def graph_with_large_scratch(rig, pool):
    return in_one_pool(pool, [lambda: pool.malloc(4 * GiB) and None])


def streams_that_are_slow_to_wait_for(rig, pool, count=16, least=20):
    with rig.slow_waits():
        for step, stream in enumerate([rig.new_stream() for _ in range(count)] * 30):
            with stream:
                [pool.malloc((least + step % 7 + step // count) * MiB) for _ in range(6)]


def short_tasks_on_new_streams(rig, pool):
    with rig.slow_waits(40e-6):
        for _ in range(300):
            with rig.new_stream():
                pool.malloc(20 * MiB), pool.malloc(20 * MiB)


def phases(rig, pool):
    """Each stage fills 2 GiB with one size, and leaves a result behind."""
    rng, results = random.Random(2), []
    for _ in range(30):
        size = rng.choice([3 * MiB, 20 * MiB, 300 * MiB, GiB])
        arrays = [pool.malloc(int(size * rng.uniform(0.9, 1.1))) for _ in range(2 * GiB // size)]
        results.append(pool.malloc(2 * MiB))
        del arrays


def loop_that_keeps_results(rig, pool):
    results = []
    for _ in range(100):
        [pool.malloc(20 * MiB) for _ in range(50)]
        pool.malloc(1024 * MiB)
        results.append(pool.malloc(2 * MiB))


def long_job(rig, pool, steps=3000):
    rng, kept = random.Random(0), {}
    for _ in range(steps):
        rows = rng.randint(1, 300) * MiB + rng.randrange(MiB)
        for name, share in enumerate([1, 2, 0.25, 2, 0.5, 1]):
            _temporary = pool.malloc(int(rows * share * 2))
            kept[name] = pool.malloc(int(rows * share))


def small_beside_a_large_array(rig, pool):
    _weights = pool.malloc(8 * GiB)
    pool.malloc(400 * MiB)
    pool.malloc(10 * MiB)


def filling_a_limit(rig, pool):
    pool.set_limit("1GiB")
    kept = [pool.malloc(800 * MiB), pool.malloc(12 * MiB)]
    with suppress(allocator.OutOfMemoryError):
        kept.append(pool.malloc(212 * MiB))


def thinning_out_under_a_limit(rig, pool):
    pool.set_limit("2GiB")
    for size in range(1000, 2000, 100):
        pool.malloc(size * MiB)
    _kept = [pool.malloc(68 * MiB) for _ in range(30)][::2]
    with suppress(allocator.OutOfMemoryError):
        pool.malloc(1000 * MiB)


def moving_pages(rig, pool, size=2 * MiB, steps=4000):
    pool.set_limit(6 * size)
    for step in range(steps):
        _walls = [pool.malloc(size) for _ in range(6)][::2]
        pool.malloc(3 * size - step * 512)
        del _walls


def busy_streams(rig, pool, count=8, size=64 * MiB, rounds=1):
    for stream in [rig.new_stream() for _ in range(count)] * rounds:
        with stream:
            pool.malloc(size)
            rig.stall()


def a_loop_on_two_streams(rig, pool):
    for stream in [rig.new_stream(), rig.new_stream()] * 30:
        with stream:
            pool.malloc(64 * MiB)


def behind_a_collective(rig, pool, steps=9):
    """Each step allocates while a kernel waits for the host."""
    rig.backend.devices[0].becomes_idle = lambda seconds: False
    for step in range(steps):
        rig.current_stream().spin_until(flag := threading.Event())
        pool.malloc(17 * MiB << step)
        flag.set()
        rig.synchronize()


def growing_beside_kernels(rig, pool):
    for step in range(40):
        rig.stall()
        pool.malloc((64 + 32 * step) * MiB)


def kernels_after_collectives(rig, pool):
    """Its kernels take 10 ms, and begin a minute after waits in vain have used up the patience."""
    becomes_idle, now = rig.backend.devices[0].becomes_idle, time.monotonic()
    behind_a_collective(rig, pool)
    pool.trim()
    pool.reset_peak_stats()
    rig.backend.devices[0].becomes_idle = lambda s: becomes_idle(s * (s >= 0.01))
    with mock.patch("time.monotonic", return_value=now + 60):
        growing_beside_kernels(rig, pool)


def filling_the_device(rig, pool, passes=1):
    for _ in range(passes):
        [pool.malloc(GiB) for _ in range(80)]
        pool.malloc(GiB)


def nearly_filling_a_small_device(rig, pool):
    for _ in range(3):
        [pool.malloc(600 * MiB) for _ in range(3)]


def short_lived_streams(rig, pool):
    for _ in range(3000):
        with rig.new_stream():
            pool.malloc(512)


def in_one_pool(pool, bodies):
    pool_id, kept = allocator.new_pool_id(), []
    for body in bodies:
        with allocator.capture(pool_id) as graph:
            kept.append((graph, body()))
    return kept


def graphs_with_small_outputs(rig, pool, size=128 * KiB, first=0):
    def body():
        _temporary = pool.malloc(first)
        return pool.malloc(size)

    return in_one_pool(pool, [body] * 20)


def graph_with_many_temporaries(rig, pool):
    return in_one_pool(pool, [lambda: len([pool.malloc(2 * MiB) for _ in range(40)])])


@contextmanager
def ordered_pool(rig):
    """Marking this many pages would fill the host's memory."""
    with mock.patch.multiple(
        type(rig.backend.copies),
        mark=mock.Mock(),
        copy_spans=mock.Mock(),
        have_mark=lambda _, spans, stream: [True] * len(spans),
    ):
        yield allocator.new_pool_id(ordered=True)


def small_results_among_temporaries(rig, pool):
    with ordered_pool(rig) as pool_id, allocator.capture(pool_id) as graph:
        results = [(pool.malloc(3 * MiB), pool.malloc(MiB)) for _ in range(30)]
        results[:] = [small for _, small in results]
    return graph.private_bytes


def sizes_captured_as_they_come(rig, pool):
    graphs = []
    with ordered_pool(rig) as pool_id:
        for size in range(450 * MiB, 100 * MiB, -50 * MiB):
            with allocator.capture(pool_id) as graph:
                arrays = [(pool.malloc(size), pool.malloc(size))[1] for _ in range(6)]
            del arrays
            graph.launch()
            graphs.append(graph)
    return pool.total_bytes()


def graphs_dropped_one_by_one(rig, pool):
    kept = []
    for _ in range(20):
        in_one_pool(pool, [lambda: pool.malloc(2 * MiB)])
        kept.append(pool.malloc(2 * MiB))


def small_warm_ups(rig, pool):
    for _ in range(20):
        pool.malloc(4 * KiB)
        cache_of(pool).release_spare()


# Costs


def peak(pool):
    return pool.stats().peak_reserved_bytes


def reserved(pool):
    return pool.total_bytes()


def calls(pool):
    return pool.stats().driver_calls


def misses(pool):
    return pool.stats().cache_misses


def waits(pool):
    return pool.stats().device_waits


def failures(pool):
    return pool.stats().failures


def arenas(pool):
    return len(cache_of(pool).arenas)


def ranges(pool):
    return sum(map(len, cache_of(pool).ranges.by_role.values()))


def mappings(pool):
    return sum(len(span.pages) for span in cache_of(pool).ranges.by_role[Role.GROWTH])


class Case(NamedTuple):
    """With `off` in place of the tuned value, the program's cost is `factor` times as high."""

    off: float
    program: object
    cost: object
    """A function of the pool, or None for what the program returns."""
    factor: float
    options: dict | None = None


WITH_STREAMS = {
    small_results_among_temporaries,
    sizes_captured_as_they_come,
    busy_streams,
    a_loop_on_two_streams,
    growing_in_a_capture,
    graph_with_large_scratch,
    streams_that_are_slow_to_wait_for,
    short_tasks_on_new_streams,
    growing_beside_kernels,
    kernels_after_collectives,
    short_lived_streams,
    graphs_with_small_outputs,
    graph_with_many_temporaries,
    graphs_dropped_one_by_one,
}
VIRTUAL = {"growth": "virtual"}
LARGE_PAGES = {"growth": "virtual", "page_size": GiB}
CASES = {
    "short_loop": Case(0, short_loops, None, 3, VIRTUAL),
    "settling_pass": Case(NEVER, short_loops, None, 3, VIRTUAL),
    "routine_trim": Case(-1, trimming_after_each_step, calls, 2, VIRTUAL),
    "first_small_chunk": Case(0, small_arrays_between_trims, None, 2),
    "packed_share": Case(0, trace("torch_resnet"), calls, 1.5),
    "near_fit": Case(1, concatenating, calls, 5, VIRTUAL),
    "room_to_grow": Case(0, concatenating, calls, 2),
    "spare_below_peak": Case(0, partial(concatenating, first=GiB), calls, 1.5),
    "capture_growth": Case(0, growing_in_a_capture, peak, 10),
    "spare_share_of_room": Case(1, filling_a_limit, failures, 2),
    "chunk_budget": Case(NEVER, growing_array, peak, 10),
    "least_slack": Case(0, tiny_growing_array, calls, 1.3),
    "least_release": Case(0, random_programs, calls, 1.1),
    "always_split": Case(0, small_program, calls, 2),
    "negligible_share": Case(0, small_beside_a_large_array, calls, 1.2),
    "oversize": Case(NEVER, a_small_result_after_a_large_temporary, reserved, 1.2),
    "stranded_share": Case(NEVER, trace("cupy_linalg", scale=2.5), peak, 1.2),
    "stranded_in_ceiling": Case(NEVER, trace("cupy_images", scale=2.5), calls, 1.5),
    "loosening": Case(0, long_job, calls, 1.2),
    "requests_per_release": Case(1, loop_that_keeps_results, calls, 2),
    "releases_in_a_burst": Case(0, partial(random_programs, seeds=[24]), peak, 1.05),
    "dwarfing": Case(NEVER, phases, peak, 1.1),
    "hoard_share": Case(NEVER, busy_streams, peak, 2),
    "least_hoard": Case(0, partial(busy_streams, count=6, size=8 * MiB), waits, 2),
    "losses_tolerated": Case(NEVER, partial(busy_streams, rounds=40), waits, 2),
    "few_streams": Case(0, a_loop_on_two_streams, waits, 2),
    "stall_share": Case(NEVER, streams_that_are_slow_to_wait_for, waits, 2),
    "serial_turns": Case(NEVER, partial(streams_that_are_slow_to_wait_for, least=70), peak, 2),
    "least_serial": Case(0, streams_that_are_slow_to_wait_for, waits, 2),
    "full_stall_credit": Case(1, short_tasks_on_new_streams, waits, 2),
    "blocks_unshared": Case(0, streams_that_are_slow_to_wait_for, calls, 2, VIRTUAL),
    "streams_remembered": Case(NEVER, short_lived_streams, arenas, 2),
    "patience": Case(0, growing_beside_kernels, peak, 2.5),
    "patience_regained": Case(0, kernels_after_collectives, peak, 2.5),
    "headroom": Case(0, filling_the_device, reserved, 10),
    "headroom_in_device": Case(1, nearly_filling_a_small_device, calls, 1.5),
    "headroom_backoff": Case(1, partial(filling_the_device, passes=30), calls, 3),
    "page_budget": Case(NEVER, phases, peak, 1.2, VIRTUAL),
    "page_leeway": Case(0, trace("cupy_tables", 3), calls, 1.1, VIRTUAL),
    "least_page_slack": Case(0, tiny_arrays_of_two_classes, calls, 2, VIRTUAL),
    "slack_for_a_block": Case(0, partial(batches, most=4 * MiB), calls, 1.1, VIRTUAL),
    "least_dedicated": Case(NEVER, huge_arrays, calls, 50, VIRTUAL),
    "dedicated_releases": Case(NEVER, batches, waits, 5, VIRTUAL),
    "gaps_kept": Case(0, concatenating, calls, 5, VIRTUAL),
    "blocks_ahead": Case(0, many_blocks_of_a_few_pages, misses, 2, VIRTUAL),
    "largest_page": Case(
        NEVER, partial(thinning_out, size=300 * MiB, first=16 * GiB), reserved, 1.1, VIRTUAL
    ),
    "pages_in_block": Case(1, thinning_out, reserved, 1.2, VIRTUAL),
    "exempt_share": Case(0, trace("cupy_images"), calls, 1.15, VIRTUAL),
    "pages_in_peak": Case(1, partial(random_sizes, most=40 * MiB), peak, 1.02, VIRTUAL),
    "pages_in_tag": Case(NEVER, small_arrays_under_a_tag, calls, 4),
    "largest_tagged_page": Case(NEVER, arrays_just_past_a_page, peak, 1.02),
    "pages_in_ceiling": Case(1, thinning_out_under_a_limit, failures, 2, VIRTUAL),
    "least_range": Case(2 * MiB, growing_array, ranges, 2, VIRTUAL),
    "most_stale": Case(NEVER, moving_pages, mappings, 1.5, VIRTUAL),
    "most_ranges": Case(NEVER, partial(moving_pages, size=GiB), ranges, 2, LARGE_PAGES),
    "least_shared_block": Case(
        0, partial(graphs_with_small_outputs, size=512, first=MiB - 512), peak, 1.2
    ),
    "private_allowance": Case(0, graphs_with_small_outputs, peak, 2),
    "least_large_scratch": Case(0, small_results_among_temporaries, None, 1.5),
    "pages_in_scratch": Case(NEVER, graph_with_large_scratch, calls, 10),
    "pages_in_ordered_scratch": Case(64, sizes_captured_as_they_come, None, 1.05),
    "least_scratch_range": Case(0, graph_with_many_temporaries, ranges, 2),
    "least_retired": Case(0, graphs_dropped_one_by_one, waits, 2),
    "least_spare": Case(0, small_warm_ups, calls, 2),
}


def cost_of(case):
    program = getattr(case.program, "func", case.program)
    capacity = 2 * GiB if program is nearly_filling_a_small_device else 80 * GiB
    rig = HostRig(None if program in WITH_STREAMS else DryBackend(capacity))
    pool = rig.current_pool(**case.options or {})
    result = case.program(rig, pool)
    return case.cost(pool) if case.cost else result


def test_every_rule_has_a_case():
    assert list(CASES) == [field.name for field in fields(tuning.Tuning)]


@pytest.mark.parametrize("rule", CASES)
def test_a_program_suffers_without_the_rule(cp, monkeypatch, rule):
    case = CASES[rule]
    tuned = cost_of(case)
    monkeypatch.setattr(tuning, "TUNING", replace(tuning.TUNING, **{rule: case.off}))
    untuned = cost_of(case)
    assert untuned > tuned
    assert untuned >= case.factor * tuned
