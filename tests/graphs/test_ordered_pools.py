"""Ordered pools: what they share, what they keep private, and which launches they refuse."""

import gc
import random
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest

import allocator
from allocator.graphs.handovers import Handover, Handovers, OrderedGraph
from allocator.graphs.ordered_pages import OrderedPages
from allocator.graphs.ordered_pools import OrderedScratch
from tests.commands import invoke
from tests.rigs import KiB, MiB

SIZE = 8 * MiB
SPARE = 4 * MiB  # The chunks that hold the graphs' small results.


class Pair(NamedTuple):
    """One graph makes x + amount, and the other copies its last bytes to `result`."""

    make: object
    read: object
    result: object
    hidden: object  # Only its address.
    value: int


class Program:
    def __init__(self, rig, **options):
        self.rig, self.pool = rig, rig.current_pool(**options)
        self.pool_id = allocator.new_pool_id(ordered=True)
        self.x = rig.filled(self.pool, 4 * SIZE, 1)
        rig.synchronize()
        self.baseline = self.pool.total_bytes()

    def capture(self, body, pool_id=None):
        with allocator.capture(pool_id or self.pool_id) as graph:
            result = body()
        return graph, result

    def made(self, amount, size=SIZE):
        return self.capture(lambda: self.rig.plus(self.pool, self.x, size, amount))

    def reader(self, array, size=SIZE, pool_id=None):
        end = SimpleNamespace(ptr=array.ptr + size - KiB)
        return self.capture(lambda: self.rig.plus(self.pool, end, KiB, 0), pool_id)

    def pair(self, amount, size=SIZE):
        make, hidden = self.made(amount, size)
        return Pair(make, *self.reader(hidden, size), address_of(hidden), 1 + amount)

    def pairs(self, count):
        return [self.pair(10 * (1 + n)) for n in range(count)]

    def is_right(self, pair):
        return self.rig.holds(pair.result, KiB, pair.value)

    def run(self, pair):
        pair.make.launch(), pair.read.launch()
        return self.is_right(pair)

    @property
    def added(self):
        return self.pool.total_bytes() - self.baseline


def address_of(array):
    return SimpleNamespace(ptr=array.ptr)


@pytest.fixture
def program(rig, cp):
    return Program(rig)


@pytest.mark.parametrize("order", ["largest first", "smallest first", "shuffled"])
def test_what_passes_between_graphs_is_shared_even_at_the_peak(program, order):
    sizes = sorted(range(2, 33, 2), reverse=order == "largest first")
    if order == "shuffled":
        random.Random(0).shuffle(sizes)
    program.pool.set_limit(program.baseline + 32 * MiB + SPARE)
    pairs = [program.pair(size, size * MiB) for size in sizes]
    assert all(program.run(pair) for pair in random.Random(1).sample(pairs * 3, 48))


def test_a_pool_that_is_not_ordered_shares_none_of_it(program):
    program.pool_id = allocator.new_pool_id()
    pairs = program.pairs(4)
    for graph in [pair.make for pair in pairs] + [pair.read for pair in pairs] * 2:
        graph.launch()
    assert all(map(program.is_right, pairs))
    assert program.added >= 4 * SIZE


@pytest.mark.parametrize("sizes", [range(2, 33, 2), range(32, 0, -2)])
@pytest.mark.parametrize("limited", [False, True])
def test_a_server_may_capture_each_size_as_it_first_meets_it(program, sizes, limited):
    pairs = []
    program.pool.set_limit(limited * (program.baseline + 32 * MiB + SPARE))
    for size in sizes:
        pairs.append(program.pair(size, size * MiB))
        assert program.run(pairs[-1])
        assert program.run(pairs[0])
    assert program.added <= 32 * MiB + SPARE
    assert program.pool.stats().host_bytes == 0


@pytest.mark.parametrize("output", ["dropped", "kept", "closed"])
def test_a_capture_with_no_room_loses_no_result_of_an_earlier_launch(program, output):
    rig, pool, (earlier, result) = program.rig, program.pool, by_address(program, 5)
    earlier.launch()
    pool.set_limit(pool.total_bytes())
    graph, array = program.made(20)
    assert rig.holds(result, SIZE, 6)
    if output == "kept":
        with pytest.raises(allocator.OutOfMemoryError, match="need pages of their own"):
            graph.launch()
        pool.set_limit(0)
        graph.launch(), earlier.launch()
        assert rig.holds(array, SIZE, 21)
    else:
        del array
        graph = graph if output == "dropped" else None
        program.capture(tuple)[0].launch()
    assert rig.holds(result, SIZE, 6)
    assert pool.stats().host_bytes == 0


@pytest.mark.parametrize("first", ["largest", "smallest", "either"])
def test_live_outputs_are_private_and_cost_only_their_own_size(program, first):
    rig, pool, steps = program.rig, program.pool, []
    sizes = [4 * SIZE] * 8 if first == "either" else range(4 * MiB, 4 * SIZE + 1, 4 * MiB)
    for amount, size in enumerate(sorted(sizes, reverse=first == "largest")):
        make, hidden = program.made(amount, size)
        read, output = program.capture(lambda h=hidden: rig.plus(pool, h, 2 * MiB, 100))
        steps.append((make, read, output))
        del hidden
    for make, read, _ in random.Random(0).sample(steps, 8):
        make.launch(), read.launch()
    assert all(rig.holds(output, 2 * MiB, 101 + n) for n, (*_, output) in enumerate(steps))
    assert program.added == 4 * SIZE + 8 * 2 * MiB


def test_small_results_among_large_temporaries_fill_their_pages(program):
    rig, pool, results = program.rig, program.pool, []
    with allocator.capture(program.pool_id) as graph:
        array = program.x
        for _ in range(16):
            array = rig.plus(pool, array, SIZE, 1)
            results.append(rig.plus(pool, array, 512 * KiB, 0))
        del array
    assert graph.private_bytes + graph.shared_bytes <= 2 * SIZE + 9 * MiB


@pytest.mark.parametrize("part", ["all", "one byte", "zeros"])
@pytest.mark.parametrize("when", ["before the drop", "by its address"])
@pytest.mark.parametrize("has_run", [False, True])
def test_a_table_that_is_filled_outside_and_dropped_stays_private(program, part, when, has_run):
    rig, pool, earlier = program.rig, program.pool, program.pairs(2)
    assert not has_run or program.run(earlier[0])
    _maker, table = program.capture(lambda: pool.malloc(SIZE))
    read, result = program.reader(table)
    size, value, end = 1 if part == "one byte" else SIZE, 77 * (part != "zeros"), table.ptr + SIZE
    table = table if when == "before the drop" else None
    with rig.new_stream():
        rig.stall(20)
        rig.fill(end - size, size, value)
    del table
    for pair in earlier + program.pairs(2):
        assert program.run(pair)
        read.launch()
        assert rig.holds(SimpleNamespace(ptr=result.ptr + KiB - 1), 1, value)


def test_the_mark_is_what_protects_such_a_table(program, monkeypatch):
    monkeypatch.setattr(OrderedPages, "have_mark", lambda _, spans: [True] * len(spans))
    _maker, table = program.capture(lambda: program.pool.malloc(SIZE))
    read, result = program.reader(table)
    program.rig.fill(table.ptr, SIZE, 77)
    del table
    assert program.run(program.pair(10))
    read.launch()
    assert not program.rig.holds(result, KiB, 77)


def test_an_array_that_a_launch_has_written_stays_private_once_dropped(program):
    make, hidden = program.made(5)
    read, result = program.reader(hidden)
    make.launch(), read.launch()
    del hidden
    assert all(map(program.run, program.pairs(2)))
    read.launch()
    assert program.rig.holds(result, KiB, 6)


def interleaved(program, pairs):
    for graph in [pair.make for pair in pairs] + [pair.read for pair in pairs]:
        graph.launch(program.rig.new_stream())
    program.rig.synchronize()
    return [*map(program.is_right, pairs)]


def test_an_unread_array_gets_its_own_pages_in_time(program):
    pairs = program.pairs(3)
    assert all(interleaved(program, pairs) + interleaved(program, pairs[::-1]))
    assert program.added <= 3 * SIZE + SPARE


def test_that_is_what_keeps_interleaved_launches_right(program, monkeypatch):
    monkeypatch.setattr(Handovers, "in_the_way_of", lambda *_: {})
    assert interleaved(program, program.pairs(3)) == [False, False, True]


def test_reading_what_has_been_overwritten_raises_and_names_the_graphs_and_the_line(program):
    first, second = program.pairs(2)
    assert program.run(first)
    assert program.run(second)
    for _ in range(2):
        with pytest.raises(RuntimeError) as caught:
            first.read.launch()
    ids = [int(each) for each in re.findall(r"graph (\d+) \(captured at ", str(caught.value))]
    assert ids == [first.read.id, first.make.id, second.make.id]
    assert re.search(r"reads the array from \S*rigs.py:\d+ in plus", str(caught.value))
    assert program.run(first)


def test_a_graph_that_has_died_is_still_known_to_have_overwritten_it(program):
    first, second = program.pairs(2)
    assert all(map(program.run, (first, second)))
    second.make.close(), second.read.close()
    program.pool.trim()
    with pytest.raises(RuntimeError, match=f"graph {second.make.id} .* has overwritten"):
        first.read.launch()


def test_an_array_that_is_read_twice_is_kept_from_then_on(program):
    first, second = program.pairs(2)
    assert program.run(first)
    first.read.launch()
    assert program.run(second)
    first.read.launch()
    assert program.is_right(first)


@pytest.mark.parametrize("other_is", ["unread", "read"])
def test_a_graph_that_writes_an_array_before_its_maker_has_run_harms_no_other(program, other_is):
    _make, buffer = program.made(5)
    write, _ = program.capture(partial(program.rig.fill, buffer.ptr, SIZE, 77))
    del buffer
    other = program.pair(10)
    other.make.launch()
    if other_is == "read":
        other.read.launch()
    write.launch(), other.read.launch()
    assert program.is_right(other)


def test_each_of_several_readers_is_waited_for(program):
    make, hidden = program.made(5)
    readers = [program.reader(hidden) for _ in range(2)]
    del hidden
    other = program.pair(10)
    make.launch(), readers[0][0].launch()
    assert program.run(other)
    readers[1][0].launch()
    assert all(program.rig.holds(result, KiB, 6) for _, result in readers)


def test_with_no_room_an_unread_array_is_overwritten_and_its_reader_raises(program):
    first, second = program.pairs(2)
    assert program.run(second)
    program.pool.set_limit(program.pool.total_bytes())
    for _ in range(2):
        first.make.launch()
        assert program.run(second)
        with pytest.raises(RuntimeError, match="has overwritten"):
            first.read.launch()
    assert program.run(first)


def test_arrays_that_nobody_reads_are_shared_again_when_memory_runs_out(program):
    pairs = program.pairs(4)
    for pair in pairs * 2:  # As in inference, with backward graphs that never run.
        pair.make.launch()
    assert program.added >= 4 * SIZE
    program.pool.set_limit(program.pool.total_bytes())
    with pytest.raises(allocator.OutOfMemoryError):  # A request that cannot fit takes nothing.
        program.pool.malloc(8 * SIZE)
    assert program.added >= 4 * SIZE
    _other = program.rig.filled(program.pool, 2 * SIZE, 0)
    pairs[-1].read.launch()
    assert program.is_right(pairs[-1])
    with pytest.raises(RuntimeError, match="has overwritten"):
        pairs[0].read.launch()
    assert all(map(program.run, pairs))


def by_address(program, amount):
    graph, output = program.made(amount)
    return graph, address_of(output)


def test_outputs_that_are_held_by_address_are_shared_and_outlast_all_but_a_launch(program):
    rig, pool, graphs = program.rig, program.pool, [by_address(program, n) for n in range(4)]
    for n, (graph, output) in enumerate(graphs):
        graph.launch()
        assert rig.holds(output, SIZE, 1 + n)
    assert program.added == SIZE
    pool.set_limit(pool.total_bytes() + SIZE + SPARE)
    graphs += [by_address(program, n) for n in (4, 5)]
    with pytest.raises(allocator.OutOfMemoryError):
        pool.malloc(2 * SIZE)
    for step in (pool.trim, pool.offload, pool.restore):
        step()
        assert rig.holds(output, SIZE, 4)


def test_an_output_that_is_dropped_after_every_capture_is_as_safe_as_a_live_one(program):
    rig, pool = program.rig, program.pool
    older, _ = program.capture(lambda: rig.plus(pool, program.x, SIZE, 9) and None)
    graph, output = by_address(program, 1)
    graph.launch(), older.launch()
    assert rig.holds(output, SIZE, 2)


@pytest.mark.parametrize("reader_is", ["in the pool", "in another"])
def test_a_graph_may_be_given_the_address_of_a_dropped_array(program, reader_is):
    (make, hidden), other = by_address(program, 5), program.pair(10)
    pool_id = allocator.new_pool_id() if reader_is == "in another" else None
    read, result = program.reader(hidden, pool_id=pool_id)
    make.launch()
    make.close()
    program.pool.trim()
    assert program.run(other)
    read.launch()
    assert program.rig.holds(result, KiB, 6)


@pytest.mark.parametrize("dropped", ["in its capture", "afterwards"])
def test_such_a_graph_raises_if_the_array_was_overwritten_before_its_capture(program, dropped):
    rig, pool = program.rig, program.pool
    if dropped == "afterwards":
        make, hidden = by_address(program, 5)
    else:
        make, hidden = program.capture(lambda: address_of(rig.plus(pool, program.x, SIZE, 5)))
    other, _ = program.capture(lambda: rig.filled(pool, SIZE, 9) and None)
    make.launch(), other.launch()
    read, result = program.reader(hidden)
    with pytest.raises(RuntimeError, match=f"graph {other.id} .* has overwritten"):
        read.launch()
    make.launch(), other.launch(), read.launch()
    assert rig.holds(result, KiB, 6)


@pytest.mark.parametrize("size", [KiB, SIZE])
def test_or_that_of_an_array_which_was_dropped_inside_its_capture(program, size):
    rig, pool = program.rig, program.pool
    make, hidden = program.capture(lambda: address_of(rig.plus(pool, program.x, size, 5)))

    def body():
        rig.filled(pool, 2 * SIZE, 9)
        return rig.plus(pool, hidden, KiB, 0)

    (read, result), other = program.capture(body), program.pair(10)
    make.launch()
    assert program.run(other)
    make.close()
    pool.trim()
    _bystanders = rig.bystanders(pool, KiB)
    for _ in range(2):
        read.launch()
        assert rig.holds(result, KiB, 6)


@pytest.mark.parametrize("filled_outside", [False, True])
def test_hundreds_of_graphs_of_small_arrays_share_them(program, filled_outside):
    rig, pool, pipelines = program.rig, program.pool, []
    for size in range(200 * KiB, 0, -10 * KiB):
        graphs, array = [], program.x
        for _ in range(15):
            with allocator.capture(program.pool_id) as graph:
                array = rig.chain(pool, array, size, 3)
            graphs.append(graph)
            if filled_outside:
                rig.fill(array.ptr, 1, 0)
        read, result = program.reader(array, size)
        pipelines.append(([*graphs, read], result))
    del array
    for graphs, _ in random.Random(0).sample(pipelines, len(pipelines)):
        for graph in graphs:
            graph.launch()
    assert all(rig.holds(result, KiB, 46) for _, result in pipelines)
    # All of the arrays come to 92 MiB, and those that outlive their captures to a third of that.
    assert program.added <= (40 if filled_outside else 8) * MiB


def test_small_outputs_do_not_cost_a_page_each_even_if_their_line_makes_temporaries_too(program):
    kept = []
    for number in range(200):
        graph, output = program.made(1, 4 * KiB)
        kept.append((graph, output if number % 3 == 0 else None))
        del output
    assert program.added <= 8 * MiB


def test_an_input_that_is_written_by_address_before_the_first_launch_is_not_lost(program):
    first = program.pair(10)
    _graph, _live = program.made(20)
    program.rig.stall(20)
    program.rig.fill(first.hidden.ptr, SIZE, 77)
    first.read.launch()
    assert program.rig.holds(first.result, KiB, 77)


def test_nor_is_one_that_was_dropped_inside_its_capture(program):
    _make, hidden = program.capture(lambda: address_of(program.pool.malloc(SIZE)))
    read, result = program.reader(hidden)
    _graph, _live = program.made(20)
    program.rig.fill(hidden.ptr, SIZE, 77)
    read.launch()
    assert program.rig.holds(result, KiB, 77)


@pytest.mark.parametrize("reader_is", ["in another pool", "CuPy's", "unreadable"])
@pytest.mark.filterwarnings("ignore:A graph could not be scanned")
def test_an_array_that_an_unchecked_graph_uses_stays_private(program, reader_is):
    rig, pool, (make, hidden) = program.rig, program.pool, program.made(5)

    def body():
        if reader_is == "unreadable":
            rig.unreadable()
        return rig.plus(pool, hidden, KiB, 0)

    pool_id = allocator.new_pool_id() if reader_is == "in another pool" else None
    read, result = rig.captured(body) if reader_is == "CuPy's" else program.capture(body, pool_id)
    hidden = None
    other = program.pair(10)
    make.launch(), read.launch()
    assert program.run(other)
    read.launch()
    assert rig.holds(result, KiB, 6)


def test_a_reader_outlives_its_maker_and_then_everything_goes(program):
    first, second = program.pairs(2)
    first.make.launch()
    first.make.close()
    program.pool.trim()
    assert program.run(second)
    first.read.launch()
    assert program.is_right(first)
    del first, second, program.x
    program.pool.trim()
    assert program.pool.total_bytes() == 0


def test_a_dead_reader_keeps_no_maker_so_a_chain_of_captures_does_not_pile_up(program):
    rig, pool, (graph, array) = program.rig, program.pool, program.made(0)
    for _ in range(20):
        previous = graph
        graph, array = program.capture(lambda last=array: rig.plus(pool, last, SIZE, 1))
        program.capture(tuple)
        del previous
    pool.trim()
    assert len(pool.snapshot().graphs) == 2


def test_a_live_output_outlives_a_graph_that_never_ran(program):
    rig, older = program.rig, program.pair(10)
    graph, output = program.made(20)
    graph.close()
    rig.fill(output.ptr, SIZE, 77)
    program.pool.check()
    assert program.run(older)
    assert rig.holds(output, SIZE, 77)


def test_a_launch_with_no_room_for_live_outputs_raises_and_can_be_repeated(program):
    (first, _), (second, output) = by_address(program, 1), program.made(2)
    program.pool.set_limit(program.pool.total_bytes())
    with pytest.raises(allocator.OutOfMemoryError, match="need pages of their own") as caught:
        second.launch()
    assert "pool id" not in str(caught.value)
    program.pool.set_limit(0)
    second.launch(), first.launch()
    assert program.rig.holds(output, SIZE, 3)


def test_a_tags_outputs_can_be_offloaded_at_once(program):
    other = program.pair(10)
    with allocator.tagged("model"):
        graph, output = program.made(20)
    assert program.pool.offload("model") == SIZE
    graph.launch()
    assert program.run(other)
    assert program.rig.holds(output, SIZE, 21)


def test_an_unread_array_is_kept_by_a_discard_and_a_capture_may_follow_one(program):
    pairs, pool = program.pairs(2), program.pool
    _large, _ = by_address(program, 0), program.pair(1, 2 * SIZE)
    pairs[0].make.launch()
    pool.offload(discard=True)
    with allocator.capture(program.pool_id) as graph:
        program.rig.filled(pool, 4 * SIZE, 0)
    pool.restore()
    graph.launch(), pairs[0].read.launch()
    assert program.is_right(pairs[0])


def test_a_capture_beside_a_kernel_that_waits_for_the_host_shares_later(program):
    pairs = [program.pair(10)]
    with program.rig.spinning():
        pairs.append(program.pair(20))
    assert all(map(program.run, pairs + program.pairs(2)))
    assert program.added <= 2 * SIZE + SPARE


def test_graphs_whose_outputs_are_alive_can_first_run_beside_such_a_kernel(program):
    older, _ = program.capture(lambda: program.rig.filled(program.pool, SIZE, 9) and None)
    graph, output = program.made(20)
    with program.rig.spinning():
        graph.launch(), older.launch()
    assert program.rig.holds(output, SIZE, 21)


def test_an_array_that_a_graph_is_rebound_to_stays_private(program, xp):
    x, old = xp.full(SIZE // 4, 1), xp.full(SIZE // 4, 0)
    read, result = program.capture(lambda: xp.add(old, 1))
    make, new = program.capture(lambda: xp.add(x, 5))
    read.rebind(old, new)
    del new
    other = program.pair(10)
    make.launch(), read.launch()
    assert program.run(other)
    read.launch()
    assert xp.asnumpy(result).max() == xp.asnumpy(result).min() == 7


def test_threads_capture_and_launch_in_one_pool_at_once(program):
    def work(amount):
        with program.rig.new_stream() as stream:
            for size in (SIZE, 2 * SIZE, SIZE // 2) * 3:
                pair = program.pair(amount, size)
                for _ in range(3):
                    pair.make.launch(), pair.read.launch()
                    program.rig.expect(pair.result.ptr, KiB, pair.value)
                stream.synchronize()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, (10, 20, 30, 40)))
    assert program.rig.mismatches() == 0


def test_a_live_output_can_be_shared_with_another_process_before_any_launch(program, xp):
    x, older = xp.full(SIZE // 4, 1), program.pair(10)
    graph, output = program.capture(lambda: xp.add(x, 5))
    _handle = allocator.share(output)
    graph.launch()
    assert program.run(older)
    assert xp.asnumpy(output).max() == 6


def test_in_the_debug_mode_every_survivor_is_private(rig, cp):
    program = Program(rig, debug=True)
    first, second = program.pairs(2)
    assert all(map(program.run, (first, second)))
    first.read.launch()
    assert program.is_right(first)


def test_a_graphed_function_can_use_the_id(program, xp):
    first, second = program.pairs(2)
    fast = allocator.graphed(lambda x: xp.add(xp.add(x, 1), 1), program.pool_id)
    first.make.launch()
    for _ in range(4):
        assert xp.asnumpy(fast(xp.full(SIZE // 4, 1))).max() == 3
    first.read.launch()
    assert program.is_right(first)
    assert program.run(second)


def test_the_figures_show_what_is_shared(program, tmp_path):
    pairs, pool_id = program.pairs(3), program.pool_id
    assert all(map(program.run, pairs))
    program.pool.snapshot().save(path := tmp_path / "snapshot.pickle")
    for snapshot in (program.pool.snapshot(), allocator.load_snapshot(path)):
        assert snapshot.stats.shared_bytes_by_pool == {pool_id: SIZE}
        assert re.search(rf"shared in pool {pool_id} +8", str(snapshot.stats))
        assert [graph.passed_bytes for graph in snapshot.graphs] == [SIZE, 0] * 3
        (block,) = [each for each in snapshot.blocks if each.size == SIZE]
        assert block.graphs == tuple(pair.make.id for pair in pairs)
    assert (pairs[0].make.shared_bytes, pairs[0].make.private_bytes) == (SIZE, 0)
    invoke("report", path, "-o", tmp_path / "page.html")
    assert "MiB shared between its graphs" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("pools", "advice"),
    [
        ("several", ["one pool id"]),
        ("one", ["ordered=True"]),
        ("ordered", []),
        ("live", []),
        ("late", ["first launched"]),
    ],
)
def test_running_out_of_memory_advises_only_what_is_not_already_so(program, pools, advice):
    kept, one = [], allocator.new_pool_id(ordered=pools in ("ordered", "late"))
    for amount in range(3):
        program.pool_id = allocator.new_pool_id(ordered=True) if pools == "several" else one
        kept.append(program.made(amount) if pools in ("live", "late") else program.pair(amount))
        if pools == "late":
            kept[-1][0].launch()
            kept[-1] = kept[-1][0]
        kept.append(program.capture(lambda: program.rig.filled(program.pool, SIZE, 0) and None))
    program.pool.set_limit(program.pool.total_bytes())
    with pytest.raises(allocator.OutOfMemoryError) as caught:
        program.pool.malloc(8 * SIZE)
    assert (
        re.findall("one pool id|ordered=True|one stream|first launched", str(caught.value))
        == advice
    )


def test_ordered_must_be_a_bool():
    with pytest.raises(TypeError, match="ordered must be True or False, got 'no'"):
        allocator.new_pool_id(ordered="no")


@pytest.mark.parametrize("dropped", ["in its capture", "afterwards"])
@pytest.mark.parametrize("has_company", [False, True])
def test_work_that_is_queued_on_an_address_outlasts_the_graph(program, dropped, has_company):
    rig, pool = program.rig, program.pool
    _company = program.pairs(has_company)
    if dropped == "afterwards":
        graph, output = by_address(program, 5)
    else:
        graph, output = program.capture(lambda: address_of(rig.plus(pool, program.x, SIZE, 5)))
    graph.launch()
    rig.synchronize()
    rig.stall()
    rig.expect(output.ptr, SIZE, 6)
    graph.close()
    pool.stats()
    assert rig.mismatches() == 0
    assert rig.eventually(lambda: len(pool.snapshot().graphs) == 2 * has_company)


def test_dead_graphs_do_not_pile_up_on_a_device_that_is_never_idle(program):
    for amount in range(20):
        graph, output = by_address(program, amount)
        graph.launch()
        program.rig.synchronize()
        program.rig.stall(10)
        program.rig.expect(output.ptr, SIZE, 1 + amount)
        graph.close()
        program.pool_id = allocator.new_pool_id(ordered=True)
        assert program.added <= 3 * SIZE
    program.pool.trim()
    assert (program.rig.mismatches(), program.added) == (0, 0)


@pytest.mark.parametrize("size", [4 * KiB, SIZE])
@pytest.mark.parametrize("launches", [0, 2])
def test_dead_graphs_leave_nothing_for_the_collector(program, no_gc, size, launches):
    """Servers turn the collector off, and it slows a program of short-lived graphs."""

    def count_graph_objects():
        kinds = OrderedScratch, OrderedGraph, Handover, Handovers
        return sum(type(each) in kinds for each in gc.get_objects())

    before = count_graph_objects()
    pairs = [program.pair(amount, size) for amount in (10, 20, 30)]
    for _ in range(launches):
        pairs[0].make.launch()  # The other pairs then run while its array is unread.
        assert all(map(program.run, reversed(pairs)))
    assert count_graph_objects() > before
    del pairs
    program.rig.synchronize()
    program.pool.trim()
    assert count_graph_objects() == before
