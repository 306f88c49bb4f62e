"""Seeded random programs, each run eagerly and then by `graphed` or `scan`.

A program works on an object, a dict, two arrays and a global, all of which may be views of the same
tables. Between its calls the caller replaces some of them.
"""

import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import allocator

SEEDS_PER_TEST, CALLS = 10, 7
STEPS = ["add", "add", "update", "flip", "assign", "assign", "item", "swap", "fork", "cut", "drop"]


class Box:
    pass


class SlottedBox:
    __slots__ = ("a", "b", "child", "k")


class World:
    """Everything that a program and its caller have. The same seed makes the same one."""

    def __init__(self, rig, xp, seed):
        self.rig, self.xp, self.random = rig, xp, random.Random(seed)
        pick = self.random.choice
        self.size = size = pick([3, 128, 128, 40_000, 40_000, 300_000])
        self.tables = [xp.asarray(np.arange(3 * size) % 7 + n) for n in range(3)]
        self.fresh_share = pick([0.3, 0.9, 1])
        self.box, self.side = pick([Box, SlottedBox, SimpleNamespace])(), rig.new_stream()
        self.box.child = child = Box()
        self.box.a, self.box.b, child.a, self.box.k, child.parent = *self.arrays(3), 1, self.box
        self.fields = dict(zip("pq", self.arrays(2), strict=True))
        self.x, self.y, self.shared = self.arrays(3)
        numbers = lambda: [self.random.randrange(99) for _ in "ab"]  # noqa: E731
        self.program = [(pick(STEPS), *numbers()) for _ in range(self.random.randint(1, 10))]
        self.results = []

    def arrays(self, count):
        size, pick = self.size, self.random.choice
        cuts = [
            slice(size),
            slice(1, size + 1),
            slice(None, None, 3),
            slice(None, 2 * size - 1, -1),
        ]
        return [
            self.xp.asarray(np.full(size, self.random.randrange(9)))
            if self.random.random() < self.fresh_share
            else pick(self.tables)[pick(cuts)]
            for _ in range(count)
        ]

    def function(self, cut):
        rig, xp, program, shared, side = self.rig, self.xp, self.program, self.shared, self.side

        def run(box, fields, x, y):
            values = [x, y, shared, box.a, fields["p"]]
            for step, first, second in program:
                a, b = values[first % len(values)], values[second % len(values)]
                if step == "add":
                    values.append(xp.add(a, b) if first % 2 else xp.add(box.child.a, box.k))
                elif step == "update":
                    xp.add(a, b, out=a)
                elif step == "flip":
                    values.append(a[::-1])
                elif step == "assign":
                    (box.child.parent if first % 2 else box.child).a = b
                elif step == "item":
                    values.append(fields["q"])
                    fields["pq"[first % 2]] = b
                elif step == "swap":
                    box.a, box.b = box.b, box.a
                elif step == "cut":
                    values.append(cut(xp.subtract)(a, b))
                elif step == "drop":
                    del values[5 + first % 3 : 6 + first % 3]
                else:
                    side.wait_event((main := rig.current_stream()).record())
                    with side:
                        left = xp.add(a, 1)
                    right = xp.negative(b)
                    main.wait_event(side.record())
                    values.append(xp.add(left, right))
                    side.wait_event(main.record())  # `left` goes back to the side stream.
                    main.wait_event(side.record())
            return values[-2:]

        return run

    def change_something(self):
        (array,), what = self.arrays(1), self.random.randrange(10)
        if what < 2:
            self.x = array
        elif what == 2:
            self.box.a = array
        elif what == 3:
            self.fields = {**self.fields, "q": array}
        elif what == 4:
            self.box.k = 3 - self.box.k
        elif what == 5:
            self.y = self.shared
        elif what == 6:
            self.x, self.y = self.results[-2:]

    def contents(self):
        box, kept = self.box, [*self.tables, *self.fields.values(), *self.results]
        return [self.xp.asnumpy(a) for a in (box.a, box.b, box.child.a, self.x, self.y, *kept)]


def by_calls(world, wrap, cut):
    function = wrap(world.function(cut))
    for _ in range(CALLS):
        for _ in range(world.random.randint(1, 3)):
            world.results += function(world.box, world.fields, world.x, world.y)
        world.change_something()
    return function


def by_loops(world, loop, cut):
    function, xp = world.function(cut), world.xp

    def body(carry, x, box, fields, y):
        first, second = function(box, fields, xp.add(carry, x), y)
        return xp.remainder(first, 1000), xp.add(second, 0)

    for _ in range(3):
        xs = xp.asarray(np.arange(5 * world.size).reshape(5, -1) % 5)
        carry, ys = loop(body, world.x, xs, invariants=(world.box, world.fields, world.y))
        world.results += [carry, *ys]
        world.change_something()


def python_loop(body, carry, xs, invariants):
    ys = []
    for x in xs:
        carry, y = body(carry, x, *invariants)
        ys.append(y)
    return carry, ys


def compare(rig, xp, seed, run, plain, ours):
    """Returns what `run` did, or None if it raised the one error that such a program can meet."""
    expected, actual = World(rig, xp, seed), World(rig, xp, seed)
    run(expected, plain, lambda function: function)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(is thrashing|runs eagerly, because it changes)")
        try:
            outcome = run(actual, ours, allocator.eager)
        except RuntimeError as error:
            if "by another name" not in str(error):
                raise
            return None
    for got, wanted in zip(actual.contents(), expected.contents(), strict=True):
        assert_array_equal(got, wanted, err_msg=f"seed {seed}: {actual.program}")
    return outcome or True


def seeds(rig, batch):
    first = SEEDS_PER_TEST * (2 * batch + (rig.growth == "virtual"))
    return range(first, first + SEEDS_PER_TEST)


@pytest.mark.parametrize("batch", range(3))
def test_graphed_equals_eager(rig, xp, batch):
    done = [
        compare(rig, xp, s, by_calls, lambda f: f, allocator.graphed) for s in seeds(rig, batch)
    ]
    assert sum(each.stats().replays for each in done if each) > SEEDS_PER_TEST


@pytest.mark.parametrize("batch", range(2))
def test_scan_equals_a_python_loop(rig, xp, batch):
    done = [compare(rig, xp, s, by_loops, python_loop, allocator.scan) for s in seeds(rig, batch)]
    assert done.count(None) <= 2
