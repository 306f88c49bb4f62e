"""Arrays that a function finds in a global or a closure's variable, however deep they lie."""

import gc
import queue
import threading
import weakref
from argparse import Namespace
from collections import deque, namedtuple
from functools import partial, reduce
from operator import attrgetter
from types import SimpleNamespace

import numpy as np
import pytest

from allocator import eager, graphed, scan
from tests.arrays import unwatched

pytestmark = pytest.mark.growth("chunks")

Pair = namedtuple("Pair", "w k")


class Model:
    __slots__ = ("w",)

    def __init__(self, w):
        self.w = w

    def weights(self):
        return self.w


def cyclic(w):
    held = {"w": w}
    held["self"] = held
    return held


HOLDERS = {
    "list": (lambda w: [w], lambda held: held[0]),
    "tuple": (lambda w: (w,), lambda held: held[0]),
    "deque": (lambda w: deque([w]), lambda held: held[0]),
    "dict": (lambda w: {"w": w}, lambda held: held["w"]),
    "named tuple": (lambda w: Pair(w, 1), lambda held: held.w),
    "namespace": (lambda w: SimpleNamespace(w=w), lambda held: held.w),
    "object": (Model, lambda held: held.weights()),
    "class": (lambda w: type("Settings", (), {"w": w}), lambda held: held.w),
    "nested": (lambda w: {"layers": [(Model(w),)]}, lambda held: held["layers"][0][0].w),
    "cyclic": (cyclic, lambda held: held["self"]["self"]["w"]),
    "closure": (lambda w: lambda: w, lambda held: held()),
    "default": (lambda w: lambda w=w: w, lambda held: held()),
    "method": (lambda w: Model(w).weights, lambda held: held()),
    "partial": (lambda w: partial(lambda w: w, w), lambda held: held()),
}
holders = pytest.mark.parametrize(("hold", "take"), HOLDERS.values(), ids=HOLDERS)


@holders
@pytest.mark.parametrize("wrap", [lambda f: f, eager], ids=["in the graph", "in an eager call"])
def test_the_caller_replaces_what_holds_an_array(xp, hold, take, wrap):
    fast, held, results = graphed(lambda: wrap(xp.multiply)(take(held), 2)), None, []
    for n in range(3):
        held = hold(xp.asarray(n))
        results += [xp.asnumpy(fast()) for _ in range(4)]
    assert results == [0] * 4 + [2] * 4 + [4] * 4
    assert (fast.stats().captures, fast.stats().replays) == (3, 6)


@holders
def test_a_scans_body_after_the_caller_replaces_it(xp, hold, take):
    def body(carry, _):
        return xp.add(carry, take(held)), None

    for n in range(4):
        held = hold(xp.asarray(n))
        assert xp.asnumpy(scan(body, xp.asarray(0), None, length=5)[0]) == 5 * n


@holders
def test_the_function_replaces_what_holds_an_array(xp, hold, take):
    def step():
        nonlocal held
        held = hold(xp.add(take(held), 1))

    fast, held = graphed(step), hold(xp.asarray(0))
    with pytest.warns(RuntimeWarning, match="changes held, which is not among its arguments"):
        [fast() for _ in range(10)]
    assert xp.asnumpy(take(held)) == 10


@holders
def test_a_failed_capture_leaves_no_uncomputed_array_in_it(xp, hold, take):
    def step():
        nonlocal held
        if fails():
            held = hold(xp.add(take(held), 1))
            raise KeyError

    fast, held, fails = graphed(step), hold(xp.asarray(0)), unwatched(iter([0, 1]).__next__)
    fast()
    before = held
    with pytest.raises(KeyError):
        fast()
    assert held is before


def test_one_of_two_names_for_a_holder_is_replaced(xp):
    first = second = {"w": xp.asarray(1)}
    fast = graphed(lambda: xp.add(first["w"], second["w"]))
    assert [xp.asnumpy(fast()) for _ in range(3)] == [2] * 3
    second = {"w": xp.asarray(10)}
    assert [xp.asnumpy(fast()) for _ in range(3)] == [11] * 3


def test_a_new_holder_has_its_array_under_another_key(xp):
    fast, held = graphed(lambda: xp.add(*held.values(), 0)), {"a": xp.asarray(1)}
    assert [xp.asnumpy(fast()) for _ in range(3)] == [1] * 3
    held = {"b": xp.asarray(2)}
    assert xp.asnumpy(fast()) == 2


def test_a_dict_exchanges_its_key_for_another(xp):
    """A new dict at the address of a dropped one looks the same."""
    fast, held = graphed(lambda: xp.add(*held.values(), 0)), {"a": xp.asarray(1)}
    assert [xp.asnumpy(fast()) for _ in range(3)] == [1] * 3
    held.clear()
    held["b"] = xp.asarray(2)
    assert xp.asnumpy(fast()) == 2


@pytest.mark.parametrize("kind", [kind for kind in HOLDERS if kind != "cyclic"])
def test_the_caller_replaces_a_holder_that_an_eager_call_is_passed(xp, kind):
    """An eager call refuses a dict that contains itself."""
    hold, take = HOLDERS[kind]
    fast, held = graphed(lambda: eager(lambda each: xp.multiply(take(each), 2))(held)), None
    for n in range(3):
        held = hold(xp.asarray(n))
        assert [xp.asnumpy(fast()) for _ in range(4)] == [2 * n] * 4


@pytest.mark.parametrize("wrap", [lambda f: f, eager], ids=["in the graph", "in an eager call"])
def test_an_object_whose_arrays_only_a_library_names(xp, wrap):
    """A sparse matrix is one."""
    take = attrgetter("".join(["ind", "ptr"]))
    fast, held = graphed(lambda: wrap(lambda each: xp.multiply(take(each), 2))(held)), None
    for n in range(3):
        held = Namespace(indptr=xp.asarray(n))
        assert [xp.asnumpy(fast()) for _ in range(4)] == [2 * n] * 4
    held.indptr = xp.asarray(7)
    assert [xp.asnumpy(fast()) for _ in range(4)] == [14] * 4


def test_a_compiled_function_may_be_an_argument(xp):
    fast = graphed(lambda loop, x: loop(lambda c, _: (xp.add(c, 1), None), x, length=2)[0])
    assert [xp.asnumpy(fast(scan, xp.asarray(n))) for n in range(4)] == [2, 3, 4, 5]
    assert fast.stats().replays == 2


def test_the_caller_replaces_a_long_list(xp):
    fast, held = graphed(lambda: xp.multiply(held[0], 2)), None
    for n in range(3):
        held = [xp.asarray(n)] * 2000
        assert [xp.asnumpy(fast()) for _ in range(4)] == [2 * n] * 4


@holders
def test_a_failed_capture_keeps_what_another_thread_has_assigned(xp, hold, take):
    def load():
        nonlocal held
        held = loaded.get()

    def step():
        xp.add(take(held), 1)
        fail_once_loaded()

    @unwatched
    def fail_once_loaded():
        if loaded.qsize():
            (thread := threading.Thread(target=load)).start()
            thread.join()
            raise KeyError

    fast, held, loaded = graphed(step), hold(xp.asarray(0)), queue.SimpleQueue()
    fast()
    loaded.put(hold(xp.asarray(7)))
    with pytest.raises(KeyError):
        fast()
    assert xp.asnumpy(take(held)) == 7


def test_a_failed_capture_undoes_a_swap_and_a_new_view(xp):
    def step():
        nonlocal u, v
        if fails():
            u, v = v[::-1], u
            raise KeyError

    fast, u, v = graphed(step), xp.asarray([1, 2]), xp.asarray([3, 4])
    before, fails = (u, v), unwatched(iter([0, 1]).__next__)
    fast()
    with pytest.raises(KeyError):
        fast()
    assert (u is before[0], v is before[1]) == (True, True)


def test_a_number_takes_the_place_of_an_array(xp):
    fast, x, rate = graphed(lambda: xp.add(x, rate)), xp.asarray(1), xp.asarray(2)
    assert [xp.asnumpy(fast()) for _ in range(3)] == [3] * 3
    rate = 5
    assert xp.asnumpy(fast()) == 6


def test_a_list_gains_an_array(xp):
    fast, layers = graphed(lambda: reduce(xp.add, layers)), [xp.asarray(1), xp.asarray(2)]
    assert [xp.asnumpy(fast()) for _ in range(3)] == [3] * 3
    layers.append(xp.asarray(4))
    assert xp.asnumpy(fast()) == 7


def test_a_cache_that_gains_entries_needs_no_new_graph(xp):
    fast, cache = graphed(lambda: xp.add(cache[0], 1)), {}
    for n in range(10):
        cache[n] = xp.asarray(n)
        assert xp.asnumpy(fast()) == 1
    assert fast.stats().captures == 1


def test_a_new_holder_of_the_same_array_needs_no_new_graph(xp):
    fast, w = graphed(lambda: xp.add(held["w"], 1)), xp.asarray(1)
    for _ in range(10):
        held = {"w": w, "unused": xp.asarray(0)}
        assert xp.asnumpy(fast()) == 2
    assert fast.stats().captures == 1


def test_a_graph_keeps_no_holder_alive(xp):
    fast = graphed(lambda: xp.add(held["w"], 1))
    held = {"w": xp.asarray(1), "unused": xp.asarray(0)}
    fast(), fast()
    unused, held = weakref.ref(held["unused"]), None
    gc.collect()
    assert (unused(), fast.stats().graphs) == (None, 0)


@pytest.mark.parametrize("scans", [1, 2], ids=["after one scan", "after two"])
def test_a_body_that_shared_its_graphs_has_another_object_for_an_eager_call(xp, scans):
    def scale(x, each):
        return xp.multiply(x, each.w)

    def make_body():
        def body(carry, x):
            return xp.add(carry, eager(scale)(x, held)), None

        # Graphs are shared by code, so each case has its own copy of the code.
        body.__code__ = codes.setdefault("body", body.__code__.replace())
        return body

    def total(body):
        return xp.asnumpy(scan(body, xp.asarray(0), xp.asarray([1] * 20))[0])

    held, codes = Model(1), {}
    for body in [make_body() for _ in range(3)]:
        held = Model(1)
        assert [total(body) for _ in range(scans)] == [20] * scans
        held = Model(2)
        assert total(body) == 40


RATE = 1.0


@pytest.mark.parametrize("how", ["global", "closure", "item", "attribute", "NumPy", "was None"])
def test_a_number_that_changes_is_never_stale(xp, monkeypatch, how):
    def rate():
        return RATE * scale * table[700] * options.gain * host[1] * (2 if options.bias else 1)

    def change():
        nonlocal scale
        scale = 2.0

    scale, table, host = 1.0, dict.fromkeys(range(1000), 1.0), np.ones(4)
    options = SimpleNamespace(gain=1.0, bias=None)
    fast, x = graphed(lambda x: xp.multiply(x, rate())), xp.asarray(3.0)
    assert [xp.asnumpy(fast(x)) for _ in range(4)] == [3] * 4
    {
        "global": lambda: monkeypatch.setitem(globals(), "RATE", 2.0),
        "closure": change,
        "item": lambda: table.update({700: 2.0}),
        "attribute": lambda: setattr(options, "gain", 2.0),
        "NumPy": lambda: host.fill(2),
        "was None": lambda: setattr(options, "bias", [x]),
    }[how]()
    assert [xp.asnumpy(fast(x)) for _ in range(4)] == [6] * 4
    assert fast.stats().replays == 4


def test_a_number_that_keeps_changing_gets_one_warning(xp):
    fast, x, results = graphed(lambda x: xp.add(x, n)), xp.asarray(0), []
    with pytest.warns(RuntimeWarning, match="n keeps changing") as caught:  # noqa: PT031
        for n in range(40):  # noqa: B007
            results.append(xp.asnumpy(fast(x)))
    assert (results, len(caught)) == ([*range(40)], 1)
