"""Random programs in an ordered pool, half of which also use dropped arrays by their addresses.

Each array is filled with a number of its own, and each graph checks the arrays that it reads. The
model knows nothing of placement. It expects every read to be right, with these exceptions:

- An array that is dropped in its own capture is gone at that capture's next allocation.
- An array that is dropped before it holds data may share bytes with any capture that did not see
  it alive. After such a graph has run, a launch that reads the array may raise.
- The pool cannot see the program use such an array outside its graphs. That use is right only until
  the next graph which may share the bytes. A write changes the arrays that have those bytes now,
  which until the next launch may be any newer ones.
"""

import math
import random
from contextlib import nullcontext
from dataclasses import dataclass

import pytest

import allocator
from allocator.graphs import memory
from tests.rigs import KiB, MiB, operation_output

# On a GPU, the rig counts its mismatches in memory that is not the allocator's.
pytestmark = pytest.mark.filterwarnings("ignore:A graph uses device memory")

SIZES = [4 * KiB, 300 * KiB, 1200 * KiB, 2 * MiB, 3 * MiB + KiB, 9 * MiB]


@dataclass(eq=False)
class Array:
    block: object
    ptr: int
    size: int
    value: int
    first: int
    last: float = math.inf
    """`first` and `last` are the numbers of the captures that saw it alive."""
    is_gone: bool = False
    is_private: bool = False
    written_by: str = ""
    is_exposed: bool = False
    """Whether a graph that may share its bytes has run since it was written."""

    @property
    def may_be_shared(self):
        return not (self.block or self.is_private)

    def note_write(self, writer):
        self.written_by, self.is_exposed = writer, False
        self.is_private |= bool(self.block)


class Program:
    def __init__(self, rig, pool, seed):
        self.rig, self.pool, self.random = rig, pool, random.Random(seed)
        self.pool_id = allocator.new_pool_id(ordered=True)
        self.sizes = self.random.choice([SIZES, SIZES[3:], SIZES[:3], SIZES[3:4]])
        self.uses_addresses = seed % 2
        self.captured_at_launch = -1
        self.arrays, self.graphs, self.pipelines, self.checks = [], [], [], 0

    def usable(self, arrays):
        closed = {number for number, (graph, *_) in enumerate(self.graphs) if graph is None}
        by_address = [a for a in arrays if not (a.block or a.is_gone or a.first in closed)]
        return [a for a in arrays if a.block] + by_address * self.uses_addresses

    def allocate(self, kind):
        number, size = len(self.graphs), self.random.choice(self.sizes)
        for array in self.arrays:
            array.is_gone |= array.first == array.last == number
        block = operation_output(self.pool, size) if kind == "output" else self.pool.malloc(size)
        self.arrays.append(Array(block, block.ptr, size, len(self.arrays) + 1, number))
        return self.arrays[-1]

    def capture(self, own):
        """Capture a few steps, which mostly read the pipeline's own arrays."""
        rig, pick, reads, writes, made_tables = self.rig, self.random, [], [], []
        tag = allocator.tagged("tag") if pick.random() < 0.1 else nullcontext()
        with tag, allocator.capture(self.pool_id) as graph:
            for _ in range(pick.randint(1, 6)):
                kind = pick.choice(["table", "for a custom kernel", "output", "output", "output"])
                own.append(array := self.allocate(kind))
                (made_tables if kind == "table" else writes).append(array)
                if kind != "table":
                    rig.fill(array.ptr, array.size, array.value)
                source = pick.choice(self.usable(own if pick.random() < 0.85 else self.arrays))
                rig.expect(source.ptr, source.size, source.value)
                reads += [] if source in writes else [source]
                if pick.random() < 0.2:  # The step also updates its source in place.
                    rig.fill(source.ptr, source.size, source.value)
                    writes.append(source)
                if source.block and source not in made_tables and pick.random() < 0.7:
                    source.block, source.last = None, len(self.graphs)
        self.graphs.append((graph, reads, writes))
        for table in made_tables:
            self.write(table)

    def drop(self, array):
        array.block, array.last = None, min(array.last, len(self.graphs) - 1)

    def write(self, array):
        self.rig.fill(array.ptr, array.size, array.value)
        array.note_write("the program")
        for other in self.arrays:
            older, newer = sorted((array, other), key=lambda each: each.first)
            is_given_away = older.may_be_shared and older.last < newer.first
            if is_given_away and (newer.may_be_shared or newer.first > self.captured_at_launch):
                other.written_by = ""

    def read(self, array):
        if array.written_by and not array.is_exposed:
            self.checks += 1
            assert self.rig.holds(array, array.size, array.value)

    def launch(self, number):
        graph, reads, writes = self.graphs[number]
        if graph is None:
            return
        before = self.rig.mismatches()
        try:
            graph.launch()
        except RuntimeError as error:
            is_unseen = any(a.may_be_shared and a.written_by == "the program" for a in reads)
            if "has overwritten" in str(error) and (is_unseen or any(a.is_exposed for a in reads)):
                return
            raise
        self.captured_at_launch = len(self.graphs) - 1
        if all(a.written_by == "a graph" or (a.written_by and not a.is_exposed) for a in reads):
            self.checks += 1
            assert self.rig.mismatches() == before
        for array in writes:
            array.note_write("" if array.is_gone else "a graph")
        for array in self.arrays:
            array.is_exposed |= array.may_be_shared and not array.first <= number <= array.last

    def play(self, steps):
        pick = self.random
        for _ in range(steps):
            chance, arrays = pick.random(), self.usable(self.arrays)
            if chance < 0.5:
                for number in pick.choice(self.pipelines):
                    self.launch(number)
            elif chance < 0.75:
                self.launch(pick.randrange(len(self.graphs)))
            elif chance < 0.85 and arrays:
                self.write(pick.choice(arrays))
            elif chance < 0.92:
                self.drop(pick.choice(self.arrays))
            elif chance < 0.96:
                self.graphs[pick.randrange(len(self.graphs))] = None, [], []
            elif chance < 0.98:
                self.pool.offload(), self.pool.restore()
            else:
                self.pool.trim()
            arrays = self.usable(self.arrays)
            for array in pick.sample(arrays, min(len(arrays), 3)):
                self.read(array)

    def run(self):
        """Return how many reads were checked."""
        pick = self.random
        for _ in range(pick.randint(2, 4)):
            own, start = [], len(self.graphs)
            for _ in range(pick.randint(1, 3)):
                self.capture(own)
            self.pipelines.append(range(start, len(self.graphs)))
            self.play(int(pick.random() < 0.15))
            for array in own:
                if pick.random() < 0.7:
                    self.drop(array)
            self.play(2 * (pick.random() < 0.2))
        self.play(pick.randint(4, 9))
        self.pool.check()
        return self.checks


@pytest.mark.parametrize("first_seed", [0, 30])
def test_every_read_is_right_or_raises(rig, cp, first_seed):
    pool, seeds = rig.current_pool(), range(first_seed, first_seed + 30)
    assert sum(Program(rig, pool, seed).run() for seed in seeds) > 200


def test_such_programs_go_wrong_if_tables_are_placed_like_other_arrays(host, cp, monkeypatch):
    monkeypatch.setattr(memory, "is_in_operation", lambda: True)
    pool = host.current_pool()
    with pytest.raises(AssertionError):
        [Program(host, pool, seed).run() for seed in range(0, 30, 2)]
