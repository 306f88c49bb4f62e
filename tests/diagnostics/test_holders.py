"""The error names what holds the arrays, and the search for that does no harm."""

import collections
import ctypes
import dataclasses
import pickle
import sys
import threading
import time
import weakref

import pytest

import allocator
from allocator.diagnostics import holders
from allocator.diagnostics.records import ArrayHolder
from tests.rigs import MiB

pytestmark = pytest.mark.growth("chunks")


@pytest.fixture
def new(rig, cp, monkeypatch):
    monkeypatch.setattr(holders, "_paid_off_at", 0.0)
    rig.current_pool(limit="100MiB")
    return lambda size: cp.ndarray(size * MiB, "b")


def message(new):
    try:
        new(90)
    except allocator.OutOfMemoryError as error:
        return str(error)


@dataclasses.dataclass(slots=True)
class Slotted:
    field: object


class Hostile:
    def __getattribute__(self, name):
        raise AssertionError("the search ran the program's code")

    __repr__ = __iter__ = __getattribute__


def closure(kept):
    return lambda: kept


def generator(kept):
    yield kept


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda x: x, "`holder`"),
        (lambda x: [[x]], "`holder`"),
        (lambda x: collections.deque([x]), "`holder`"),
        (lambda x: Slotted({Hostile(): Hostile(), 1: x}), "`holder.field`"),
        (lambda x: {"plan_cache": {1: x}}, "`holder['plan_cache']`"),
        (lambda x: list(x.reshape(4, -1)), "`holder`"),
        (closure, "`holder.kept`"),
        (generator, "`holder.kept`"),
        (lambda x: x.data, "`holder`"),
        (lambda x: x.reshape(4, -1).T, "`holder`"),
    ],
)
def test_the_holder_is_named(new, wrap, name):
    holder = wrap(new(40))
    text = message(new)
    assert f"\n40.0 MiB in 1 array is held by {name} in test_the_holder_is_named()." in text
    assert "views" not in text
    del holder


def test_the_container_with_the_most_of_a_block_is_named(new):
    _last = (_parts := [Slotted(row) for row in new(40).reshape(10, -1)])[-1].field
    assert "is held by `_parts`" in message(new)


def test_a_view_is_not_blamed_while_its_base_is_kept_out_of_sight(new):
    view = new(40)[:10]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(view.base))  # as compiled code might keep it
    assert "views" not in message(new)
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(view.base))
    holders._paid_off_at = 0
    assert "views of only 10 B" in message(new)


def test_another_thread_s_variable_and_an_error_that_is_being_handled(new):
    def wait():
        waiting = new(30)
        ready.set()
        done.wait()
        return waiting

    def fail():
        temporary = new(50)
        raise KeyError(len(temporary))

    ready, done = threading.Event(), threading.Event()
    (thread := threading.Thread(target=wait)).start()
    ready.wait()
    try:
        fail()
    except KeyError:
        text = message(new)
    done.set()
    thread.join()
    assert "`waiting` in wait()" in text
    assert "`temporary` in fail(), a dead frame in the traceback of" in text


def test_the_search_keeps_nothing_alive(rig, new, no_gc):
    array = new(40)
    reference = weakref.ref(array)
    assert "`array`" in message(new)
    del array
    assert (reference(), rig.pools[0].stats().allocated_bytes) == (None, 0)


def test_a_program_s_own_locals_are_left_whole(new):
    array = new(40)
    variables = locals()
    assert "is held by" in message(new)
    assert variables["array"] is array


@pytest.mark.skipif(
    sys.version_info >= (3, 13), reason="exec no longer adds to a function's locals"
)
def test_a_variable_from_exec_survives_the_search(new):
    _kept = new(40)
    exec("setting = 5")
    assert "is held by" in message(new)
    assert locals()["setting"] == 5


def test_a_retry_makes_no_search_and_printing_gets_a_share_of_the_time(new, monkeypatch):
    clock, searches = [time.monotonic()], []

    def search(*_):
        searches.append(clock.append(clock.pop() + 0.2))
        return []

    monkeypatch.setattr(holders, "_search", search)
    monkeypatch.setattr(holders, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    _kept = new(40)
    with pytest.raises(MemoryError) as caught:
        new(90)
    assert not searches
    for _ in range(5):
        message(new)
    assert len(searches) == 1
    monkeypatch.setattr(sys, "last_value", caught.value, raising=False)  # as when it is not caught
    str(caught.value)
    assert len(searches) == 2


def test_a_huge_container_does_not_hide_the_others(new):
    _numbers, _model = [0] * 20_000_000, Slotted(Slotted([new(40)]))
    assert "`_model.field.field`" in message(new)


def test_a_pickled_error_carries_the_names(new):
    _kept = new(40)
    with pytest.raises(MemoryError) as caught:
        new(90)
    assert "`_kept`" in str(pickle.loads(pickle.dumps(caught.value)))


@pytest.mark.parametrize(("are_tensors", "call"), [(False, ".copy()"), (True, ".clone()")])
def test_a_saved_holder_still_says_how_to_copy(host, tmp_path, are_tensors, call):
    holder = ArrayHolder("`rows`", "variable", 8 * MiB, 2, 8 * MiB, 64, None, are_tensors)
    dataclasses.replace(host.pool().snapshot(), holders=(holder,)).save(tmp_path / "s.pickle")
    assert allocator.load_snapshot(tmp_path / "s.pickle").holders == (holder,)
    assert f"keep a `{call}` of each" in str(holder)
