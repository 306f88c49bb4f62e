"""Objects as arguments and results of graphed functions."""

import copy
import dataclasses
import enum
import functools
import itertools
import logging
import queue
import random
import threading
import time
import warnings
import weakref
from collections import defaultdict, deque
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import allocator
from allocator import eager, graphed, scan
from tests.arrays import unwatched

pytestmark = pytest.mark.growth("chunks")


class Plain:
    def __init__(self, u, k=1):
        self.u, self.k = u, k


class Slotted:
    __slots__ = ("k", "u")

    def __init__(self, u, k=1):
        self.u, self.k = u, k


class Guarded(Plain):
    @property
    def u(self):
        return self.__u

    @u.setter
    def u(self, value):
        self.__u = value


@dataclasses.dataclass
class Record:
    u: object
    k: int = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    u: object
    k: int = 1


class Pair(NamedTuple):
    u: object
    k: int = 1


def namespace(u, k=1):
    return SimpleNamespace(u=u, k=k)


MUTABLE = [Plain, Slotted, Guarded, Record, namespace]


@unwatched
def on_another_thread(work):
    """It stands for a thread that happens to run during the function."""
    (thread := threading.Thread(target=work)).start()
    thread.join()


def value(xp, array):
    return xp.asnumpy(array).item()


@pytest.mark.parametrize("kind", MUTABLE)
def test_an_assignment_takes_effect_in_every_replay(xp, kind):
    def step(p):
        p.u = xp.add(p.u, p.k)

    fast, p, history = graphed(step), kind(xp.asarray([0])), []
    for _ in range(10):
        fast(p)
        history.append(p.u)
    assert [value(xp, u) for u in history] == [*range(1, 11)]
    assert (fast.stats().captures, fast.stats().replays, type(p)) == (1, 8, type(kind(None)))
    assert "__getattribute__" not in vars(Plain)


@pytest.mark.parametrize("kind", MUTABLE)
def test_a_changed_attribute_is_seen(xp, kind):
    fast, p = graphed(lambda p: xp.multiply(p.u, p.k)), kind(None)
    for n in range(12):
        p.u, p.k = xp.asarray([n]), 2 + n // 6
        assert value(xp, fast(p)) == n * p.k
    assert fast.stats().captures == 2


@pytest.mark.parametrize("kind", [*MUTABLE, Frozen, Pair])
def test_a_state_that_is_returned_and_passed_back(xp, kind):
    fast, states = graphed(lambda s: kind(xp.add(s.u, s.k), s.k)), [kind(xp.asarray([0]), 2)]
    for _ in range(6):
        states.append(fast(states[-1]))
    assert [(value(xp, each.u), each.k) for each in states] == [(2 * n, 2) for n in range(7)]
    assert (fast.stats().replays, {type(each) for each in states}) == (4, {type(states[0])})


@pytest.mark.parametrize("clone", [copy.copy, lambda p: Record(**vars(p)), dataclasses.replace])
def test_the_whole_state_is_read_at_once(xp, clone):
    fast, p = graphed(lambda p: xp.add(clone(p).u, 1)), Record(None)
    p.u = xp.asarray([0])
    assert ([value(xp, fast(p)) for _ in range(5)], fast.stats().replays >= 2) == ([1] * 5, True)
    with (
        nullcontext()
        if clone is dataclasses.replace
        else pytest.warns(RuntimeWarning, match="keeps changing")
    ):
        for n in range(40):
            p.u = xp.asarray([n])
            assert value(xp, fast(p)) == n + 1
    assert fast.stats().graphs <= 1


def test_nested_and_cyclic_objects_with_containers(xp):
    class Solver:
        def __init__(self):
            self.grid = Plain(xp.asarray([0]))
            self.grid.solver, self.fields = self, defaultdict(int, a=xp.asarray([1]))
            self.levels = deque([xp.asarray([1]), xp.asarray([1])], maxlen=2)

        def step(self):
            self.grid.solver.grid.u = xp.add(self.grid.u, self.fields["a"])
            self.fields["a"] = xp.multiply(self.fields["a"], 2)
            self.levels.append(xp.add(*self.levels))
            self.summary = {"of": self, "views": [self.grid.u[:], self.levels[0]]}

    solver = Solver()
    fast, fields = graphed(solver.step), solver.fields
    for _ in range(10):
        fast()
    arrays = solver.grid.u, fields["a"], *solver.levels, *solver.summary["views"]
    assert [value(xp, each) for each in arrays] == [1023, 1024, 89, 144, 1023, 89]
    assert (solver.summary["of"], fast.stats().replays) == (solver, 8)


def test_swapped_buffers_and_a_flag(xp):
    def step(p):
        xp.add(p.u, 1 if p.odd else 10, out=p.k)
        p.u, p.k, p.odd, p.clean = p.k, p.u, not p.odd, True

    fast, p = graphed(step), Plain(xp.asarray([0]), xp.asarray([0]))
    p.odd, p.clean, first = True, True, p.u
    for n in range(10):
        p.clean = n < 5
        fast(p)
        assert p.clean
    assert (value(xp, p.u), p.u is first, fast.stats().replays) == (55, True, 2)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda p: setattr(p, "count", p.count + 1), "p.count"),
        (lambda p: p.log.append(len(p.log)), "p.log"),
        (lambda p: p.table.update(n=p.table["n"] + 1), "p.table"),
        (lambda p: setattr(p, "stamp", time.perf_counter_ns()), "time.perf_counter_ns"),
        (lambda p: next(p.numbers), "p.numbers"),
        (lambda p: next(p.batches), "p.batches"),
        (lambda p: p.rng.random(), "p.rng"),
        (lambda p: p.python_rng.random(), "p.python_rng"),
        (lambda p: p.host.fill(p.host[0] + 1), "p.host"),
    ],
)
def test_what_cannot_be_replayed_runs_eagerly_and_is_named(xp, change, name):
    def step(p):
        change(p)
        p.u = xp.add(p.u, 1)

    outcomes = []
    for function in (step, graphed(step)):
        p = Plain(xp.asarray([0]))
        p.count, p.log, p.table, p.host = 0, [], {"n": 0}, np.zeros(1)
        p.numbers, p.batches = itertools.count(), (None for _ in range(99))
        p.rng, p.python_rng = np.random.default_rng(0), random.Random(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(50):
                function(p)
        outcomes.append((value(xp, p.u), p.count, p.log, p.table, p.host[0], p.rng.random()))
    assert outcomes[0] == outcomes[1]
    (warning,) = caught
    with pytest.raises(RuntimeWarning, match=f"runs eagerly.* {name}"):
        raise warning.message


@pytest.mark.parametrize("kind", [Plain, namespace])
def test_attributes_that_it_does_not_read_do_not_count(xp, kind):
    class Hostile:
        def __getattribute__(self, name):
            raise AssertionError(name)

    fast, p = graphed(lambda p: (p.log.debug("step"), xp.add(p.u, 1))[1]), kind(xp.asarray([0]))
    p.history, p.blob, p.lock = [*range(100_000)], np.zeros(1 << 20), threading.Lock()
    p.other, p.log = Hostile(), logging.getLogger(__name__)
    for n in range(6):
        p.k = n
        p.history.append(n)
        assert value(xp, fast(p)) == 1
    assert fast.stats().replays >= 3  # The logger may fill its cache in the first call.


def test_objects_whose_first_call_reads_back_from_the_device(xp):
    def step(p):
        if p.k is None:
            p.k = value(xp, p.u)
        p.u = xp.add(p.u, p.k)

    fast, objects = graphed(step), [Plain(xp.asarray([2]), None) for _ in "ab"]
    for p in objects * 4:
        fast(p)
    assert ([value(xp, p.u) for p in objects], fast.stats().replays) == ([10, 10], 4)


def test_a_huge_item_of_a_dict_argument(xp):
    fast, state = graphed(lambda s: xp.add(s["u"], 1)), {"u": xp.asarray([0]), "log": [0] * 100_000}
    with pytest.warns(RuntimeWarning, match=r"s\['log'\] is too large"):
        assert [value(xp, fast(state)) for _ in range(3)] == [1] * 3


def test_a_function_that_reshapes_its_argument_in_place(xp):
    fast, inputs = (
        graphed(lambda x: setattr(x, "shape", (2, 2))),
        [xp.asarray([0] * 4) for _ in "abc"],
    )
    with pytest.warns(RuntimeWarning, match="it changes x,"):
        assert [(fast(x), x.shape)[1] for x in inputs] == [(2, 2)] * 3


def test_a_huge_attribute_that_it_reads(xp):
    fast, p = graphed(lambda p: xp.add(p.u, p.k[-1])), Plain(xp.asarray([0]), [*range(100_000)])
    with pytest.warns(RuntimeWarning, match=r"p\.k is too large"):
        results = [(p.k.append(n), value(xp, fast(p)))[1] for n in range(4)]
    assert results == [0, 1, 2, 3]


def test_attributes_that_appear_are_cached_or_are_the_classs(xp):
    class Lazy:
        scale = 1

        @functools.cached_property
        def ones(self):
            return xp.add(xp.multiply(self.u, 0), 1)

        @graphed
        def step(self):
            self.u = xp.add(self.u, xp.multiply(self.ones, self.scale + getattr(self, "extra", 0)))

    lazy, changes = Lazy(), [(Lazy, "scale", 1), (Lazy, "scale", 2)]
    lazy.u, totals = xp.asarray([0]), []
    for change in [*changes, (lazy, "scale", 3), (lazy, "extra", 1)]:
        setattr(*change)
        for _ in range(5):
            lazy.step()
        totals.append(value(xp, lazy.u))
    assert (totals, lazy.step.stats().captures) == ([5, 15, 30, 50], 4)


def test_an_object_that_is_also_a_global(xp):
    first, second = Plain(xp.asarray([1])), Plain(xp.asarray([10]))
    fast = graphed(lambda p: xp.add(p.u, first.u))
    assert [value(xp, fast(p)) for p in [first] * 3 + [second] * 3 + [first]] == [2] * 3 + [
        11
    ] * 3 + [2]


def test_an_array_is_told_apart_by_id_or_is(xp):
    first, second = xp.asarray([0]), xp.asarray([0])
    rates = {id(first): 10}
    by_id = graphed(lambda p: xp.add(p, rates.get(id(p), 1)))
    by_is = graphed(lambda p: xp.add(p, 10 if p is first else 1))
    for fast in (by_id, by_is):
        assert [value(xp, fast(p)) for p in [second] * 3 + [first] * 3] == [1] * 3 + [10] * 3


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda p: frozenset([p]), lambda held: next(iter(held))),
        (lambda p: {p: 1}, lambda held: next(iter(held))),
        (weakref.ref, lambda held: held()),
        (lambda p: lambda: p, lambda held: held()),
        (lambda p: functools.partial(lambda q: q, p), lambda held: held()),
        (lambda p: {"p": p}.get, lambda held: held("p")),
    ],
)
def test_an_object_is_followed_however_it_is_held(xp, wrap, unwrap):
    fast, p = graphed(lambda held: xp.add(unwrap(held).u, unwrap(held).k)), Plain(None)
    for n in range(8):
        p.u, p.k = xp.asarray([n]), n // 4
        assert value(xp, fast(wrap(p))) == n + n // 4
    assert fast.stats().replays == 4


def test_a_number_that_a_method_reads_through_its_class(xp):
    class Scaled(Plain):
        scale = 1

        @graphed
        def step(self):
            return xp.multiply(self.u, type(self).scale)

    scaled = Scaled(xp.asarray(1))
    for Scaled.scale in (1, 1, 1, 2, 2, 2):
        assert value(xp, scaled.step()) == Scaled.scale
    assert scaled.step.stats().replays == 2


def test_a_class_that_serves_as_settings(xp):
    class Settings:
        k = 1

    fast, x = graphed(lambda x, settings: xp.add(x, settings.k)), xp.asarray([0])
    for Settings.k in (1, 1, 1, 2, 2, 2):
        assert value(xp, fast(x, Settings)) == Settings.k


@pytest.mark.parametrize("in_eager_call", [False, True])
def test_a_scan_whose_body_keeps_its_carry(xp, in_eager_call):
    def body(c, _, p):
        if in_eager_call:
            eager(kept.append)(c)
            return xp.add(c, 1), None
        following, p.u = xp.add(c, p.u), c
        return following, None

    p, kept = Plain(xp.asarray(1)), []
    last, _ = scan(body, xp.asarray(1), length=8, invariants=[p])
    expected = [9, 1, *range(1, 9)] if in_eager_call else [55, 34]
    assert [value(xp, each) for each in (last, p.u, *kept)] == expected


def test_a_number_that_a_closure_advances_and_uses(xp):
    def body(c, _):
        p.k += 1
        return xp.add(c, p.k), None

    p = Plain(None, 0)
    with pytest.warns(RuntimeWarning, match=r"changes p\.k at each call"):
        assert (value(xp, scan(body, xp.asarray(0), length=5)[0]), p.k) == (15, 5)


def test_an_eager_method_that_returns_an_attribute(xp):
    def solve(p):
        return xp.add(p.k, 0, out=p.u)

    def step(p):
        xp.add(x := eager(solve)(p), 1, out=x)
        xp.add(p.u, 0, out=p.k)

    fast, p = graphed(step), Plain(xp.asarray(0), xp.asarray(0))
    assert [(fast(p), value(xp, p.k))[1] for _ in range(5)] == [1, 2, 3, 4, 5]
    assert fast.stats().replays == 3


def test_what_another_thread_assigns_during_the_capture_is_not_replayed(xp):
    def step(p):
        on_another_thread(lambda: pending and setattr(p, "save", pending.pop()))
        p.u = xp.add(p.u, 1)

    fast, p, pending = graphed(step), Plain(xp.asarray(0)), []
    fast(p), pending.append(True), fast(p)
    assert p.save
    p.save = False
    fast(p)
    assert (p.save, value(xp, p.u), fast.stats().replays) == (False, 3, 1)


def test_a_scan_that_carries_an_object(xp):
    def body(state, _):
        return Frozen(xp.add(state.u, state.k), state.u), Record(state.u, None)

    last, ys = scan(body, Frozen(xp.asarray(1), xp.asarray(1)), length=5)
    assert (value(xp, last.u), xp.asnumpy(ys.u).tolist()) == (13, [1, 2, 3, 5, 8])


def test_objects_without_arrays_are_told_apart(xp):
    up, down, x = Plain(None), Plain(None), xp.asarray([0])
    fast = graphed(lambda x, way: xp.add(x, 1 if way is up else -1))
    assert [value(xp, fast(x, way)) for way in [down] * 3 + [up] * 3] == [-1] * 3 + [1] * 3


def test_methods_of_slotted_and_short_lived_objects(xp):
    class Counter(Slotted):
        __slots__ = ()

        @graphed
        def step(self):
            self.u = xp.add(self.u, 1)

    class State(Plain):
        @graphed
        def following(self):
            return State(xp.add(self.u, 1))

    counter, state = Counter(xp.asarray([0])), State(xp.asarray([0]))
    for _ in range(20):
        counter.step()
        state = state.following()
    assert (value(xp, counter.u), counter.step.stats().replays) == (20, 18)
    assert (value(xp, state.u), State.following.stats().replays > 10) == (20, True)


def test_eager_calls_see_the_assignments_so_far(xp):
    class Solver(Plain):
        def note(self):
            self.k += 1
            seen.append(value(xp, self.u))

        @graphed
        def step(self):
            self.u = xp.add(self.u, 1)
            eager(self.note)()
            self.u = xp.multiply(self.u, 2)

    seen, solver = [], Solver(xp.asarray([0]), 0)
    for _ in range(5):
        solver.step()
    assert (seen, value(xp, solver.u), solver.k) == ([1, 3, 7, 15, 31], 62, 5)
    assert solver.step.stats().replays == 3


def test_an_eager_call_that_later_changes_what_the_graph_reads(xp):
    def adapt(p):
        if value(xp, p.u) == 3:
            p.k = 5

    def step(p):
        eager(adapt)(p)
        p.u = xp.add(p.u, p.k)

    fast, p = graphed(step), Plain(xp.asarray([0]))
    fast(p), fast(p), fast(p)
    with pytest.raises(RuntimeError, match=r"changed p\.k"):
        fast(p)


@pytest.mark.parametrize("failing", [1, 3], ids=["at capture", "in a replay"])
def test_an_eager_calls_exception_leaves_the_assignments_so_far(xp, failing):
    def step(p):
        p.u = xp.add(p.u, 1)
        eager(lambda: 1 / next(divisors))()
        p.u = xp.add(p.u, 10)

    fast, p, divisors = graphed(step), Plain(xp.asarray([0])), iter([1] * failing + [0, 1, 1])
    for _ in range(failing):
        fast(p)
    with pytest.raises(ZeroDivisionError):
        fast(p)
    fast(p), fast(p)
    assert value(xp, p.u) == 11 * (failing + 2) + 1


def test_a_capture_that_fails_assigns_nothing(xp):
    def step(p, fields):
        p.u, fields[0] = xp.add(p.u, 1), xp.add(p.u, 1)
        xp.asnumpy(p.u)

    fast, p, fields = graphed(step), Plain(xp.asarray([0])), [xp.asarray([0])]
    fast(p, [xp.asarray([0])])
    with pytest.raises(RuntimeError, match="cannot be captured"):
        fast(p, fields)
    assert (value(xp, p.u), value(xp, fields[0])) == (1, 0)


def test_another_thread_sees_the_real_arrays_during_a_capture(xp):
    def step(p):
        on_another_thread(lambda: seen.append(p.u))
        return xp.add(p.u, 1)

    fast, p, seen = graphed(step), Plain(xp.asarray([0])), []
    fast(p), fast(p)
    assert [each is p.u for each in seen] == [True, True]


def test_another_thread_never_gets_an_array_that_is_yet_to_be_computed(xp):
    def step(p):
        p.u = xp.add(p.u, 1)
        on_another_thread(lambda: seen.put(p.u))

    fast, p, seen = graphed(step), Plain(xp.asarray([0])), queue.SimpleQueue()
    for _ in range(5):
        fast(p)
    assert [value(xp, seen.get()) for _ in range(seen.qsize())] == [1, 1]


def test_deleting_an_attribute_that_is_there_only_later(xp):
    def step(p):
        with suppress(AttributeError):
            del p.cache

    fast, p = graphed(step), Plain(xp.asarray([0]))
    for n in range(8):
        if n > 3:
            p.cache = 1
        fast(p)
        assert not hasattr(p, "cache")
    assert fast.stats().replays == 4


def test_a_function_that_changes_an_objects_class(xp):
    fast, objects = graphed(lambda p: setattr(p, "__class__", Record)), []
    objects += [Plain(xp.asarray([0])) for _ in range(4)]
    with pytest.warns(RuntimeWarning, match="it assigns to __class__,"):
        assert [(fast(p), type(p))[1] for p in objects] == [Record] * 4


@pytest.mark.parametrize("is_enum", [False, True])
def test_a_number_or_an_enum_that_has_attributes(xp, is_enum):
    held = enum.Enum("Mode", "A").A if is_enum else type("Quantity", (float,), {})(2)
    fast, x = graphed(lambda x, held: xp.add(x, held.unit)), xp.asarray([0])
    for held.unit in (1, 1, 1, 2, 2, 2):
        assert value(xp, fast(x, held)) == held.unit


def test_a_scan_whose_body_assigns_to_its_object(xp):
    class Cell(Plain):
        def body(self, carry, x, other):
            self.u = xp.add(self.u, x)
            return xp.add(carry, other.u), self.u

    cell, other = Cell(xp.asarray(0)), Plain(None)
    for n in range(3):
        other.u = xp.asarray(n)
        total, ys = scan(cell.body, xp.asarray(0), xp.asarray([1] * 5), invariants=[other])
        assert (value(xp, total), xp.asnumpy(ys).tolist()) == (
            5 * n,
            [*range(5 * n + 1, 5 * n + 6)],
        )


@pytest.mark.gpu
def test_sparse_matrices(cp):
    from cupyx.scipy import sparse

    def step(matrix, x):
        scaled = matrix * 2.0
        return scaled, eager(matrix.dot)(x) + eager(lambda a, v: a @ v)(
            scaled, x
        ) + matrix.data.sum()

    allocator.install()
    fast, x = graphed(step), cp.arange(50.0)
    for n in range(1, 7):
        matrix = sparse.csr_matrix(cp.eye(50) * n + cp.eye(50, k=1))
        matrix.sum_duplicates()
        (scaled, y), (expected, expected_y) = fast(matrix, x), step(matrix, x)
        assert (scaled.toarray() == expected.toarray()).all()
        assert cp.allclose(y, expected_y)
    assert fast.stats().replays == 4
