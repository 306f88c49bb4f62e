"""The calls of PyTorch's that reach its allocator or are wrapped, and short jobs."""

from functools import cache, partial

import torch

from benchmarks.idioms import Idioms, run_random_batches

KiB, MiB = 1 << 10, 1 << 20
IDIOMS = Idioms()
call, job = IDIOMS.call, IDIOMS.job
synchronize, reserved = torch.cuda.synchronize, torch.cuda.memory_reserved


def install(growth):
    import allocator

    allocator.install_torch(allocator.install(growth=growth))


def reset():
    torch.cuda.set_stream(torch.cuda.default_stream())
    synchronize()
    torch.cuda.empty_cache()


def ones(size):
    return torch.ones(size // 4, device="cuda")


@call(2000, threads=True, small=4 * KiB, large=256 * MiB)
def empty(size):
    return partial(torch.empty, size // 4, device="cuda")


@call(threads=True, small=4 * KiB, large=4 * MiB)
def add(size):
    x = ones(size)
    return lambda: x + x


@call(target=1.2, threads=True, idle=False, busy=True)
def add_and_record_stream(is_busy):
    x, other = ones(4 * KiB), torch.cuda.Stream()

    def run():
        y = x + x
        if is_busy:
            with torch.cuda.stream(other):
                y.add_(1)
        y.record_stream(other)

    return run


@call(target=1.2)
def record_its_own_stream():
    x, own = ones(4 * KiB), torch.cuda.current_stream()
    return lambda: (x + x).record_stream(own)


@call(2000, new=torch.cuda.Stream, current=torch.cuda.current_stream)
def get_a_stream(function):
    return function


@call(threads=True)
def add_on_another_stream():
    x, stream = ones(4 * KiB), torch.cuda.Stream()

    def run():
        with torch.cuda.stream(stream):
            x + x

    return run


@call(200, allocated=torch.cuda.memory_allocated, peaks=torch.cuda.reset_peak_memory_stats)
def statistics(function):
    return function


@call(200)
def empty_an_empty_cache():
    return torch.cuda.empty_cache


@call(50)
def train_a_small_network():
    layers = [torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)]
    network, x = torch.nn.Sequential(*layers).cuda(), ones(64 * KiB).reshape(-1, 64)
    return lambda: network(x).sum().backward()


@cache
def make_streams_and_workspaces():
    """Give PyTorch its pooled streams and cuBLAS's workspaces, whichever idioms have run before.

    Both slow a job down, so one that was measured again by itself would otherwise pass too easily.
    """
    torch.cuda.Stream()
    train_a_small_network()()
    reset()


@job(1.15, 3, small=256 * KiB, large=256 * MiB)
def empty_the_cache_after_each_step(size):
    make_streams_and_workspaces()
    x = ones(size)

    def run():
        for _ in range(30):
            float(torch.tanh(x * 2 + 1).double().max())
            torch.cuda.empty_cache()

    return run


@job(1.1, 1.1, small=4 * MiB, medium=64 * MiB, large=512 * MiB)
def batches_of_random_sizes(most):
    make_streams_and_workspaces()
    return partial(run_random_batches, torch, ones, most)


def captured(x):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    result = (x + 1) * 2
    graph.capture_end()
    return graph, result


def on_a_new_stream():
    torch.cuda.set_stream(torch.cuda.Stream())
    x = ones(4 * KiB)
    (x + 1) * 2
    return x


@call(200, target=1.5)
def replay():
    x = on_a_new_stream()
    graph, result = captured(x)
    return lambda kept=(x, result): graph.replay()


@call(20, target=3)
def capture_replay_and_drop():
    x = on_a_new_stream()
    return lambda: captured(x)[0].replay()
