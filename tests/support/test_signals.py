"""Guarantee 4 for Ctrl-C: an interrupt at any line arrives, and loses nothing."""

import gc
import itertools
import os
import signal
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import allocator
from allocator.heap._fast_path import current_tag
from allocator.host.staging import Staging
from allocator.runtime import runtime_of
from allocator.support._runtime import interruptibly, uninterrupted
from tests.arrays import arrays_for
from tests.interrupts import Interrupter
from tests.rigs import MiB, run_python

SIZE = 2 * MiB
OPERATIONS = {}


def operation(prepare):
    """Register a function that sets the scene, and returns what is to be interrupted."""
    return OPERATIONS.setdefault(prepare.__name__, prepare)


@operation
def first_allocation(w):
    return lambda: w.rig.pool().malloc(SIZE)


@operation
def miss_that_releases_or_moves(w):
    w.pool.malloc(40 * MiB)
    return lambda: w.pool.malloc(60 * MiB)


@operation
def take_from_another_stream(w):
    with w.rig.new_stream():
        w.pool.malloc(64 * MiB)
    return lambda: w.pool.malloc(64 * MiB)


@operation
def running_out(w):
    def run():
        try:
            w.pool.malloc(200 * MiB)
        except allocator.OutOfMemoryError:
            return

    w.pool.malloc(8 * MiB)
    return run


@operation
def trim(w):
    w.kept = [w.pool.malloc(SIZE) for _ in range(4)][::2]
    return w.pool.trim


@operation
def figures(w):
    w.pool.record_stream(w.pool.malloc(SIZE), w.rig.new_stream())
    return lambda: (w.pool.stats(), w.pool.used_bytes(), w.pool.snapshot(), w.pool.check())


@operation
def recorded_free(w):
    blocks, other = [w.pool.malloc(SIZE)], w.rig.new_stream()
    with other:
        w.rig.stall(1)
    return lambda: (w.pool.record_stream(blocks[0], other), blocks.clear())


@operation
def last_free_of_a_dropped_allocator(w):
    blocks = [w.rig.pool().malloc(SIZE)]
    w.rig.pools.pop()
    return blocks.clear


def captured(w):
    with allocator.capture(w.pool_id) as graph:
        return graph, w.add(w.add(w.x, 1), 1)


@operation
def pooled_capture(w):
    w.kept = captured(w)
    return lambda: captured(w)


@operation
def tagging(w):
    def run():
        with allocator.tagged("a"):
            w.pool.malloc(SIZE)

    def has_ended():
        assert current_tag() is None

    w.checks.append(has_ended)
    return run


@operation
def overflowing(w):
    pool = w.rig.pool(limit=SIZE, overflow=8 * SIZE)
    with pytest.warns(RuntimeWarning):
        pool.malloc(2 * SIZE)
    pool.trim()
    return lambda: (pool.malloc(2 * SIZE).ptr, pool.trim())


@operation
def lending_and_taking_back(w):
    graph, result = captured(w)
    w.pool.trim()
    w.pool.set_limit(w.pool.total_bytes())

    def still_replays():
        w.pool.set_limit("128MiB")
        graph.launch()
        assert (w.xp.asnumpy(result) == 3).all()

    w.checks.append(still_replays)
    return lambda: (w.pool.malloc(SIZE).ptr, graph.launch())


@operation
def staged_upload(w):
    staging = Staging(runtime_of(w.pool), MiB)

    def is_empty():
        w.rig.synchronize()
        gc.collect()
        staging.pool.trim()
        assert staging.pool.total_bytes() == 0

    w.checks.append(is_empty)
    return lambda: staging.upload(np.ones(SIZE, "b"), None, "K", False)


@operation
def cupys_own_capture(w):
    stream = w.rig.new_stream()

    def run():
        stream.begin_capture()
        stream.end_capture()

    return run


@operation
def recording(w):
    def run():
        with w.pool.record_events(call_sites=True):
            w.pool.malloc(SIZE)

    w.checks.append(run)
    return run


@operation
def launch_and_drop(w):
    made, stream = [captured(w)], w.rig.new_stream()
    return lambda: (made[0][0].launch(stream), made.clear())


@operation
def rebind(w):
    graph, result = w.kept = captured(w)
    other = w.xp.asarray(np.ones(SIZE, "b"))

    def check():
        graph.launch()
        assert (w.xp.asnumpy(result) == 3).all()

    w.checks.append(check)
    return lambda: graph.rebind(w.x, other)


def graphed_after(w, calls, cut):
    middle = allocator.eager(w.add) if cut else w.add
    fast = allocator.graphed(lambda x: w.add(middle(w.add(x, 1), 1), 1), w.pool_id)
    for _ in range(calls):
        fast(w.x)

    def check():
        assert all((w.xp.asnumpy(fast(w.x)) == 4).all() for _ in range(3))

    w.checks.append(check)
    return lambda: fast(w.x)


for calls, stage in enumerate(["warm_up", "capture", "replay"]):
    OPERATIONS[f"graphed_{stage}"] = lambda w, calls=calls: graphed_after(w, calls, cut=False)
    OPERATIONS[f"cut_{stage}"] = lambda w, calls=calls: graphed_after(w, calls, cut=True)


@operation
def dropping_a_function(w):
    functions = [allocator.graphed(lambda x: w.add(x, 1), w.pool_id)]
    for _ in range(3):
        functions[0](w.x)
    return functions.clear


@operation
def scan(w):
    def body(carry, _):
        return w.add(carry, 1), carry

    def run():
        return allocator.scan(body, w.x, length=4, pool_id=w.pool_id)

    w.checks.append(lambda: np.testing.assert_equal(w.xp.asnumpy(run()[0]).max(), 5))
    return run


@operation
def teardown(w):
    w.kept = captured(w), graphed_after(w, 3, cut=False)
    w.kept[0][0].launch()
    return allocator.teardown


def scene(rig, cp):
    pool, xp = rig.current_pool(limit="128MiB"), arrays_for(rig, cp)
    # On the simulator this is Python, but it stands for one of CuPy's compiled functions.
    x, add = xp.asarray(np.ones(SIZE, "b")), allocator.pure(uninterrupted(xp.add))
    pool_id = allocator.new_pool_id()
    return SimpleNamespace(rig=rig, pool=pool, xp=xp, x=x, add=add, pool_id=pool_id, checks=[])


def assert_nothing_is_lost(w, cp):
    rig, pool = w.rig, w.pool
    pool.check()
    while w.checks:
        w.checks.pop()()

    def use_the_pool():
        graph, result = captured(w)
        graph.launch()
        results.append(w.xp.asnumpy(result).max())

    results = []
    use_the_pool()
    (thread := threading.Thread(target=use_the_pool, daemon=True)).start()
    thread.join(10)
    assert (results, gc.isenabled()) == ([3, 3], True)
    assert rig.holds(rig.filled(pool, 3 * SIZE, 9), 3 * SIZE, 9)
    assert (w.xp.asnumpy(w.x) == 1).all()
    vars(w).clear()
    gc.collect()  # A traceback and the tracer's frame form a cycle.
    allocator.teardown()
    for each in rig.pools:
        each.trim()
    assert [each.total_bytes() for each in rig.pools] == [0] * len(rig.pools)
    assert rig.name == "cuda" or rig.backend.devices[0].used == 0
    rig.pools.clear()


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Each run collects garbage, which would walk whatever the earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_signal_at_each_line(rig, cp, name):
    interrupter, interrupted = Interrupter(), True
    while interrupted:
        w = scene(rig, cp)
        interrupted = interrupter.run(OPERATIONS[name](w))
        assert_nothing_is_lost(w, cp)
    assert len(interrupter.lines) > 10


@contextmanager
def interrupt_soon():
    """From another thread, which may well be the one that receives it."""
    (timer := threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        yield
    timer.join()
    assert time.monotonic() - start < 10


def forever(*_, **__):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        time.sleep(0.01)


@pytest.mark.parametrize("options", [{"wait": 20}, {"on_out_of_memory": forever}])
def test_running_out_stays_interruptible(host, options):
    pool = host.pool(limit=SIZE, **options)
    blocks = [pool.malloc(SIZE)]
    with interrupt_soon():
        pool.malloc(SIZE)
    blocks.clear()
    assert pool.malloc(SIZE).ptr


def test_a_memory_hook_stays_interruptible(host, cp):
    pool = host.pool()
    hook = type("Slow", (cp.cuda.MemoryHook,), {"alloc_postprocess": forever})()
    with interrupt_soon(), hook:
        pool.malloc(SIZE)
    assert (pool.trim() > 0, host.backend.devices[0].used) == (True, 0)


@pytest.mark.parametrize(("cut", "call"), [(False, 1), (False, 2), (True, 1), (True, 2), (True, 3)])
@pytest.mark.growth("chunks")
def test_a_graphed_functions_own_code_stays_interruptible(host, cp, cut, call):
    host.current_pool()
    xp, next_call = arrays_for(host, cp), allocator.pure(itertools.count(1).__next__)

    def step(x):
        return allocator.pure(forever)() if next_call() == call else xp.add(x, 1)

    fast, x = allocator.graphed(allocator.eager(step) if cut else step), xp.asarray(np.ones(9))
    for _ in range(call - 1):
        fast(x)
    with interrupt_soon():
        fast(x)
    assert all((xp.asnumpy(fast(x)) == 2).all() for _ in range(3))


@pytest.mark.growth("chunks")
def test_a_capture_and_a_long_scan_stay_interruptible(host, cp):
    host.current_pool()
    with interrupt_soon(), allocator.capture():
        forever()
    xp = arrays_for(host, cp)
    with interrupt_soon():
        allocator.scan(lambda carry, _: (carry, None), xp.asarray(np.ones(1)), length=10**8)


@pytest.mark.growth("chunks")
def test_waiting_for_a_pool_that_another_thread_holds_stays_interruptible(host, cp):
    host.current_pool()
    xp, holding, done = arrays_for(host, cp), threading.Event(), threading.Event()
    pool_id, x = allocator.new_pool_id(), xp.asarray(np.ones(9))
    with allocator.capture(pool_id) as graph:
        xp.add(x, 1)
    calls = iter([lambda: None, lambda: holding.set() or done.wait(20)])
    slow = allocator.graphed(allocator.eager(lambda: next(calls)() and None), pool_id)
    (thread := threading.Thread(target=lambda: (slow(), slow()))).start()
    holding.wait()
    with interrupt_soon():
        graph.launch()
    done.set()
    thread.join()
    graph.launch()


@pytest.mark.growth("chunks")
def test_any_handler_runs_once_after_the_section_and_may_allocate(host):
    pool, order = host.pool(), []

    @uninterrupted
    def section():
        signal.raise_signal(signal.SIGUSR1)
        order.append("section")
        interruptibly(order.append, "user")
        signal.raise_signal(signal.SIGUSR1)
        order.append("section")

    def handler(*_):
        order.append(pool.malloc(SIZE).mem.size)

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        section()
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert order == ["section", SIZE, "user", "section", SIZE]


def test_a_child_forked_during_a_section_can_be_interrupted():
    source = """
        import os, signal, threading, warnings
        from allocator.support._runtime import uninterrupted

        warnings.filterwarnings("ignore", ".*fork")

        def fork():
            if child := os.fork():
                return print(os.waitpid(child, 0)[1])
            try:
                uninterrupted(signal.raise_signal)(signal.SIGINT)
            except KeyboardInterrupt:
                os._exit(0)
            os._exit(1)

        thread = threading.Thread(target=fork)
        uninterrupted(lambda: (thread.start(), thread.join()))()
    """
    assert run_python(source) == "0\n"
