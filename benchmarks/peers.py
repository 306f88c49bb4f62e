"""This allocator and its peers, each as something that CuPy can allocate from."""

import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from timeit import Timer
from typing import NamedTuple

import allocator
from benchmarks.cores import move_to_a_core

OURS, VIRTUAL, CUPY = "allocator", "virtual", "CuPy pool"
RECORDING, STREAMING = "recording", "streaming"
EXPANDABLE = "PyTorch expandable"


class Peer(NamedTuple):
    malloc: Callable
    reserved: Callable[[], int]
    release: Callable[[], object]


def _pool(pool):
    return Peer(pool.malloc, pool.total_bytes, pool.free_all_blocks)


def _cupy(kind):
    import cupy

    return _pool(getattr(cupy.cuda, kind)())


def _recording(streamed):
    pool, folder = allocator.Allocator(), TemporaryDirectory()
    recorder = pool.record_events(f"{folder.name}/trace.csv" if streamed else None)
    return _pool(pool)._replace(release=lambda: (recorder.stop(), folder.cleanup(), pool.trim()))


def _rmm():
    import rmm
    from rmm.allocators.cupy import rmm_cupy_allocator

    pool = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), initial_pool_size=0)
    rmm.mr.set_current_device_resource(pool)
    return Peer(
        rmm_cupy_allocator,
        pool.pool_size,
        lambda: rmm.mr.set_current_device_resource(rmm.mr.CudaMemoryResource()),
    )


def _torch(expandable):
    import cupy
    import torch

    def release():
        torch.cuda.empty_cache()
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")

    torch.cuda.init()
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
    bridge = cupy.cuda.PythonFunctionAllocator(
        lambda size, device: torch._C._cuda_cudaCachingAllocator_raw_alloc(
            size, cupy.cuda.get_current_stream().ptr
        ),
        lambda address, device: torch._C._cuda_cudaCachingAllocator_raw_delete(address),
    )
    return Peer(bridge.malloc, torch.cuda.memory_reserved, release)


_MAKERS = {
    OURS: lambda: _pool(allocator.Allocator()),
    VIRTUAL: lambda: _pool(allocator.Allocator(growth="virtual")),
    CUPY: lambda: _cupy("MemoryPool"),
    "CuPy async": lambda: _cupy("MemoryAsyncPool"),
}
if find_spec("rmm"):
    _MAKERS["RMM pool"] = _rmm
if find_spec("torch"):
    _MAKERS |= {"PyTorch": lambda: _torch(False), EXPANDABLE: lambda: _torch(True)}
NAMES = list(_MAKERS)
_MAKERS |= {RECORDING: lambda: _recording(False), STREAMING: lambda: _recording(True)}


@contextmanager
def _opened(name):
    import cupy

    cupy.cuda.Device().use()
    peer = _MAKERS[name]()
    try:
        with cupy.cuda.using_allocator(peer.malloc):
            yield peer
    finally:
        cupy.fft.config.get_plan_cache().clear()
        gc.collect()
        cupy.cuda.Device().synchronize()
        peer.release()


@contextmanager
def peer_thread(name):
    """Yields `call(function)`, which runs `function(peer)` while CuPy allocates from that peer.

    The pool starts empty. It has a thread of its own, because CuPy's pool slows a little in any
    thread where this allocator has looked for memory hooks.
    """
    with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        peer = thread.submit(stack.enter_context, _opened(name)).result()
        try:
            yield lambda function: thread.submit(function, peer).result()
        finally:
            thread.submit(stack.close).result()


def with_peer(name, function):
    with peer_thread(name) as call:
        return call(function)


def best_times(runs, rounds):
    """The best seconds of each (peer name, prepare), where `prepare(peer)` returns what to time.

    They take turns on the same core, so that drift in the machine reaches them all.
    """

    def time_round(number, timer, _peer):
        move_to_a_core(number)
        return timer.timeit(1)

    with ExitStack() as stack:
        calls = [stack.enter_context(peer_thread(name)) for name, _ in runs]
        timers = [Timer(call(prepare)) for call, (_, prepare) in zip(calls, runs, strict=True)]
        times = [
            [
                call(partial(time_round, number, timer))
                for call, timer in zip(calls, timers, strict=True)
            ]
            for number in range(rounds)
        ]
        del timers
    return [min(column) for column in zip(*times, strict=True)]
