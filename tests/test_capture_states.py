"""A capture passes through the states that `docs/architecture.md` draws, and no others."""

from contextlib import suppress

import pytest

import allocator
from allocator.backends.cupy_internals.streams import unwrapped
from allocator.graphs.capture import Capture


@pytest.fixture
def states(monkeypatch):
    """Gives the names of the states that captures have entered so far."""
    entered = []

    def note(capture, name, value):
        if name == "state" and entered[-1:] != [value.name]:
            entered.append(value.name)
        object.__setattr__(capture, name, value)

    monkeypatch.setattr(Capture, "__setattr__", note)
    return lambda: " ".join(entered)


def test_a_capture_block(xp, states):
    with allocator.capture():
        assert states() == "NEW BEGINNING OPEN"
    assert states() == "NEW BEGINNING OPEN ENDING FREEZING CAPTURED"


def test_a_streams_own_methods(rig, xp, states):
    rig.captured(tuple)
    assert states() == "NEW BEGINNING OPEN ENDING FREEZING CAPTURED"


def test_an_exception_in_the_block(xp, states):
    with suppress(ZeroDivisionError), allocator.capture():
        divmod(1, 0)
    assert states() == "NEW BEGINNING OPEN ENDING FREEZING FAILED"


def test_an_eager_call(xp, states):
    fast = allocator.graphed(lambda x: xp.add(allocator.eager(xp.negative)(xp.add(x, 1)), 1))
    x = xp.asarray([1])
    assert [xp.asnumpy(fast(x)).item() for _ in range(3)] == [-1] * 3
    segment = "BEGINNING OPEN ENDING FREEZING CUT"
    assert states() == f"NEW {segment} {segment} FREEZING CAPTURED"


def test_an_end_that_the_driver_refuses_leaves_it_open(host, cp, states, monkeypatch):
    host.current_pool()
    with host.new_stream() as stream:
        stream.begin_capture()
        with monkeypatch.context() as patch:
            patch.setattr(stream.capture, "origin", None)
            with pytest.raises(RuntimeError, match="not begun on this stream"):
                stream.end_capture()
        assert states() == "NEW BEGINNING OPEN ENDING OPEN"
        stream.end_capture()
    assert states().endswith("OPEN ENDING FREEZING CAPTURED")


def test_a_capture_that_is_ended_unseen(rig, xp, states):
    with rig.new_stream() as stream:
        stream.begin_capture()
        _graph = unwrapped(stream, "end_capture")()
        with pytest.warns(RuntimeWarning, match="not ended by end_capture"):
            rig.pools[0].stats()
    assert states() == "NEW BEGINNING OPEN FREEZING CAPTURED"


def test_a_capture_that_is_begun_unseen(rig, xp, states):
    with rig.new_stream() as stream:
        unwrapped(stream, "begin_capture")()
        _block = rig.pools[0].malloc(64)
        _graph = unwrapped(stream, "end_capture")()
    assert states() == "NEW ADOPTED"
