"""Other threads go on using memory that `offload` and `restore` move, and lose nothing."""

import ctypes
import importlib.util
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import allocator
from allocator.cache import backing
from tests.rigs import MiB, run_python

SIZE = 4 * MiB


@pytest.mark.parametrize("workers", [1, 3])
def test_kernels_of_other_threads_wait(rig, workers):
    pool, stop, counts = rig.pool(), threading.Event(), [0] * workers
    with allocator.tagged("a"):
        blocks = [rig.filled(pool, SIZE, 0) for _ in range(workers)]
    rig.synchronize()

    def work(number):
        with rig.new_stream() as stream:
            while not stop.is_set():
                rig.add(blocks[number].ptr, blocks[number].ptr, SIZE, 1)
                counts[number] += 1
                if rig.name == "host" or counts[number] % 8 == 0:
                    stream.synchronize()
                    time.sleep(0)

    with ThreadPoolExecutor(workers) as threads:
        running = [threads.submit(work, number) for number in range(workers)]
        try:
            for _ in range(10):
                before = min(counts)
                assert rig.eventually(lambda: min(counts) > before)  # noqa: B023
                assert pool.offload("a") == pool.restore("a") == workers * SIZE
        finally:
            stop.set()
        for each in running:
            each.result()
    rig.synchronize()
    assert all(rig.holds(block, SIZE, n % 256) for block, n in zip(blocks, counts, strict=True))


def test_work_that_waits_for_a_paused_thread_is_no_deadlock(rig, monkeypatch):
    pool, check = rig.pool(), backing._with_others_paused
    with allocator.tagged("a"):
        block = rig.filled(pool, SIZE, 1)

    def check_beside_a_spinning_kernel(*arguments):
        with rig.new_stream():
            threading.Timer(0.2, rig.spin()).start()
        check(*arguments)

    monkeypatch.setattr(backing, "_with_others_paused", check_beside_a_spinning_kernel)
    assert pool.offload("a") == SIZE
    assert rig.holds(block, SIZE, 1)


@contextmanager
def native_thread_spinning():
    libc, lock = ctypes.CDLL(None), ctypes.c_int()
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    libc.pthread_spin_lock(ctypes.byref(lock))
    (thread := threading.Thread(target=libc.pthread_spin_lock, args=[ctypes.byref(lock)])).start()
    try:
        yield thread
    finally:
        libc.pthread_spin_unlock(ctypes.byref(lock))
        thread.join()


def test_a_thread_in_compiled_code_is_seen_and_one_that_sleeps_is_not():
    run_python("""
        import threading, time
        from allocator.device.cuda._driver import running_threads
        from tests.host.test_moving_beside_threads import native_thread_spinning
        threading.Thread(target=time.sleep, args=[100], daemon=True).start()
        time.sleep(0.5)
        assert running_threads() is None
        with native_thread_spinning() as thread:
            time.sleep(0.1)
            assert running_threads().startswith(f"thread {thread.native_id} (")
    """)


@pytest.mark.gpu
def test_a_thread_that_never_pauses_is_named_and_nothing_moves(cp, monkeypatch):
    monkeypatch.setattr(backing, "_SECONDS_FOR_A_THREAD", 0.3)
    pool = allocator.install()
    with allocator.tagged("a"):
        x = cp.ones(SIZE, "b")
    with native_thread_spinning() as thread:
        time.sleep(0.1)
        with pytest.raises(RuntimeError, match=rf"thread {thread.native_id} .* has not paused"):
            pool.offload("a")
    with allocator.tagged("a"):
        y = x + 1
    assert pool.stats().host_bytes == 0
    monkeypatch.undo()
    assert pool.offload("a") >= 2 * SIZE
    assert int(y.sum()) == 2 * SIZE


BESIDE = """
import threading, time, cupy as cp, allocator
pool = allocator.install(growth="virtual", page_size="2MiB")
{setup}
stop, steps = threading.Event(), [0]
def work():
    while not stop.is_set():
        step()
        steps[0] += 1
step(), reset()
(thread := threading.Thread(target=work)).start()
try:
    for _ in range(20):
        before = steps[0]
        while steps[0] == before and thread.is_alive():
            time.sleep(0.001)
        assert pool.offload() > 0
        assert pool.restore() > 0
finally:
    stop.set()
thread.join()
assert total() == steps[0], (total(), steps)
"""
CUPY = """
x, count = cp.random.random(1 << 18, "f"), cp.zeros(1 << 20, "i")
s = cp.eye(300) * 2
def step():
    ordered, y = cp.sort(x), cp.linalg.solve(s, cp.ones(300))
    copy = cp.empty_like(count)
    copy.data.memset_async(0, copy.nbytes)
    cp.copyto(copy, count)
    count[:] = copy + ((cp.diff(ordered) >= 0).all() & (cp.asarray(y.get()) == 0.5).all())
reset = lambda: count.fill(0)
total = lambda: int(count.min())
"""
TORCH = """
import torch
allocator.install_torch()
w = torch.zeros(1 << 24, device="cuda", requires_grad=True)
def step():
    y = w
    for _ in range(20):
        y = y.clone() + 1
    y.sum().backward()
reset = lambda: w.grad.zero_()
total = lambda: int(w.grad.min())
"""


@pytest.mark.gpu
@pytest.mark.parametrize("setup", [CUPY, TORCH], ids=["cupy", "torch"])
def test_long_calls_that_run_without_the_gil(setup):
    if "torch" in setup and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    run_python(BESIDE.format(setup=setup))
