"""A capture that the user has not asked for disturbs no thread, and no thread disturbs it."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import allocator
from allocator import eager, graphed
from allocator.cupy_patches import holding_back
from allocator.graphs.api import in_capture
from tests.arrays import unwatched

pytestmark = pytest.mark.growth("chunks")


@contextlib.contextmanager
def company():
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def invalidator(rig, times):
    """It does to the first captures what compiled code on another thread could."""
    left = [times]

    def invalidate():
        stream = rig.current_stream()
        if left[0] and (stream.is_capturing() if rig.name == "cuda" else stream.capture):
            left[0] -= 1
            if rig.name == "cuda":
                from cuda.bindings import driver

                in_thread(lambda: (driver.cuCtxSetCurrent(context), driver.cuCtxSynchronize()))
            else:
                stream.capture.valid = False

    if rig.name == "cuda":
        from cuda.bindings import driver

        context = driver.cuCtxGetCurrent()[1]
    return unwatched(invalidate)


@pytest.mark.parametrize("is_last", [False, True])
def test_a_capture_that_is_invalidated_runs_eagerly_and_is_tried_again(rig, xp, is_last):
    def step(x):
        calls["count"] += 1
        log.append(x := xp.add(x, 1))
        invalidate()
        return x if is_last else xp.add(x, 0)

    x, log, calls = xp.asarray([0]), [], {"count": 0}
    fast, invalidate = graphed(step), invalidator(rig, 2)
    with company():
        for _ in range(10):
            x = fast(x)
    assert ([xp.asnumpy(each).item() for each in log], calls["count"]) == ([*range(1, 11)], 10)
    assert (fast.stats().captures, fast.stats().replays) == (1, 5)


def test_a_capture_that_is_always_invalidated_is_tried_ever_more_rarely(rig, xp):
    x = xp.asarray([0])
    invalidate = invalidator(rig, 99)
    note, tries = unwatched(lambda: in_capture() and tries.append(1)), []
    fast = graphed(lambda x: (note(), invalidate(), xp.add(x, 1))[2])
    with company(), pytest.warns(RuntimeWarning, match="invalidated while other threads") as warned:
        results = [xp.asnumpy(fast(x)).item() for _ in range(200)]
    reasons = fast.stats().eager_reasons
    assert (results, len(warned), len(tries) < 20) == ([1] * 200, 1, True), reasons


def test_after_an_eager_call_the_error_blames_no_line(rig, xp):
    x = xp.asarray([0])
    invalidate = invalidator(rig, 1)
    fast = graphed(lambda x: (y := eager(xp.add)(x, 1), invalidate(), xp.add(y, 1))[2])
    fast(x)
    with company(), pytest.raises(RuntimeError, match="most likely by another thread"):
        fast(x)
    assert [xp.asnumpy(fast(x)).item() for _ in range(3)] == [2, 2, 2]


def test_a_function_that_waits_for_the_device_itself_is_still_told(rig, xp):
    (fast := graphed(lambda x: xp.asnumpy(x)))(x := xp.asarray([0]))
    with company(), pytest.raises(RuntimeError, match="cannot be captured"):
        fast(x)


def test_a_held_call_waits_for_the_capture_but_not_for_an_eager_call(xp):
    def start():
        threads.append(thread := threading.Thread(target=held))
        thread.start()
        time.sleep(0.05)
        seen.append(len(ran))

    threads, ran, seen = [], [], []
    held, start_unseen = holding_back.held_back(lambda: ran.append(1)), unwatched(start)
    fast = graphed(lambda x: (eager(start)(), start_unseen(), xp.add(x, 1))[2])
    fast(x := xp.asarray([0])), fast(x)
    [each.join() for each in threads]
    assert (seen, len(ran), fast.stats().captures) == ([1, 2, 3, 3], 4, 1)


def test_a_capture_waits_for_a_call_that_is_under_way(xp):
    events, begun = [], threading.Event()
    held = holding_back.held_back(lambda: (begun.set(), time.sleep(0.1), events.append("ended")))
    note = unwatched(lambda: events.append("ran"))
    (fast := graphed(lambda: note()))()
    (thread := threading.Thread(target=held)).start()
    begun.wait()
    fast()
    thread.join()
    assert events == ["ran", "ended", "ran"]


def test_a_held_call_gives_up_if_the_capture_needs_its_lock(xp, monkeypatch):
    def work():
        with lock:
            taken.set()
            while not holding_back.capturing:
                time.sleep(0.001)
            results.append(holding_back.held_back(int, instead=lambda: "instead")())

    def step(x):
        with lock:
            return xp.add(x, 1)

    monkeypatch.setattr(holding_back, "_PATIENCE", 0.1)
    lock, taken, results = threading.Lock(), threading.Event(), []
    (fast := graphed(step))(x := xp.asarray([0]))
    (thread := threading.Thread(target=work)).start()
    taken.wait()
    assert xp.asnumpy(fast(x)) == 1
    thread.join()
    assert results == ["instead"]


def test_threads_that_each_make_one_call_come_to_replay(xp):
    fast, x = graphed(lambda x: xp.add(x, 1)), xp.asarray([0])
    assert [in_thread(lambda: xp.asnumpy(fast(x)).item()) for _ in range(10)] == [1] * 10
    assert fast.stats().replays == 6


DISTURBANCES = {
    "Device.synchronize": ("", "cp.cuda.Device().synchronize()"),
    "deviceSynchronize": ("", "cp.cuda.runtime.deviceSynchronize()"),
    "a seed": ("cp.random.rand(3)", "cp.random.seed(1); cp.random.rand(3)"),
    "the end of a thread that used cuBLAS": ("cp.eye(8) @ cp.eye(8)", ""),
    "the end of a thread that used cuSOLVER": ("cp.linalg.inv(cp.eye(8))", ""),
    "an FFT plan": ("", "cp.fft.fft(cp.ones(10007, 'F'))"),
    "PyTorch": ("import torch; torch.ones(1, device='cuda')", "torch.cuda.synchronize()"),
    "Numba": ("from numba import cuda; cuda.synchronize()", "cuda.synchronize()"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", DISTURBANCES)
def test_neither_thread_sees_an_error(cp, name):
    def work():
        exec(before, names := {"cp": cp})
        ready.set()
        go.wait()
        exec(during, names)

    def pause():
        if cp.cuda.get_current_stream().is_capturing():
            go.set()
            time.sleep(0.5)

    if name in ("PyTorch", "Numba"):
        pytest.importorskip({"PyTorch": "torch", "Numba": "numba.cuda"}[name])
    allocator.install()
    (before, during), ready, go = DISTURBANCES[name], threading.Event(), threading.Event()
    pause_unseen, x = unwatched(pause), cp.eye(8)
    fast = graphed(lambda x: (y := x @ x, pause_unseen(), y + 1)[2])
    (thread := threading.Thread(target=work)).start()  # Pytest reports its errors.
    ready.wait()
    results = [fast(x) for _ in range(3)]
    thread.join()
    assert [float(each.sum()) for each in results] == [72] * 3
    assert (fast.stats().captures, fast.stats().replays) == (1, 1)


@pytest.mark.gpu
def test_a_server_with_a_thread_for_each_request(cp):
    def model(a, x):
        return cp.fft.fft(cp.linalg.solve(a, cp.tanh(a @ x))).real

    def request(number):
        size = 8 + number % 9
        a, x = cp.eye(size) * 2, cp.asarray(np.full(size, number / 90))
        cp.random.seed(number)
        cp.random.rand(3)
        result = fast(a, x)
        cp.cuda.Device().synchronize()
        agree.append(bool(cp.allclose(result, model(a, x))))

    allocator.install()
    fast, agree = graphed(model), []
    with ThreadPoolExecutor(8) as pool:
        [*pool.map(lambda number: in_thread(lambda: request(number)), range(135))]
    assert (agree, fast.stats().graphs) == ([True] * 135, 9)
