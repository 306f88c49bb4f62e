"""The public calls of CuPy's pool, the calls of CuPy's that are wrapped, and short jobs."""

import threading
from functools import partial

import cupy as cp
import numpy as np

from benchmarks.idioms import Idioms, run_random_batches

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
IDIOMS = Idioms()
call, job = IDIOMS.call, IDIOMS.job
pool = cp.get_default_memory_pool


def install(growth):
    import allocator

    allocator.install(growth=growth)


def synchronize():
    cp.cuda.Device().synchronize()


def reserved():
    return pool().total_bytes()


def reset():
    cp.cuda.Stream.null.use()
    synchronize()
    cp.fft.config.get_plan_cache().clear()
    pool().free_all_blocks()


def ones(size):
    return cp.ones(size // 4, "f")


# The pool's own calls


@call(5000, threads=True, none=0, small=4 * KiB, large=256 * MiB)
def empty(size):
    return partial(cp.empty, size, "B")


@call(threads=True, small=4 * KiB, large=4 * MiB)
def add(size):
    x = ones(size)
    return lambda: x + x


@call(5000, threads=True, used="used_bytes", free="free_bytes", total="total_bytes")
def read_bytes(method):
    kept = ones(MiB)
    kept + kept
    read = getattr(pool(), method)
    return lambda kept=kept: read()


@call(200, few=10, many=10_000)
def count_free_blocks(count):
    kept = [cp.empty(100 * n % 5000 + 1) for n in range(count)][::2]
    return lambda kept=kept: pool().n_free_blocks()


@call(5000)
def get_limit():
    return pool().get_limit


@call(2000)
def set_limit():
    return partial(pool().set_limit, 0)


@call(threads=True, all=False, stream=True)
def trim_with_nothing_free(of_stream):
    kept, stream = cp.empty(64 * MiB, "B"), cp.cuda.Stream() if of_stream else None
    return lambda kept=kept: pool().free_all_blocks(stream)


@call(20)
def allocate_under_a_memory_hook():
    def run():
        with cp.cuda.MemoryHook():
            for _ in range(100):
                cp.empty(1024)

    return run


@call(50)
def start_a_thread_for_a_task():
    x = ones(4 * KiB)

    def run():
        (thread := threading.Thread(target=lambda: x + x)).start()
        thread.join()

    return run


# Streams


@call(target=1.5, threads=True, blocking=False, nonblocking=True)
def make_and_drop_a_stream(non_blocking):
    return partial(cp.cuda.Stream, non_blocking=non_blocking)


@call(5000)
def wrap_a_stream():
    return partial(cp.cuda.Stream.from_external, cp.cuda.Stream())


@call(5000, threads=True)
def wait_event():
    stream, event = cp.cuda.Stream(), cp.cuda.Stream.null.record()
    return lambda: stream.wait_event(event)


@call(threads=True)
def switch_streams():
    x, streams = ones(4 * KiB), [cp.cuda.Stream() for _ in range(2)]

    def run():
        for stream in streams:
            with stream:
                x + x

    return run


@job(1.5, 1.5, small=(4 * KiB, True), large=(16 * MiB, True), unawaited=(MiB, False))
def a_new_stream_for_each_task(case):
    (size, waits), x = case, ones(case[0])

    def run():
        for _ in range(500):
            with cp.cuda.Stream(non_blocking=True) as stream:
                x * 2 + size
                if waits:
                    stream.synchronize()

    return run


# Libraries


@call(300, threads=True, small=256, large=1 << 18)
def fft(points):
    return partial(cp.fft.fft, cp.ones(points, "F"))


@call(300, real="rfft", square="fft2")
def other_fft(name):
    return partial(getattr(cp.fft, name), cp.ones((60, 106), "f"))


@call(300)
def fft_with_a_plan():
    from cupyx.scipy import fft

    x = cp.ones(256, "F")
    return partial(fft.fft, x, plan=fft.get_fft_plan(x))


@call(300, threads=True, small=8, large=256)
def matmul(side):
    x = cp.ones((side, side), "f")
    return lambda: x @ x


@call(100)
def solve():
    return partial(cp.linalg.solve, cp.eye(8), cp.ones(8))


@call(100)
def sparse_product():
    from cupyx.scipy import sparse

    matrix, x = sparse.csr_matrix(cp.eye(100)), cp.ones(100)
    return lambda: matrix @ x


@call(300)
def draw():
    return partial(cp.random.RandomState(0).random_sample, 100)


@call(200, small=4 * KiB, large=MiB)
def upload(size):
    return partial(cp.asarray, np.ones(size, "B"))


@call(5000)
def allocate_pinned():
    return partial(cp.cuda.alloc_pinned_memory, 4 * KiB)


@call(5000)
def wait_for_the_device():
    return cp.cuda.Device().synchronize


# Jobs that make the pool find its size


@job(1.15, 3, small=256 * KiB, medium=8 * MiB, large=256 * MiB)
def trim_after_each_step(size):
    x = ones(size)

    def run():
        for _ in range(30):
            y = cp.tanh(x * 2 + 1)
            float((y * y).astype("d").max())
            del y
            pool().free_all_blocks()

    return run


@job(1.1, 1.1, small=4 * MiB, medium=64 * MiB, large=512 * MiB)
def batches_of_random_sizes(most):
    return partial(run_random_batches, cp, ones, most)


@job(1.1, 3)
def grow_by_concatenate():
    piece = ones(800_000)

    def run():
        x = piece
        for _ in range(200):
            x = cp.concatenate([x, piece])

    return run


@job(1.1, 3, huge=(8, 2 * GiB), many=(2000, 3 * MiB), tiny=(20_000, 10 * KiB))
def new_arrays(case):
    count, size = case
    return lambda: [cp.empty(size, "B") for _ in range(count)]


# Graphs. The first capture applies more patches, so the calls that they wrap are timed again.


def captured(stream, x):
    stream.begin_capture()
    result = (x + 1) * 2
    return stream.end_capture(), result


@call(100, target=3)
def capture_launch_and_drop():
    x, stream = ones(4 * KiB), cp.cuda.Stream(non_blocking=True).use()
    (x + 1) * 2
    return lambda: captured(stream, x)[0].launch(stream)


@call(100, target=3)
def read_bytes_after_dropping_a_graph():
    run = capture_launch_and_drop()
    return lambda: (run(), pool().used_bytes())


@call(5000)
def read_bytes_beside_a_graph():
    kept, read = launch(), pool().used_bytes
    return lambda kept=kept: read()


@call(200)
def launch():
    x, stream = ones(4 * KiB), cp.cuda.Stream(non_blocking=True).use()
    (x + 1) * 2
    graph, result = captured(stream, x)
    return lambda kept=(x, result): graph.launch(stream)


def use_a_graphed_function():
    if type(pool()) is not cp.cuda.MemoryPool:
        import allocator

        function, x = allocator.graphed(lambda x: x + 1), ones(4 * KiB)
        for _ in range(4):
            function(x)


@call(
    300,
    add=partial(add, 4 * KiB),
    fft=partial(fft, 256),
    matmul=partial(matmul, 8),
    solve=solve,
    sparse=sparse_product,
    draw=draw,
    upload=partial(upload, 4 * KiB),
    pinned=allocate_pinned,
    wait=wait_for_the_device,
    streams=switch_streams,
)
def after_a_graphed_function(prepare):
    use_a_graphed_function()
    return prepare()


@call(100, target=3)
def capture_after_a_graphed_function():
    return after_a_graphed_function(capture_launch_and_drop)
