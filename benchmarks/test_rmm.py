"""RMM on this allocator, beside RMM's own pool."""

import random
import time

import pytest

import allocator
from allocator.integrations import rmm as integration
from benchmarks.misses import at_most

rmm = pytest.importorskip("rmm")
pytestmark = pytest.mark.gpu


def pairs(resource, stream):
    for _ in range(20_000):
        resource.deallocate(resource.allocate(4096, stream), 4096, stream)
    return 20_000


def buffers(resource, stream):
    for _ in range(20_000):
        rmm.DeviceBuffer(size=4096, stream=stream, mr=resource)
    return 20_000


def churn(resource, stream):
    chance, live = random.Random(0), [None] * 1000
    for _ in range(20_000):
        size = int(2 ** chance.uniform(8, 20))
        live[chance.randrange(1000)] = rmm.DeviceBuffer(size=size, stream=stream, mr=resource)
    return 20_000


@pytest.mark.parametrize("work", [pairs, buffers, churn], ids=lambda work: work.__name__)
def test_it_is_no_slower_than_rmm_s_pool(figures, work):
    def timed(resource):
        start = time.perf_counter()
        count = work(resource, stream)
        return (time.perf_counter() - start) / count * 1e9

    theirs = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), "1GiB")
    allocator.install_rmm(allocator.Allocator())
    ours, stream = rmm.mr.get_current_device_resource(), rmm.pylibrmm.stream.Stream()
    try:
        runs = [(timed(ours), timed(theirs)) for _ in range(7)]
    finally:
        integration._disconnect(rmm)
        rmm.mr.set_current_device_resource(rmm.mr.CudaMemoryResource())
    row = dict(zip(("ours", "RMM's pool"), map(min, zip(*runs, strict=True)), strict=True))
    figures["To allocate and free through RMM (ns)"][work.__name__] = row
    at_most(row["ours"], row["RMM's pool"])
