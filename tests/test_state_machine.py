"""Random programs of streams and graphs, with a pattern in each block and a check at each step."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import allocator
from allocator.cache.idle import IdleMemory
from allocator.graphs.registry import registry
from tests.faults import FaultyBackend, InjectedFault
from tests.rigs import CudaRig, HostRig, KiB, MiB, cache_of, operation_output

sizes = st.one_of(
    st.integers(1, 8 * KiB),
    st.integers(1, 300 * KiB),
    st.sampled_from([MiB, 2 * MiB, 2 * MiB + 1, 5 * MiB]),
)
picks = st.integers(0, 1000)
tags = st.sampled_from([None, None, "a", "b"])
ORDERED = 2  # The index of the ordered pool.
PHASES = [Phase.generate]  # Shrinking a failure would outlast the time limit.
options = st.fixed_dictionaries(
    {
        "release": st.sampled_from(["adaptive", "on_demand", "before_growth", "after_free"]),
        "chunk_size": st.sampled_from([None, 0, 512 * KiB]),
        "small_threshold": st.sampled_from([4 * KiB, MiB]),
        "preallocate": st.sampled_from([0, MiB]),
        "alignment": st.sampled_from([64, 512]),
        "padding": st.sampled_from([0, 32]),
        "overflow": st.sampled_from([0, 0, 16 * MiB]),
        "page_size": st.sampled_from([None, 4 * MiB]),
    }
)


@dataclass(eq=False)
class Array:
    """`block` is None once the program has dropped it, and `value` while it is undefined.

    The events are all that the program orders itself by, so unrelated launches overlap.
    """

    block: object
    size: int
    value: int | None
    stream: object
    written: object
    reads: list = field(default_factory=list)
    tag: str | None = None
    ordered_launches: int = 0
    """How many launches the ordered pool had had when the array was last written."""


def under(tag):
    return allocator.tagged(tag) if tag else nullcontext()


class Captured(NamedTuple):
    graph: object
    source: Array
    result: Array
    steps: int


class Machine(RuleBasedStateMachine):
    def __init__(self, make_rig, growth):
        super().__init__()
        self.rig = make_rig()
        self.rig.growth = growth
        self.streams = [self.rig.current_stream(), self.rig.new_stream(), self.rig.new_stream()]
        self.arrays = []
        self.graphs = []
        self.pool_ids = [allocator.new_pool_id(ordered=n == ORDERED) for n in range(3)]
        self.ordered_launches = 0
        self.made = 0
        self.pool = None

    @initialize(options=options)
    def start(self, options):
        self.pool = self.rig.current_pool(**options)

    def stream(self, pick):
        return self.streams[pick % len(self.streams)]

    def expect(self, array, stream):
        with stream, suppress(InjectedFault):
            self.pool.record_stream(array.block, stream)
            stream.wait_event(array.written)
            if array.value is not None:
                self.rig.expect(array.block.ptr, array.size, array.value)
            array.reads.append(stream.record())

    def next_value(self):
        self.made += 1
        return self.made % 255 + 1

    @rule(sizes=st.lists(sizes, min_size=1, max_size=4), pick=picks, tag=tags)
    def allocate(self, sizes, pick, tag=None):
        for size in sizes:
            value, before = self.next_value(), cache_of(self.pool).heap.reserved
            with self.stream(pick) as stream, suppress(allocator.OutOfMemoryError, InjectedFault):
                with under(tag):
                    block = self.rig.filled(self.pool, size, value)
                self.arrays.append(Array(block, size, value, stream, stream.record(), tag=tag))
            if limit := self.pool.get_limit():
                assert cache_of(self.pool).heap.reserved <= max(before, limit)

    @precondition(lambda self: self.arrays)
    @rule(picks=st.lists(picks, min_size=1, max_size=3))
    def free(self, picks):
        for pick in picks[: len(self.arrays)]:
            array = self.arrays.pop(pick % len(self.arrays))
            self.expect(array, array.stream)
            array.block = None

    @precondition(lambda self: self.arrays)
    @rule(which=picks, pick=picks)
    def read_on_another_stream(self, which, pick):
        self.expect(self.arrays[which % len(self.arrays)], self.stream(pick))

    @precondition(lambda self: self.arrays)
    @rule(
        which=picks,
        steps=st.integers(1, 4),
        how=st.sampled_from(["plain", "no pool", 0, 0, 1, ORDERED, ORDERED]),
        meanwhile=st.sampled_from(["nothing", "drop the source", "drop a graph", "trim", "raise"]),
        readable=st.sampled_from([True, True, False]),
        tag=tags,
    )
    def capture(self, which, steps, how, meanwhile, readable, tag=None):
        source, blocks = self.arrays[which % len(self.arrays)], []
        # An ordered pool places an operation's output differently from a possible table.
        operations = SimpleNamespace(malloc=partial(operation_output, self.pool))
        pool = operations if which % 2 else self.pool

        def body():
            if not readable:
                self.rig.unreadable()
            with under(tag):
                blocks.append(self.rig.chain(pool, source.block, source.size, steps))
            if meanwhile == "drop the source":
                self.arrays.remove(source)
                source.block = None
            elif meanwhile == "drop a graph":
                del self.graphs[:1]
            elif meanwhile == "trim":
                self.pool.trim()
            elif meanwhile == "raise":
                raise ZeroDivisionError

        result = Array(None, source.size, None, self.streams[0], self.streams[0].record(), tag=tag)
        try:
            if how == "plain":
                graph, _ = self.rig.captured(body)
            else:
                with allocator.capture(None if how == "no pool" else self.pool_ids[how]) as graph:
                    body()
            self.graphs.append(Captured(graph, source, result, steps))
        except ZeroDivisionError:  # An array that survives an aborted capture is a usable one.
            result.block = blocks[0]
            self.fill(result)
        except (allocator.OutOfMemoryError, InjectedFault):
            blocks.clear()
        if blocks:
            result.block = blocks.pop()
            self.arrays.append(result)

    @rule(sizes=st.lists(st.sampled_from([MiB, 3 * MiB]), min_size=2, max_size=3), pick=picks)
    def capture_several_that_share_scratch(self, sizes, pick):
        before = len(self.arrays)
        self.allocate(sizes, pick)
        for which in range(before, len(self.arrays)):
            self.capture(which, 3, 0, "nothing", readable=True)

    @rule(
        sizes=st.lists(st.sampled_from([MiB + KiB, 3 * MiB, 4 * MiB]), min_size=2, max_size=3),
        steps=st.lists(st.integers(1, 3), min_size=2, max_size=3),
        between=st.sampled_from(["dropped", "dropped", "dropped", "filled and dropped", "kept"]),
        pick=picks,
        tag=tags,
    )
    def capture_pipelines_in_the_ordered_pool(self, sizes, steps, between, pick, tag=None):
        for size in sizes:
            first = len(self.arrays)
            self.allocate([size], pick)
            for stage, count in enumerate(steps):
                if len(self.arrays) == first + stage + 1:
                    self.capture(first + stage, count, ORDERED, "nothing", True, tag)
            for array in self.arrays[first + 1 : -1] if between != "kept" else ():
                if between == "filled and dropped":
                    self.fill(array)
                self.arrays.remove(array)
                array.block = None

    def fill(self, array):
        array.value = self.next_value()
        self.rig.fill(array.block.ptr, array.size, array.value)
        array.written = array.stream.record()

    @precondition(lambda self: self.graphs)
    @rule(runs=st.lists(st.tuples(picks, st.integers(2, 4), picks), min_size=1, max_size=4))
    def launch_in_the_order_of_capture(self, runs):
        self.launch([(last - n, pick + n, 0) for last, count, pick in runs for n in range(count)])

    @precondition(lambda self: self.graphs)
    @rule(launches=st.lists(st.tuples(picks, picks, st.integers(0, 4)), min_size=1, max_size=5))
    def launch(self, launches):
        for which, pick, progress in launches:
            graph, source, result, steps = self.graphs[-1 - which % len(self.graphs)]
            stream = self.stream(pick)
            for event in (source.written, result.written, *result.reads):
                stream.wait_event(event)
            if progress and self.rig.name == "host":
                stream.synchronize()
            try:
                graph.launch(stream)
            except (InjectedFault, allocator.OutOfMemoryError):  # Its scratch may have been lent.
                continue
            except RuntimeError as error:
                can_be_overwritten = source.block is None and source.ordered_launches
                if not (can_be_overwritten and source.ordered_launches < self.ordered_launches):
                    raise
                assert "has overwritten" in str(error)  # noqa: PT017
                continue
            self.ordered_launches += getattr(graph, "pool_id", 0) == self.pool_ids[ORDERED]
            result.ordered_launches = self.ordered_launches
            result.value = None if source.value is None else (source.value + steps) % 256
            result.stream, result.written, result.reads = stream, stream.record(), []
            source.reads.append(result.written)
            if self.rig.name == "host":  # This leaves the launch part of the way through.
                stream.advance(progress)
        for array in self.arrays:
            self.expect(array, array.stream)

    @precondition(lambda self: self.graphs)
    @rule(which=picks)
    def drop_graph(self, which):
        del self.graphs[which % len(self.graphs)]

    @rule(pick=picks)
    def synchronize(self, pick):
        self.stream(pick).synchronize()

    @rule(which=st.sampled_from([1, 2]))
    def replace_stream(self, which):
        self.streams[which] = self.rig.new_stream()

    @rule(pick=st.none() | picks)
    def trim(self, pick):
        with suppress(InjectedFault):
            self.pool.free_all_blocks(None if pick is None else self.stream(pick))

    @rule(tag=tags)
    def offload(self, tag):
        with suppress(allocator.OutOfMemoryError, InjectedFault):
            self.pool.offload(tag)
            if tag:
                assert not self.pool.stats().by_tag.get(tag, allocator.Usage()).reserved_bytes

    @rule(tag=tags, keep_host=st.booleans())
    def restore(self, tag, keep_host=False):
        with suppress(allocator.OutOfMemoryError, InjectedFault):
            self.pool.restore(tag, keep_host=keep_host)
            by_tag = self.pool.stats().by_tag
            assert not any(each.host_bytes for name, each in by_tag.items() if tag in (None, name))

    @rule()
    def time_out(self):
        memory = IdleMemory(cache_of(self.pool), 0)
        for _ in range(2):
            with suppress(InjectedFault):
                memory.sweep()

    @precondition(lambda self: not self.pool.get_limit())
    @rule(tag=st.sampled_from(["a", "b"]))
    def discard_and_restore(self, tag):
        if self.rig.name == "host":
            self.rig.backend.fail_at = None
        self.pool.offload(tag, discard=True)
        self.pool.restore(tag)
        for array in [*self.arrays, *(each.source for each in self.graphs)]:
            if array.tag == tag and array.block is not None:  # What only a graph holds is kept.
                array.value = None

    @rule(limit=st.sampled_from([0, 256 * KiB, MiB, 3 * MiB, 8 * MiB, 24 * MiB]))
    def set_limit(self, limit):
        self.pool.set_limit(limit)

    @precondition(lambda self: self.rig.name == "host")
    @rule(after=st.integers(0, 5), full=st.booleans())
    def inject_fault(self, after, full):
        backend = self.rig.backend
        backend.fail_at, backend.full = len(backend.calls) + after, full

    @invariant()
    def the_books_balance(self):
        with suppress(InjectedFault):
            self.pool.check()
            stats = self.pool.stats()
            chunks = self.pool.snapshot().off_device if stats.host_bytes else ()
            away = [b for chunk in chunks for b in chunk.blocks if b.state == "allocated"]
            requested, allocated = sum(b.requested for b in away), sum(b.size for b in away)
            assert stats.requested_bytes + requested == sum(array.size for array in self.arrays)
            assert stats.allocated_bytes + allocated == sum(a.block.mem.size for a in self.arrays)
            assert sum(stats.frozen_bytes_by_pool.values()) >= stats.frozen_bytes >= 0
            assert stats.overflow_bytes <= min(stats.overflow_limit_bytes, stats.host_bytes)
            assert stats.reserved_bytes == sum(u.reserved_bytes for u in stats.by_tag.values())
            assert stats.reserved_bytes == (
                stats.allocated_bytes + stats.frozen_bytes + stats.pending_bytes + stats.free_bytes
            )

    @invariant()
    def live_arrays_are_disjoint(self):
        spans = sorted((array.block.ptr, array.block.ptr + array.size) for array in self.arrays)
        assert all(a[1] <= b[0] for a, b in pairwise(spans))

    def teardown(self):
        if self.pool is None:
            return
        if self.rig.name == "host":
            self.rig.backend.fail_at = None
        self.graphs.clear()
        self.free([0] * len(self.arrays))
        assert self.rig.mismatches() == 0
        self.pool.trim()
        assert self.pool.total_bytes() == self.pool.stats().host_bytes == 0


@pytest.fixture(autouse=True)
def _quick_collections(monkeypatch):
    """Running out of memory makes a full collection, which is slow and here finds nothing."""
    monkeypatch.setattr("allocator.cache.reclaim.gc", type("gc", (), {"collect": int}))


@pytest.mark.filterwarnings("ignore:A graph could not be scanned", "ignore:Device 0 is out of")
@pytest.mark.parametrize(
    "make_rig",
    [lambda: HostRig(FaultyBackend()), pytest.param(CudaRig, marks=pytest.mark.gpu)],
    ids=["host", "cuda"],
)
def test_random_programs(cp, monkeypatch, no_gc, make_rig, growth):
    if make_rig is not CudaRig:  # The host runs nothing while we sleep.
        monkeypatch.setattr(registry, "await_dropped", lambda *_, **__: None)
    examples = 40 if make_rig is CudaRig else 100
    run_state_machine_as_test(
        partial(Machine, make_rig, growth),
        settings=settings(max_examples=examples, stateful_step_count=60, phases=PHASES),
    )
