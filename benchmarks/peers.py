"""This allocator and its peers, each as something that CuPy can allocate from."""

import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NamedTuple

import allocator

OURS, CUPY = "allocator", "CuPy pool"


class Peer(NamedTuple):
    malloc: Callable
    reserved: Callable[[], int]
    release: Callable[[], object]


def _pool(pool):
    return Peer(pool.malloc, pool.total_bytes, pool.free_all_blocks)


def _cupy(kind):
    import cupy

    return _pool(getattr(cupy.cuda, kind)())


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


def _torch():
    import cupy
    import torch

    torch.cuda.init()
    bridge = cupy.cuda.PythonFunctionAllocator(
        lambda size, device: torch._C._cuda_cudaCachingAllocator_raw_alloc(
            size, cupy.cuda.get_current_stream().ptr
        ),
        lambda address, device: torch._C._cuda_cudaCachingAllocator_raw_delete(address),
    )
    return Peer(bridge.malloc, torch.cuda.memory_reserved, torch.cuda.empty_cache)


_MAKERS = {
    OURS: lambda: _pool(allocator.Allocator()),
    CUPY: lambda: _cupy("MemoryPool"),
    "CuPy async": lambda: _cupy("MemoryAsyncPool"),
}
if find_spec("rmm"):
    _MAKERS["RMM pool"] = _rmm
if find_spec("torch"):
    _MAKERS["PyTorch"] = _torch
NAMES = list(_MAKERS)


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


def with_peer(name, function):
    """Call `function(peer)` while CuPy allocates from an empty pool of that peer.

    It runs in a thread of its own, because CuPy's pool slows a little in any thread where
    this allocator has looked for memory hooks.
    """

    def run():
        with _opened(name) as peer:
            return function(peer)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()
