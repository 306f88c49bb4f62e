"""Guarantee 6: with memory to spare, nothing waits for a kernel that is waiting for the host."""

import gc
import threading
from dataclasses import replace

import numpy as np
import pytest

import allocator
from allocator.cache import tuning
from allocator.cache.streams import WaitBudget
from allocator.runtime import runtime_of
from tests.arrays import counted, unwatched
from tests.rigs import CudaRig, GiB, MiB, cache_of, run_python

SIZES = range(64 * MiB, 385 * MiB, 32 * MiB)
N = 2 * MiB


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch, request):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(tuning, "TUNING", replace(tuning.TUNING, patience=0.01))


def growing(pool):
    for size in SIZES:
        pool.malloc(size)


@pytest.mark.parametrize("release", ["adaptive", "on_demand", "never"])
@pytest.mark.parametrize("where", ["another stream", "this stream"])
def test_growing_sizes(rig, release, where):
    pool = rig.pool(release=release)
    with rig.spinning(rig.current_stream() if where == "this stream" else None):
        growing(pool)


def test_the_release_is_made_later(rig):
    pool = rig.pool()
    with rig.spinning():
        growing(pool)
    pool.malloc(GiB)
    assert pool.total_bytes() <= 1.3 * GiB


def test_a_block_on_each_of_many_streams(rig):
    pool, streams = rig.pool(), [rig.new_stream() for _ in range(12)]
    with rig.spinning():
        for stream in streams:
            with stream:
                pool.malloc(64 * MiB)
    assert pool.stats().device_waits == 0


@pytest.mark.growth("virtual")
def test_stale_mappings_stay_until_the_device_is_idle(rig, monkeypatch):
    never_back = replace(tuning.TUNING, most_stale=8, most_ranges=1, short_loop=0)
    monkeypatch.setattr(tuning, "TUNING", never_back)
    pool = rig.pool(limit=12 * MiB)

    def move_pages():
        for _ in range(20):
            _walls = [pool.malloc(2 * MiB) for _ in range(6)][::2]
            pool.malloc(6 * MiB)
            del _walls

    with rig.spinning():
        move_pages()
    assert (pool.stats().page_moves > 16, pool.stats().device_waits) == (True, 0)
    move_pages()
    assert pool.stats().device_waits > 0


def test_a_limit_with_a_cached_block_to_spare(rig):
    pool = rig.pool(limit="512MiB")
    pool.malloc(512 * MiB)
    with rig.spinning():
        assert pool.malloc(1000).mem.size == 1024
        assert pool.malloc(40 * MiB).mem.size == 40 * MiB


def test_only_the_first_miss_pays_for_the_wait(rig, monkeypatch):
    pool, waits = rig.pool(growth="chunks"), []
    backend = runtime_of(pool).backend
    becomes_idle = backend.devices[0].becomes_idle
    monkeypatch.setattr(
        backend.devices[0], "becomes_idle", lambda s: waits.append(s) or becomes_idle(s)
    )
    with rig.spinning():
        for step in range(6):
            pool.malloc(65 * MiB << step)
    assert (len(waits) > 4, sum(map(bool, waits))) == (True, 1)


def test_kernels_that_end_by_themselves_cost_no_footprint(rig):
    quiet, busy = rig.pool(), rig.pool()
    growing(quiet)
    other = rig.new_stream()
    for size in SIZES:
        with other:
            rig.stall(30)
        busy.malloc(size)
    assert busy.stats().peak_reserved_bytes == quiet.stats().peak_reserved_bytes


@pytest.mark.parametrize("busy", [False, True])
def test_growth_in_a_capture(rig, cp, busy):
    """The capturing stream cannot be asked, though it may have work from before."""
    pool, stream = rig.current_pool(growth="chunks"), rig.new_stream()
    pool.malloc(256 * MiB)
    rig.synchronize()
    cache_of(pool).streams.clean()
    with rig.spinning(stream) if busy else stream, allocator.capture(stream=stream):
        pool.malloc(512 * MiB)
    assert pool.stats().driver_frees == (not busy)


def test_the_last_array_of_a_dropped_allocator(rig):
    other = rig.pool()
    backend, block = runtime_of(other).backend, rig.pool().malloc(GiB)
    rig.pools.pop()
    gc.collect()
    calls = []
    with rig.spinning():
        del block
        backend.devices[0].pending.when_idle(lambda: calls.append("idle"))
        assert not calls
    other.trim()
    assert calls
    assert rig.name == "cuda" or backend.devices[0].used == 0


def test_pages_of_dead_graphs(rig, cp):
    pool, pool_id = rig.current_pool(), allocator.new_pool_id()
    source = rig.filled(pool, 32 * MiB, 1)
    with allocator.capture(pool_id) as graph:
        output = rig.chain(pool, source, 32 * MiB)
    del graph
    assert rig.eventually(lambda: not pool.stats().frozen_bytes)
    del output
    with rig.spinning():
        growing(pool)
        with allocator.capture(pool_id):
            rig.chain(pool, source, 32 * MiB)


def functions(xp):
    def plain(x):
        return xp.add(xp.multiply(x, 2), 1)

    def with_a_cut(x):
        return xp.add(allocator.eager(xp.multiply)(x, 2), 1)

    return {"plain": plain, "with a cut": with_a_cut}


@pytest.mark.parametrize("where", ["another stream", "this stream"])
@pytest.mark.parametrize("copy_results", [True, False])
@pytest.mark.parametrize("kind", ["plain", "with a cut"])
def test_capturing_and_dropping_graphed_functions(rig, xp, kind, copy_results, where):
    function, pool_id = functions(xp)[kind], allocator.new_pool_id()
    x = xp.asarray(np.ones(N, "f"))
    first = allocator.graphed(function, pool_id)
    for _ in range(2):
        first(x)
    with rig.spinning(rig.current_stream() if where == "this stream" else None):
        second = allocator.graphed(function, pool_id, copy_results=copy_results)
        results = [xp.add(second(x), 0) for _ in range(4)] + [first(x)]
        del first, second
        growing(rig.pools[0])
    assert all((xp.asnumpy(each) == 3).all() for each in results)
    assert rig.pools[0].stats().frozen_bytes == 0


@pytest.mark.parametrize("kind", ["graphed", "scan"])
def test_a_capture_that_is_put_off_for_long_gives_one_warning(rig, xp, kind):
    pool_id, x = allocator.new_pool_id(), xp.asarray(np.ones(N, "f"))
    first = allocator.graphed(functions(xp)["with a cut"], pool_id)
    step = counted(lambda x: allocator.eager(xp.add)(x, 1))
    fast, body = allocator.graphed(step, pool_id), lambda carry, _: (step(carry), None)

    def run(y, length):
        if kind == "scan":
            return allocator.scan(body, y, length=length, pool_id=pool_id)[0]
        for _ in range(length):
            y = fast(y)
        return y

    first(x), first(x), step(x), xp.add(x, 0)
    with rig.spinning(rig.current_stream()):
        y = run(x, 5)
        with pytest.warns(RuntimeWarning, match="device stays busy") as caught:
            y = run(run(y, 20), 20)
    y, calls = run(y, 5), step.calls
    y = run(y, 5)
    assert (len(caught), step.calls, (xp.asnumpy(y) == 56).all()) == (1, calls, True)


def test_a_function_whose_own_kernel_waits_for_the_host(rig, xp):
    pool_id, x, releases = allocator.new_pool_id(), xp.asarray(np.ones(N, "f")), []
    first = allocator.graphed(functions(xp)["plain"], pool_id)

    spin = unwatched(lambda: releases.append(rig.spin()))

    def collective(x):
        spin()
        return first(x)

    fast = allocator.graphed(collective, pool_id, copy_results=False)
    for function in (first, first, fast):
        function(x)
    releases.pop()()
    rig.synchronize()
    (watchdog := threading.Timer(8, lambda: releases[0]())).start()
    result = fast(x)
    assert watchdog.is_alive()
    watchdog.cancel()
    releases[0]()
    assert ((xp.asnumpy(result) == 3).all(), fast.stats().captures) == (True, 1)


def test_a_failed_capture_and_a_scan(rig, xp):
    def fails(x):
        y = allocator.eager(xp.add)(x, 1)
        if calls:
            raise KeyError
        calls.append(y)

    def body(carry, _):
        return xp.add(carry, 1), None

    x, calls = xp.asarray(np.ones(N, "f")), []
    allocator.scan(lambda carry, x: body(carry, x), x, length=3)
    fast = allocator.graphed(fails)
    fast(x)
    with rig.spinning(rig.current_stream()):
        with pytest.raises(KeyError):
            fast(x)
        total, _ = allocator.scan(body, x, length=5)
    assert (xp.asnumpy(total) == 6).all()


def test_the_first_graphed_function_of_a_process(rig):
    """Loading the kernels that copy its arguments waits for the device."""
    source = """
        import sys, cupy, numpy as np, allocator
        from tests.arrays import arrays_for, counted
        from tests.rigs import CudaRig, HostRig

        rig = HostRig() if sys.argv[1] == "host" else CudaRig()
        pool, xp = rig.current_pool(growth=sys.argv[2]), arrays_for(rig, cupy)
        step, x = counted(lambda x: xp.add(x, 1)), xp.asarray(np.ones(1000, "f"))
        step(x)
        fast = allocator.graphed(step)
        with rig.spinning():
            results = [fast(x) for _ in range(3)]
        results += [fast(x) for _ in range(3)]
        print(step.calls, {float(xp.asnumpy(each).max()) for each in results})
    """
    assert run_python(source, rig.name, rig.growth) == "5 {2.0}\n"


class Device:
    """Work ends at set times, by a clock that moves only as it is waited on."""

    def __init__(self, monkeypatch):
        self.now = self.busy_until = self.divert_from = 0
        monkeypatch.setattr("time.monotonic", lambda: self.now)
        self.budget = WaitBudget(self, self, tuning.Tuning())

    def becomes_idle(self, seconds):
        self.now = max(self.now, min(self.now + seconds, self.busy_until))
        return self.now >= self.busy_until

    def queued_work(self):
        end = self.busy_until
        return [type("Fence", (), {"done": lambda _: self.now >= end})()]


def test_a_collective_in_every_step_wastes_little(monkeypatch):
    device = Device(monkeypatch)
    for _ in range(1000):
        device.busy_until = device.now + 100
        assert not device.budget.device_becomes_idle()
        device.now += 0.1
        device.busy_until = 0
        assert device.budget.device_becomes_idle()
    assert device.now < 1000 * 0.1 * 1.06


def test_a_long_queue_of_short_kernels_is_caught_up_with(monkeypatch):
    device, answers = Device(monkeypatch), []
    device.busy_until = 1.5
    for _ in range(100):
        answers.append(device.budget.device_becomes_idle())
        device.busy_until = max(device.busy_until, device.now) + 0.05
        device.now = max(device.now, device.busy_until - 1.5)  # Launches block on a full queue.
    assert not answers[0]
    assert all(answers[-30:])


# Streams that only a GPU has


@pytest.fixture
def cuda(cp, growth):
    (rig := CudaRig()).growth = growth
    return rig


def everything_optional(pool, streams):
    growing(pool)
    for stream in streams:
        with stream:
            pool.malloc(512 * MiB)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["null", "ptds", "blocking", "older", "subclass", "external"])
def test_each_kind_of_stream(cp, cuda, kind):
    owner = cp.cuda.Stream(non_blocking=True)
    stream = {
        "null": cp.cuda.Stream.null,
        "ptds": cp.cuda.Stream.ptds,
        "blocking": cp.cuda.Stream(),
        "older": owner,
        "subclass": type("Mine", (cp.cuda.Stream,), {})(non_blocking=True),
        "external": cp.cuda.Stream.from_external(owner),
    }[kind]
    pool, streams = cuda.pool(), [cuda.new_stream() for _ in range(6)]
    with cuda.spinning(stream):
        everything_optional(pool, streams)


PRELUDE = """
import sys, threading, cupy as cp, numpy as np, allocator
from tests.rigs import CudaRig, MiB
from tests.device.test_no_waiting import everything_optional
"""
SPIN_ON = {
    "a stream older than the allocator": """
rig = CudaRig()
stream = rig.new_stream()
pool = allocator.install(growth=sys.argv[1])
with stream:
    rig.spin()
""",
    "another thread's default stream": """
rig, pool = CudaRig(), allocator.install(growth=sys.argv[1])
(thread := threading.Thread(target=lambda: cp.cuda.Stream.ptds.use() and rig.spin())).start()
thread.join()
""",
    "a stream of PyTorch's that never allocates": """
import torch
pool = allocator.install_torch(allocator.install(growth=sys.argv[1]))
rig, stream = CudaRig(), torch.cuda.Stream(priority=-1)
with cp.cuda.ExternalStream(stream.cuda_stream):
    rig.spin()
""",
    "a stream of PyTorch's that CuPy wraps": """
import torch
rig, pool = CudaRig(), allocator.install(growth=sys.argv[1])
with cp.cuda.Stream.from_external(torch.cuda.Stream()):
    rig.spin()
""",
    "a stream of Numba's": """
vars(np).setdefault("row_stack", np.vstack)
from numba import cuda
pool = allocator.install_numba(allocator.install(growth=sys.argv[1]))
rig, stream = CudaRig(), cuda.stream()
with cp.cuda.ExternalStream(int(stream)):
    rig.spin()
""",
    "an unknown stream that a known one follows": """
from cuda.core import Device
rig, pool = CudaRig(), allocator.install(growth=sys.argv[1])
Device().set_current()
with cp.cuda.Stream.from_external(Device().create_stream()) as unknown:
    rig.spin()
(known := rig.new_stream()).wait_event(unknown.record())
""",
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", SPIN_ON)
def test_a_kernel_on(cp, growth, name):
    for library in ("torch", "numba", "cuda.core"):
        if library in SPIN_ON[name]:
            pytest.importorskip(library)
    source = f"""{PRELUDE}
import time, warnings
warnings.simplefilter("ignore", DeprecationWarning)
streams = [cp.cuda.Stream(non_blocking=True) for _ in range(6)]
{SPIN_ON[name]}
start = time.monotonic()
everything_optional(pool, streams)
print(time.monotonic() - start < 8, pool.stats().device_waits, pool.stats().driver_frees)
rig._flag.fill(1)
"""
    assert run_python(source, growth) == "True 0 0\n"


@pytest.mark.gpu
def test_dropping_a_function_with_fft_plans(cp, cuda):
    """cufftDestroy waits for the device."""
    pool, x = cuda.current_pool(), cp.ones(1009 * 64, "F")
    fast = allocator.graphed(lambda x: cp.fft.fft(x))
    with allocator.capture() as graph:
        cuda.stall(0)
    graph.keep(pytest.importorskip("cupyx.scipy.fft").get_fft_plan(x))
    for _ in range(3):
        fast(x)
    cuda.synchronize()
    with cuda.spinning():
        del fast, graph
        growing(pool)
    del x
    assert cuda.eventually(lambda: not pool.stats().allocated_bytes)


@pytest.mark.gpu
def test_capturing_many_functions(cp, growth):
    """Left to itself, the driver waits for the device at about the thirtieth executable."""
    source = f"""{PRELUDE}
from tests.arrays import counted, unwatched
rig, pool, x = CudaRig(), allocator.install(growth=sys.argv[1]), cp.ones(1000)
step = counted(lambda x: x + 1)
functions = [allocator.graphed(step) for _ in range(60)]
step(x), rig.synchronize()
for function in functions:
    function(x)
with rig.spinning():
    results = [function(x) for function in functions * 2]
    functions.clear()
print(step.calls, all((each == 2).all() for each in results))
"""
    assert run_python(source, growth) == "121 True\n"


@pytest.mark.gpu
def test_dropping_many_graphs_whose_launches_are_held_up(cp, cuda):
    pool, stream = cuda.current_pool(), cuda.new_stream()
    source, graphs = cuda.filled(pool, 1024, 1), []
    for _ in range(300):
        with allocator.capture() as graph:
            cuda.plus(pool, source, 1024, 1)
        graphs.append(graph)
    with cuda.spinning(stream):
        while graphs:
            graphs[-1].launch(stream)
            graphs.pop().close()
    pool.trim()
    assert pool.stats().frozen_bytes == 0


@pytest.mark.gpu
def test_threads_that_keep_the_device_busy_cost_no_footprint(cp, cuda):
    pool, stop = cuda.pool(growth="chunks"), threading.Event()

    def keep_busy():
        with cuda.new_stream() as stream:
            while not stop.is_set():
                pool.malloc(1000)
                earlier = stream.record()
                cuda.stall(5)
                earlier.synchronize()

    (thread := threading.Thread(target=keep_busy)).start()
    try:
        growing(pool)
    finally:
        stop.set()
        thread.join()
    assert pool.stats().peak_reserved_bytes < 2 * SIZES[-1]
