"""Ten times the work may take twelve times as long. These run on the host backend."""

import gc
import threading
import time
from timeit import repeat

import pytest

import allocator
from allocator.device.simulator.backend import SimulatedBackend
from benchmarks.misses import at_most

MiB, GiB = 1 << 20, 1 << 30
ROUNDS = 5


def kernel(*addresses):
    pass


def launch(backend, *blocks):
    backend.devices[0].current_stream().launch(kernel, *(block.ptr for block in blocks))


def live_graphs(backend, pool, count):
    pool_id, graphs, source = allocator.new_pool_id(), [], pool.malloc(4 * MiB)
    yield
    for _ in range(count):
        with allocator.capture(pool_id) as graph:
            temporary, output = pool.malloc(4 * MiB), pool.malloc(1024)
            launch(backend, source, temporary, output)
            del temporary
        graphs.append((graph, output))
    yield


def dropping_busy_graphs(backend, pool, count):
    graphs, kept = [], []
    for _ in range(count):
        with allocator.capture() as graph:
            launch(backend, pool.malloc(1024))
        graphs.append(graph)
    yield
    while graphs:
        graphs[-1].launch()
        graphs.pop().close()
        kept.append(pool.malloc(2 * MiB))
    yield


def second_capture(backend, pool, count):
    def capture():
        with allocator.capture(pool_id) as graph:
            launch(backend, *[pool.malloc(2 * MiB) for _ in range(count)])
        return graph

    pool_id = allocator.new_pool_id()
    graphs = [capture()]
    yield
    graphs.append(capture())
    yield


def forked_branches(backend, pool, count, rounds=1):
    streams, source = [backend.new_stream() for _ in range(count)], pool.malloc(1024)
    yield
    with allocator.capture() as _graph:
        main = backend.devices[0].current_stream()
        for _ in range(rounds):
            launch(backend, source)
            fork = main.record()
            for stream in streams:
                stream.wait_event(fork)
                with stream:
                    for _ in range(5):
                        launch(backend, source, pool.malloc(1024))
            for stream in streams:
                main.wait_event(stream.record())
    yield


def forking_again_and_again(backend, pool, count):
    return forked_branches(backend, pool, count, rounds=3)


def asking_beside_dropped_graphs(backend, pool, count):
    yield
    for _ in range(count):
        with allocator.capture() as graph:
            launch(backend, pool.malloc(1024))
        graph.launch()
        graph.close()
        pool.used_bytes()
    yield


def among_holes(backend, pool, count):
    yield
    _kept = [pool.malloc(3 * MiB) for _ in range(count)][::2]
    _larger = [pool.malloc(4 * MiB) for _ in range(count // 2)]
    yield


def frees_on_busy_streams(backend, pool, count, streams=4):
    busy = [backend.new_stream() for _ in range(streams or count)]
    for stream in busy:
        stream.spin_until(threading.Event())
    backend.devices[0].becomes_idle = lambda seconds: False
    yield
    for step in range(count):
        pool.record_stream(pool.malloc(2 * MiB), busy[step % len(busy)])
    yield
    for flag in backend.devices[0].awaited:
        flag.set()


def frees_on_as_many_streams(backend, pool, count):
    return frees_on_busy_streams(backend, pool, count, streams=0)


def outputs_of_dead_graphs(backend, pool, count):
    pool_id, outputs = allocator.new_pool_id(), []
    for _ in range(count):
        with allocator.capture(pool_id):
            outputs.append(pool.malloc(21 * MiB))
    pool.trim()
    yield
    for _ in range(count):
        outputs.append(pool.malloc(2 * MiB))
        pool.used_bytes()
    yield


CASES = {
    live_graphs: 400,
    dropping_busy_graphs: 400,
    second_capture: 500,
    forked_branches: 20,
    forking_again_and_again: 40,
    asking_beside_dropped_graphs: 50,
    among_holes: 2000,
    frees_on_busy_streams: 500,
    frees_on_as_many_streams: 200,
    outputs_of_dead_graphs: 100,
}


def seconds(case, count, growth):
    import cupy

    pool = allocator.Allocator(
        backend=(backend := SimulatedBackend(capacity=200 * GiB)), growth=growth
    )
    with cupy.cuda.using_allocator(pool.malloc):
        steps = case(backend, pool, count)
        next(steps)
        gc.collect()
        gc.disable()  # Its passes depend on all that the process holds.
        start = time.perf_counter()
        next(steps)
        elapsed = time.perf_counter() - start
        gc.enable()
        next(steps, None)
    allocator.teardown()
    return elapsed


@pytest.mark.parametrize("growth", ["chunks", "virtual"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_ten_times_the_work(figures, case, growth):
    counts = CASES[case], 10 * CASES[case]
    rounds = [[seconds(case, count, growth) for count in counts] for _ in range(ROUNDS)]
    few, many = map(min, zip(*rounds, strict=True))
    row = {"count": counts[1], "ms": many * 1e3, "over a tenth of that": many / few}
    figures["Ten times the work"][f"{case.__name__}, {growth}"] = row
    at_most(many / few, 12)


def test_a_pair_while_another_thread_captures(figures):
    import cupy

    def capture():
        with cupy.cuda.using_allocator(pool.malloc), allocator.capture():
            begun.set()
            done.wait()

    def pair():
        return min(repeat(lambda: pool.malloc(4096), number=10_000, repeat=9)) * 1e5

    pool, begun, done = allocator.Allocator(backend="host"), threading.Event(), threading.Event()
    usual = pair()
    (thread := threading.Thread(target=capture)).start()
    begun.wait()
    beside = pair()
    done.set()
    thread.join()
    figures["A pair on the host backend (ns)"]["4 KiB"] = {
        "usual": usual,
        "beside a capture": beside,
    }
    at_most(beside, 2 * usual)
