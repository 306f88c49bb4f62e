"""Arrays from `empty` in an ordered pool: what is written to them stays, at no cost in memory."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest

import allocator
from allocator.cache.tuning import Tuning
from allocator.graphs import memory, tables
from tests.graphs.test_ordered_pools import SIZE, SPARE, Program, address_of
from tests.rigs import KiB, MiB, operation_output

# On a GPU, the rig counts its mismatches in memory that is not the allocator's.
pytestmark = pytest.mark.filterwarnings("ignore:A graph uses device memory")

SIZES = [4 * KiB, 300 * KiB, 1500 * KiB, 3 * MiB + KiB, SIZE]


@pytest.fixture
def program(rig, cp):
    return Program(rig)


def temporary(program, size=SIZE):
    program.rig.fill((block := operation_output(program.pool, size)).ptr, size, 9)
    return block


def table_after_a_temporary(program, size, temporary_size):
    """Return a graph that checks the table for 77s, and the table."""
    with allocator.capture(program.pool_id) as graph:
        temporary(program, temporary_size)
        table = program.pool.malloc(size)
        temporary(program, temporary_size)
        program.rig.expect(table.ptr, size, 77)
    return graph, table


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("temporary_size", SIZES)
def test_a_table_is_not_overwritten_by_its_own_graph(program, size, temporary_size):
    graph, table = table_after_a_temporary(program, size, temporary_size)
    program.rig.fill(table.ptr, size, 77)
    table = address_of(table)
    for pair in program.pairs(2):
        graph.launch()
        assert program.run(pair)
    assert program.rig.holds(table, size, 77)
    assert program.rig.mismatches() == 0


def test_new_addresses_are_what_protects_it(program, monkeypatch):
    monkeypatch.setattr(memory, "is_in_operation", lambda: True)
    graph, table = table_after_a_temporary(program, SIZE, SIZE)
    program.rig.fill(table.ptr, SIZE, 77)
    graph.launch()
    assert program.rig.mismatches()


@pytest.mark.parametrize("tag", [None, "model"])
def test_a_table_can_be_filled_after_the_first_launch(program, tag):
    with allocator.tagged(tag) if tag else nullcontext():
        graph, table = table_after_a_temporary(program, SIZE, 2 * SIZE)
    graph.launch()
    program.rig.fill(table.ptr, SIZE, 77)
    graph.launch()
    assert program.rig.holds(table, SIZE, 77)


@pytest.mark.parametrize("size", SIZES)
def test_a_table_may_come_from_a_call_that_has_made_temporaries(program, size):
    rig, pool = program.rig, program.pool
    with allocator.capture(program.pool_id) as graph:
        for is_temporary in [True] * 20 + [False]:
            table = pool.malloc(size)
            if is_temporary:
                rig.fill(table.ptr, size, 9)
    rig.fill(table.ptr, size, 77)
    graph.launch()
    assert rig.holds(table, size, 77)


def test_a_block_that_is_freed_during_the_request_is_not_taken(program, monkeypatch):
    move_free_blocks = tables.move_free_blocks
    with allocator.capture(program.pool_id) as graph:
        live = [temporary(program)]

        def move_and_free(*arguments, **options):
            move_free_blocks(*arguments, **options)
            live.clear()

        monkeypatch.setattr(tables, "move_free_blocks", move_and_free)
        table = program.pool.malloc(SIZE)
    program.rig.fill(table.ptr, SIZE, 77)
    graph.launch()
    assert program.rig.holds(table, SIZE, 77)


def chain_of_custom_kernels(program):
    rig, pool, array = program.rig, program.pool, program.x
    array = rig.plus(pool, array, SIZE, 1)
    array = rig.plus(pool, array, SIZE, 1)
    array = rig.plus(pool, array, SIZE, 1)
    array = rig.plus(pool, array, SIZE, 1)
    array = rig.plus(pool, array, SIZE, 1)
    rig.expect(array.ptr, SIZE, 6)
    return address_of(array)


def test_temporaries_from_empty_cost_no_more_than_others(program):
    program.pool.set_limit(program.baseline + 2 * SIZE)
    graphs = [program.capture(lambda: chain_of_custom_kernels(program))[0] for _ in range(3)]
    for graph in graphs:
        graph.launch()
        assert (graph.shared_bytes, graph.private_bytes) == (2 * SIZE, 0)
    assert program.rig.mismatches() == 0


def test_one_graph_that_maps_a_page_twice_is_not_said_to_share_it(program):
    _graph = program.capture(lambda: chain_of_custom_kernels(program))
    assert program.pool.stats().shared_bytes_by_pool == {}


def test_nor_is_one_that_maps_it_in_two_ranges(program):
    steps = Tuning().least_scratch_range // SIZE + 10
    _graph = program.capture(lambda: program.rig.chain(program.pool, program.x, SIZE, steps))
    assert program.pool.stats().shared_bytes_by_pool == {}


@pytest.mark.parametrize("sizes", [(SIZE, 2 * SIZE, 4 * SIZE), (4 * SIZE, 2 * SIZE, SIZE)])
def test_pages_that_have_moved_still_count_for_their_pool_and_stream(program, sizes):
    rig, pool, graphs = program.rig, program.pool, []
    for size in sizes:
        make, hidden = program.capture(partial(rig.chain, pool, program.x, size, 5))
        graphs += [make, program.reader(hidden)[0]]
        del hidden
    for graph in graphs:
        graph.launch()
    stats = pool.stats()
    for outside in (stats.by_pool[None], stats.by_stream[None]):
        assert outside.reserved_bytes <= program.baseline + SPARE


def test_a_page_stays_shared_when_one_of_its_mappings_is_made_private(program):
    make, result = program.capture(lambda: chain_of_custom_kernels(program))
    read, copy = program.reader(result)
    make.launch()
    assert program.run(program.pair(10))
    read.launch()
    assert program.rig.holds(copy, KiB, 6)
    assert (make.shared_bytes, make.private_bytes) == (2 * SIZE, SIZE)


def layers(program, count):
    results = []
    for _ in range(count):
        temporary(program)
        results.append(program.pool.malloc(SIZE))
    return results


def test_the_temporaries_between_many_tables_share_their_pages(program):
    graph, results = program.capture(lambda: layers(program, 6))
    for value, table in enumerate(results):
        program.rig.fill(table.ptr, SIZE, value)
    graph.launch()
    assert all(program.rig.holds(table, SIZE, value) for value, table in enumerate(results))
    assert program.added == 7 * SIZE


def test_with_no_room_to_keep_them_apart_the_capture_raises(program):
    program.pool.set_limit(program.baseline + 2 * SIZE)
    with pytest.raises(allocator.OutOfMemoryError):
        program.capture(lambda: layers(program, 2))
    assert program.run(program.pair(10, SIZE // 2))


def test_the_temporaries_of_forked_streams_stay_apart(program):
    rig, side = program.rig, program.rig.new_stream()
    with allocator.capture(program.pool_id) as graph:
        side.wait_event(rig.current_stream().record())
        results = layers(program, 2)
        with side:
            results += layers(program, 2)
        rig.current_stream().wait_event(side.record())
    assert (graph.shared_bytes, graph.private_bytes) == (2 * SIZE, 4 * SIZE)


@pytest.mark.parametrize("size", [4 * KiB, SIZE])
def test_operations_reuse_addresses(program, size):
    with allocator.capture(program.pool_id):
        assert len({temporary(program, size).ptr for _ in range(100)}) == 1


@pytest.mark.parametrize("size", [50 * KiB, 300 * KiB, SIZE])
def test_a_long_loop_of_custom_kernels_reuses_its_pages(program, size):
    with allocator.capture(program.pool_id) as graph:
        result = program.rig.chain(program.pool, program.x, size, steps=200)
    graph.launch()
    assert program.rig.holds(result, size, 201)
    assert program.added <= 3 * max(size, 2 * MiB) + SPARE


def test_small_tables_fill_their_pages(program):
    with allocator.capture(program.pool_id):
        kept = [
            temporary(program, 600 * KiB) and program.pool.malloc(200 * KiB) for _ in range(100)
        ]
    assert program.added <= len(kept) * 200 * KiB + 2 * SPARE


@pytest.mark.gpu
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("how", ["empty", "empty_like", "ndarray", "renamed", "partial", "sum"])
def test_with_cupy(cp, size, how):
    allocator.install()
    x, renamed, holder = cp.ones(size, "B"), cp.ndarray, SimpleNamespace(sum=cp.ndarray)
    make = {
        "empty": lambda: cp.empty(size, "B"),
        "empty_like": lambda: cp.empty_like(x),
        "ndarray": lambda: cp.ndarray(size, "B"),
        "renamed": lambda: renamed(size, "B"),
        "partial": partial(cp.ndarray, size, "B"),
        "sum": lambda: holder.sum(size, "B"),
    }[how]
    with allocator.capture(allocator.new_pool_id(ordered=True)) as graph:
        offset = (x * 2 + 1).max()
        table = make()
        y = table + offset
    for value in (10, 20):
        table[:] = value
        graph.launch()
        assert y.min() == y.max() == value + 3


class Enhancer:
    """An image pipeline for plain CuPy, which allocates its tables when it first runs."""

    def __init__(self, cp):
        self.cp, self.tables = cp, None

    def smooth(self, image):
        from cupyx.scipy import ndimage

        edges = ndimage.sobel(ndimage.gaussian_filter(image, 2))
        if self.tables is None:
            self.tables = [self.cp.empty(shape, "f") for shape in (256, image.shape)]
        return self.cp.clip(image + edges, 0, 1) * self.tables[1]

    def tone(self, smooth):
        return self.tables[0].take((smooth * 255).astype("i"))

    def calibrate(self, gamma):
        curve, gain = self.tables
        curve[:], gain[:] = self.cp.linspace(0, 1, 256) ** gamma, 1 / gamma


@pytest.mark.gpu
def test_an_image_pipeline_gives_what_it_gives_eagerly(cp):
    allocator.install()
    pool_id, pipelines = allocator.new_pool_id(ordered=True), []
    for side in (64, 1500, 400, 2048):
        image, eager, captured = cp.random.rand(side, side, dtype="f"), Enhancer(cp), Enhancer(cp)
        eager.smooth(image)
        with allocator.capture(pool_id) as first:
            smooth = captured.smooth(image)
        with allocator.capture(pool_id) as second:
            result = captured.tone(smooth)
        del smooth
        pipelines.append((image, eager, captured, first, second, result))
    for gamma in (1.5, 2.2):
        for _, eager, captured, *_ in pipelines:
            eager.calibrate(gamma), captured.calibrate(gamma)
        for image, eager, _, first, second, result in pipelines * 2:
            first.launch(), second.launch()
            assert (result == eager.tone(eager.smooth(image))).all()
