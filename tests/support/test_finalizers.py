"""The collector runs the user's finalizers at any moment, and they may use the allocator."""

import gc
import os
import random
import sys
import threading
import warnings
from contextlib import contextmanager, suppress

import pytest

import allocator
from allocator.support._runtime import GcPausingLock
from tests.rigs import MiB, run_python

LIMIT = 400 * MiB


@contextmanager
def collections_that(finalize, rng):
    """Python can start a collection at each call, and at each return from compiled code."""

    def maybe(frame, event, argument):
        ours = "tests" not in frame.f_globals["__name__"]
        if event in ("call", "c_return") and ours and gc.isenabled() and rng.random() < 0.02:
            with suppress(allocator.OutOfMemoryError):
                finalize()

    sys.setprofile(maybe)
    try:
        yield
    finally:
        sys.setprofile(None)


def churn(host, pool, rng):
    streams, pool_id = [host.new_stream() for _ in range(2)], allocator.new_pool_id()
    live, graphs = [], []
    for _ in range(60):
        with rng.choice(streams), suppress(allocator.OutOfMemoryError):
            live.append(pool.malloc(rng.randint(1, rng.choice([5000, 3 * MiB, 50 * MiB]))))
            if rng.random() < 0.2:
                pool.record_stream(live[-1], rng.choice(streams))
            if len(live) > 4:
                live.pop(rng.randrange(len(live)))
            if rng.random() < 0.15:
                pool.trim()
            if rng.random() < 0.2:
                x = pool.malloc(2 * MiB)
                with allocator.capture(rng.choice([None, pool_id])) as graph:
                    graphs[:-1] = [(graph, host.chain(pool, x, 2 * MiB))]


@pytest.mark.parametrize("action", ["malloc", "trim", "stats"])
def test_a_finalizer_may_run_anywhere(host, cp, action):
    pool, rng = host.current_pool(limit=LIMIT), random.Random(0)
    actions = {
        "malloc": lambda: pool.malloc(rng.choice([100, MiB, 3 * MiB, 20 * MiB, 40 * MiB])),
        "trim": pool.trim,
        "stats": pool.stats,
    }
    pool.stats()
    for _ in range(3):
        with collections_that(actions[action], rng):
            churn(host, pool, rng)
        pool.check()
    allocator.teardown()
    gc.collect()
    pool.trim()
    assert pool.total_bytes() == 0
    assert pool.stats().peak_reserved_bytes <= LIMIT


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_resumes_as_it_was_when_the_last_lock_is_released(no_gc, enabled):
    if enabled:
        gc.enable()
    first, second = GcPausingLock(), GcPausingLock()
    with first:
        assert second.acquire_if_free()
        assert not second.acquire_if_free()
    assert not gc.isenabled()
    second.release()
    assert gc.isenabled() == enabled


def test_a_child_collects_although_another_thread_held_a_lock_at_the_fork():
    lock, held, forked = GcPausingLock(), threading.Event(), threading.Event()

    def hold():
        with lock:
            held.set()
            forked.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    held.wait()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        os._exit(not gc.isenabled())
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_dying_graphs_callback_spares_an_exception_and_can_collect():
    source = """
        import ctypes, gc
        from cupy.cuda import Graph
        from allocator.support import _runtime
        from allocator.support._driver_table import DriverTable

        exchange = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value
        _runtime.wrap_deallocator(Graph, DriverTable(lambda *_: exchange))

        def watched():
            graph = Graph.__new__(Graph)
            _runtime.before_deallocation(graph, lambda _: print("dying", gc.collect() >= 0))
            return graph

        try:
            print(watched(), Graph.__new__(Graph), 1 / 0)
        except ZeroDivisionError:
            print("raised")
        alive_at_exit = watched()
    """
    assert run_python(source) == "dying True\nraised\n"
