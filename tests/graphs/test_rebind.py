"""Repointing a graph from one array to another."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import allocator
from tests.arrays import arrays_for
from tests.rigs import MiB

N = MiB // 4


@pytest.fixture
def full(xp):
    return lambda value, size=N: xp.asarray(np.full(size, value, "f"))


@pytest.mark.parametrize("pooled", [False, True])
def test_inputs_outputs_and_their_views_move_again_and_again(xp, pooled):
    x, out = xp.asarray(np.zeros(8)), xp.asarray(np.zeros(4))
    xp.add(xp.multiply(x[::2], 10), x[:3:-1])
    with allocator.capture(allocator.new_pool_id() if pooled else None) as graph:
        xp.add(xp.multiply(x[::2], 10), x[:3:-1], out=out)
    pairs = []
    for n in range(3):
        pairs.append((np.arange(8.0) + n, xp.asarray(np.zeros(4))))
        graph.rebind(x, x := xp.asarray(pairs[-1][0]))
        graph.rebind(out, out := pairs[-1][1])
        graph.launch()
    for data, result in pairs:
        assert_array_equal(xp.asnumpy(result), data[::2] * 10 + data[:3:-1])


def test_rows_of_one_array(rig, xp):
    rows = xp.asarray(np.arange(3 * 128, dtype="f").reshape(3, 128))
    with allocator.capture() as graph:
        y = xp.add(rows[0], 1)
    graph.rebind(rows[0], rows[2])
    del rows
    bystanders = rig.bystanders(rig.pools[0], 1536)
    graph.launch()
    assert (xp.asnumpy(y)[0], len(bystanders) > 0) == (257, True)


@pytest.mark.parametrize("remembered", [16, 0])
def test_new_freezes_and_old_thaws_after_the_earlier_launches(
    rig, xp, full, monkeypatch, remembered
):
    monkeypatch.setattr("allocator.graphs.rebind._MOST_REMEMBERED", remembered)
    pool, old, new, total = rig.pools[0], full(1), full(10), full(0)
    xp.add(total, total, out=total)
    with allocator.capture() as graph:
        rig.stall()
        xp.add(total, old, out=total)
    stream = rig.new_stream()
    rig.synchronize()
    graph.launch(stream)
    graph.rebind(old, new)
    del old, new
    others = [full(1000) for _ in range(8)]
    rig.current_stream().synchronize()
    assert (pool.stats().frozen_bytes, pool.stats().pending_bytes) == (MiB, MiB)
    graph.launch(stream)
    stream.synchronize()
    pool.trim()
    assert (pool.stats().pending_bytes, len(others)) == (0, 8)
    assert (xp.asnumpy(total) == 11).all()


def test_a_refusal_leaves_the_graph_unchanged(xp, full):
    x, other = full(1), full(2)
    with allocator.capture() as graph:
        y = xp.add(x, other)
    for old, new, text in [
        (x, full(0, N + 1), "layouts differ"),
        (x, xp.asarray(np.zeros(N, "i")), "layouts differ"),
        (x, full(0, 2 * N)[::2], "layouts differ"),
        (x, full(0, N + 1)[1:], "less aligned"),
        (y, full(0), "allocated in the capture"),
        (x, other, "overlaps another"),
        (x, y, "overlaps another"),
        (full(0), full(0), "does not use old"),
    ]:
        with pytest.raises(ValueError, match=text):
            graph.rebind(old, new)
    with pytest.raises(TypeError, match="new must be a CuPy array"):
        graph.rebind(x, np.zeros(N, "f"))
    graph.launch()
    assert (xp.asnumpy(y) == 3).all()
    graph.close()
    with pytest.raises(RuntimeError, match="it was closed"):
        graph.rebind(x, full(0))


@pytest.mark.gpu
@pytest.mark.parametrize("home", ["chunks", "virtual"])
def test_copies_memsets_reductions_and_transforms(cp, growth, home):
    def work(x, out):
        out[0].data.copy_from_device_async(x[64:].data, 256)
        cp.cuda.runtime.memsetAsync(out[1].data.ptr, 0, 128, cp.cuda.get_current_stream().ptr)
        out[2] = x.sum()
        out[3] = abs(cp.fft.rfft(x))[:64]

    elsewhere = allocator.Allocator(growth=home)
    allocator.install(growth=growth)
    x, out, expected = cp.zeros(128, "f"), cp.ones((4, 64), "f"), cp.ones((4, 64), "f")
    with cp.cuda.using_allocator(elsewhere.malloc):
        new_x, new_out = cp.arange(128, dtype="f"), cp.ones((4, 64), "f")
    work(new_x, expected)
    with allocator.capture() as graph:
        work(x, out)
    graph.rebind(x, new_x)
    graph.rebind(out, new_out)
    graph.launch()
    assert_array_equal(new_out.get(), expected.get())
    assert (out == 1).all()


@pytest.mark.gpu
def test_a_driver_error_leaves_the_graph_unchanged(cp, monkeypatch):
    def fail(*_):
        raise RuntimeError("injected")

    allocator.install()
    x, first, second = (cp.full(64, value, "f") for value in (1, 10, 100))
    x + x
    with allocator.capture() as graph:
        y = x + x
    with monkeypatch.context() as patch:
        patch.setattr("cuda.bindings.driver.cuGraphExecUpdate", fail)
        with pytest.raises(RuntimeError, match="injected"):
            graph.rebind(x, first)
    graph.launch()
    assert y[0] == 2
    graph.rebind(x, second)
    graph.launch()
    assert y[0] == 200


def test_an_array_from_another_pool_is_kept_alive(rig, xp, full, cp):
    x, other = full(1), rig.pool(watch_captures=False)
    with cp.cuda.using_allocator(other.malloc):
        new = full(10)
    with allocator.capture() as graph:
        y = xp.add(x, 1)
    graph.rebind(x, new)
    del new
    bystanders = rig.bystanders(other, MiB)
    graph.launch()
    assert (xp.asnumpy(y).max(), len(bystanders) > 0) == (11, True)


def test_an_array_from_another_pool_goes_at_once_if_no_launch_is_queued(rig, xp, full, cp):
    x, other, held = full(0), rig.pool(watch_captures=False), []
    with allocator.capture() as graph:
        xp.add(x, 1)
    for value in range(10):
        with cp.cuda.using_allocator(other.malloc):
            new = full(value)
        rig.synchronize()  # A busy stream could be running a launch, for all that `rebind` knows.
        graph.rebind(x, x := new)
        held.append(weakref.ref(x))
        graph.launch()
        rig.synchronize()
    assert [each() is not None for each in held] == [False] * 9 + [True]


def test_only_the_last_array_from_another_pool_is_held(rig, xp, full, cp):
    x, total, other = full(0), full(0), rig.pool(watch_captures=False)
    xp.add(total, x, out=total)
    with allocator.capture() as graph:
        rig.stall(1)
        xp.add(total, x, out=total)
    stream = rig.new_stream()
    for value in range(1, 101):
        with cp.cuda.using_allocator(other.malloc):
            new = full(value)
        rig.current_stream().synchronize()
        graph.rebind(x, x := new)
        graph.launch(stream)
    del x, new
    stream.synchronize()
    assert (xp.asnumpy(total) == 5050).all()
    assert rig.eventually(lambda: other.stats().allocated_bytes == MiB)


def fail_updates(monkeypatch, api):
    """Each rebinding makes another executable, and the old one keeps its parameters."""
    repoint = api.repoint

    def reinstantiate(executable, uses, distance):
        steps, successor = executable.graph.steps(), replace(executable, last_launches={})
        executable.graph = SimpleNamespace(steps=lambda: steps)
        return repoint(successor, uses, distance)

    monkeypatch.setattr(api, "repoint", reinstantiate)


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("ours", [False, True])
def test_a_launch_that_is_overtaken_by_a_reinstantiation(host, cp, monkeypatch, pooled, ours):
    """Another thread can rebind once a launch has picked its executable, and before it is made."""

    def overtake(*_):
        monkeypatch.undo()
        fail_updates(monkeypatch, host.backend.captures)
        graph.rebind(arrays.pop(0), arrays[0])
        host.synchronize()
        bystanders.extend(host.bystanders(home, MiB))
        host.synchronize()

    pool, xp, bystanders = host.current_pool(), arrays_for(host, cp), []
    home = pool if ours else host.pool(watch_captures=False)
    x, total = (xp.asarray(np.zeros(N, "f")) for _ in range(2))
    with cp.cuda.using_allocator(home.malloc):
        arrays = [xp.asarray(np.full(N, value, "f")) for value in (1, 2)]
    with allocator.capture(allocator.new_pool_id() if pooled else None) as graph:
        xp.add(x, 0, out=total)
    graph.rebind(x, arrays[0])
    host.synchronize()
    monkeypatch.setattr(host.backend.devices[0], "note_use", overtake)
    graph.launch()
    assert (len(bystanders) > 0, (xp.asnumpy(total) == 1).all()) == (True, True)
    bystanders.clear()
    assert host.eventually(lambda: home.stats().allocated_bytes == (3 if ours else 1) * MiB)


def test_an_array_is_held_for_the_launches_of_a_replaced_executable(host, cp, monkeypatch):
    """Where an update fails, the driver does not know that the two executables are one graph."""
    host.current_pool()
    xp, other, api = arrays_for(host, cp), host.pool(watch_captures=False), host.backend.captures
    x, y, total = (xp.asarray(np.zeros(N, "f")) for _ in range(3))
    with allocator.capture(allocator.new_pool_id()) as graph:
        xp.add(x, y, out=total)
    with cp.cuda.using_allocator(other.malloc):
        graph.rebind(x, x := xp.asarray(np.ones(N, "f")))
    spares = [xp.asarray(np.zeros(N, "f")) for _ in range(2)]
    host.synchronize()
    graph.launch(host.new_stream())
    fail_updates(monkeypatch, api)
    graph.rebind(y, spares[0])
    graph.rebind(x, x := spares[1])
    _bystanders = [host.filled(other, MiB, 7) for _ in range(8)]
    host.current_stream().synchronize()
    host.synchronize()
    assert (xp.asnumpy(total) == 1).all()


@pytest.mark.gpu
def test_it_knows_how_far_cupys_kernels_reach(cp):
    allocator.install()
    rows = cp.arange(4 * 128, dtype="f").reshape(4, 128)
    with allocator.capture() as graph:
        y = rows[0] + rows[1]
        cp.add(rows[2:], 0)
    with pytest.raises(ValueError, match="part of a larger array"):
        graph.rebind(rows[2], cp.zeros(128, "f"))
    with pytest.raises(ValueError, match="overlaps another"):
        graph.rebind(rows[0], rows[3])
    graph.rebind(rows[0], cp.ones(128, "f"))
    graph.rebind(rows[1], rows[0])
    graph.launch()
    assert y[:2].tolist() == [1, 2]
