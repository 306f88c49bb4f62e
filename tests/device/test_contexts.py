"""Streams and contexts that another library owns. A mistake here can crash, hence the processes."""

import numpy as np
import pytest

import allocator
from allocator.device.simulator.backend import SimulatedBackend
from allocator.heap._fast_path import Locator
from tests.arrays import arrays_for
from tests.rigs import HostRig, MiB, run_python

PRELUDE = """
import gc, sys, threading, cupy as cp, allocator
from cuda.bindings import driver
from allocator.device.cuda.driver import call
from tests.rigs import CudaRig, MiB

rig = CudaRig()
rig.growth = sys.argv[1]
current = lambda: int(call(driver.cuCtxGetCurrent))

def second_context():
    context = call(driver.cuCtxCreate, None, 0, 0)
    call(driver.cuCtxPopCurrent)
    return context

def green_context():
    sms = call(driver.cuDeviceGetDevResource, 0, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    groups, *_ = call(driver.cuDevSmResourceSplitByCount, 1, sms, 0, 16)
    description = call(driver.cuDevResourceGenerateDesc, groups[:1], 1)
    green = call(driver.cuGreenCtxCreate, description, 0, 1)
    return green, call(driver.cuCtxFromGreenCtx, green)
"""


def run(source, growth, *arguments):
    return run_python(PRELUDE + source, growth, *arguments).split()


@pytest.mark.gpu
def test_a_stream_that_its_owner_has_closed(cp, growth):
    pytest.importorskip("cuda.core")
    source = """
from cuda.core import Device
Device().set_current()
pool, x = rig.current_pool(), cp.ones(MiB)
with allocator.capture(allocator.new_pool_id()) as graph:
    y = x + 1
fast, kept = allocator.graphed(lambda a: a * 2), []
for _ in range(20):
    owner = Device().create_stream()
    with cp.cuda.Stream.from_external(owner) as stream:
        pool.malloc(64 * MiB)
        graph.launch()
        z = fast(y)
    recorded = cp.ones(MiB)
    pool.record_stream(recorded, stream)
    owner.sync()
    owner.close()
    kept.append(stream)
    pool.record_stream(recorded, stream)
    del recorded
    if len(kept) % 2:
        pool.free_all_blocks(stream=stream)
    pool.malloc(96 * MiB)
    graph.launch()
    graph.rebind(x, x := cp.ones(MiB))
    rig.synchronize()
print(z.max(), fast(y).max())
del x, y, z, graph, fast
pool.trim()
print(pool.total_bytes())
"""
    assert run(source, growth) == ["4.0", "4.0", "0"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["second", "green"])
@pytest.mark.parametrize("stream", ["null", "new"])
def test_memory_that_another_context_is_still_writing(cp, growth, kind, stream):
    source = """
other = second_context() if sys.argv[2] == "second" else green_context()[1]
make = rig.new_stream if sys.argv[3] == "new" else lambda: cp.cuda.Stream.null
# The kernel outlasts an optional wait, so only the wait that safety rests on can cover it.
pool, size, streams = rig.pool(limit="64MiB"), 64 * MiB, []
ptx = b'''.version 7.0 .target sm_50 .address_size 64
.visible .entry stall() { .reg .u64 a, b; .reg .pred p; mov.u64 a, %globaltimer;
L: mov.u64 b, %globaltimer; sub.u64 b, b, a; setp.lt.u64 p, b, 800000000; @p bra L; ret; }'''
contexts, kernels = [current(), other], []
for context in contexts:
    call(driver.cuCtxSetCurrent, context)
    kernels.append(call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, ptx), b"stall"))
    streams.append(make())
for writer, taker in ((0, 1), (1, 0)):
    call(driver.cuCtxSetCurrent, contexts[writer])
    with streams[writer] as stream:
        block = pool.malloc(size)
        call(driver.cuLaunchKernel, kernels[writer], 1, 1, 1, 1, 1, 1, 0, stream.ptr, 0, 0)
        rig.fill(block.ptr, size, 1)
        del block
    call(driver.cuCtxSetCurrent, contexts[taker])
    with streams[taker] as stream:
        block = rig.filled(pool, size, 2)
        stream.synchronize()
    print(current() == int(contexts[taker]))
    for context in reversed(contexts):
        call(driver.cuCtxSetCurrent, context)
        call(driver.cuCtxSynchronize)
    print(rig.holds(block, size, 2))
    del block
"""
    assert run(source, growth, kind, stream) == ["True"] * 4


@pytest.mark.gpu
def test_each_wait_covers_a_stream_that_is_unknown(cp, growth):
    source = """
from allocator.runtime import runtime_of
handle = int(call(driver.cuStreamCreate, 1))
device = runtime_of(rig.pool()).backend.current_device()
stream = cp.cuda.Stream.from_external(type("", (), {"__cuda_stream__": lambda _: (0, handle)})())
for _ in range(3):
    with stream:
        rig.stall()
    print(stream.done, device.wait(), stream.done)
"""
    assert run(source, growth) == ["False", "True", "True"] * 3


@pytest.mark.gpu
def test_memory_outlives_the_context_that_asked_for_it(cp, growth):
    source = """
pool = rig.pool()
for size in range(64 * MiB, 512 * MiB, 64 * MiB):
    call(driver.cuCtxPushCurrent, context := second_context())
    block = rig.filled(pool, size, 5)
    call(driver.cuCtxSynchronize)
    call(driver.cuCtxDestroy, context)
    litter = [bytearray(b"\\xff" * n) for n in range(100, 100_000, 100)]
    assert rig.holds(block, size, 5)
    del block
    pool.malloc(size + 32 * MiB)
pool.trim()
print(pool.total_bytes())
"""
    assert run(source, growth) == ["0"]


@pytest.mark.gpu
def test_a_stream_that_was_dropped_before_its_context_is_left_alone(cp, growth):
    source = """
pool, later = rig.pool(), []
for size in range(64 * MiB, 512 * MiB, 64 * MiB):
    call(driver.cuCtxPushCurrent, context := second_context())
    with cp.cuda.Stream(non_blocking=True):
        pool.malloc(size)
    call(driver.cuCtxDestroy, context)
    later += [cp.cuda.Stream(non_blocking=True) for _ in range(4)]
    litter = [bytearray(b"\\xff" * n) for n in range(100, 100_000, 100)]
    with later[-1]:
        pool.malloc(size + 32 * MiB)
pool.trim()
print(all([stream.synchronize() is None for stream in later]), pool.total_bytes())
"""
    assert run(source, growth) == ["True", "0"]


@pytest.mark.gpu
def test_a_green_context_stays_current(cp, growth):
    source = """
pool, x, primary = rig.current_pool(), cp.ones(MiB), current()
fast = allocator.graphed(lambda a: a * 2 + 1)
step = lambda carry, _: (carry + 1, None)
green, context = green_context()
call(driver.cuCtxSetCurrent, context)
results = [fast(x) for _ in range(4)] + [allocator.scan(step, x, length=2)[0]]
with allocator.capture(allocator.new_pool_id()) as graph:
    results.append(x * 3)
graph.launch()
del graph
pool.trim()
print(current() == int(context))
call(driver.cuCtxSynchronize)
call(driver.cuCtxSetCurrent, primary)
results += [fast(x) for _ in range(3)]
print(*{float(each.max()) for each in results})
"""
    assert run(source, growth) == ["True", "3.0"]


@pytest.mark.gpu
def test_a_pool_orders_the_null_streams_of_two_contexts(cp, growth):
    source = """
pool, pool_id, primary = rig.current_pool(), allocator.new_pool_id(), current()
source, (green, context) = rig.filled(pool, 8 * MiB, 1), green_context()
with allocator.capture(pool_id) as slow:
    scratch = rig.plus(pool, source, 8 * MiB, 1)
    rig.stall(300)
    result, scratch = rig.plus(pool, scratch, 8 * MiB, 1), None
with allocator.capture(pool_id) as quick:
    rig.filled(pool, 8 * MiB, 99)
rig.synchronize()
call(driver.cuCtxSetCurrent, context)
slow.launch()
call(driver.cuCtxSetCurrent, primary)
quick.launch()
for each in (context, primary):
    call(driver.cuCtxSetCurrent, each)
    call(driver.cuCtxSynchronize)
print(rig.holds(result, 8 * MiB, 3))
"""
    assert run(source, growth) == ["True"]


@pytest.mark.gpu
@pytest.mark.parametrize("owner", ["this allocator", "another pool"])
@pytest.mark.parametrize("pooled", ["pooled", "alone"])
def test_rebinding_behind_a_launch_in_a_green_context(cp, growth, owner, pooled):
    source = """
pool, primary, (green, context) = rig.current_pool(), current(), green_context()
home = pool if sys.argv[2] == "this allocator" else rig.pool(watch_captures=False)
first, total = cp.zeros(MiB, "B"), cp.zeros(MiB, "B")
with cp.cuda.using_allocator(home.malloc):
    old, new = cp.full(MiB, 1, "B"), cp.full(MiB, 2, "B")
total += first
with allocator.capture(allocator.new_pool_id() if sys.argv[3] == "pooled" else None) as graph:
    rig.stall(300)
    total += first
graph.rebind(first, old)
graph.launch()
rig.synchronize()
call(driver.cuCtxSetCurrent, context)
graph.launch()
call(driver.cuCtxSetCurrent, primary)
graph.rebind(old, new)
del old
bystanders = [rig.filled(home, MiB, 7) for _ in range(8)]
for each in (context, primary):
    call(driver.cuCtxSetCurrent, each)
    call(driver.cuCtxSynchronize)
print(total.min(), total.max())
"""
    assert run(source, growth, owner, pooled) == ["2", "2"]


class TwoContexts(SimulatedBackend):
    """As in CUDA, the null stream is one object, which means another stream in each context."""

    def __init__(self):
        super().__init__()
        self._null, self._other = null, _ = self.devices[0].current_stream(), self.new_stream()
        self.locator = type("InContext", (Locator,), {"context": lambda _: null.id})(self.locator)

    def switch(self):
        null, other = self._null, self._other
        null.id, null._queue, other.id, other._queue = other.id, other._queue, null.id, null._queue


@pytest.mark.parametrize("owner", ["this allocator", "another pool"])
@pytest.mark.parametrize("pooled", [True, False])
def test_rebinding_behind_a_launch_in_a_simulated_context(cp, growth, owner, pooled):
    (rig := HostRig(TwoContexts())).growth = growth
    pool, xp = rig.current_pool(), arrays_for(rig, cp)
    home = pool if owner == "this allocator" else rig.pool(watch_captures=False)
    first, total = (xp.asarray(np.zeros(MiB, "B")) for _ in range(2))
    with cp.cuda.using_allocator(home.malloc):
        old, new = (xp.asarray(np.full(MiB, value, "B")) for value in (1, 2))
    with allocator.capture(allocator.new_pool_id() if pooled else None) as graph:
        xp.add(total, first, out=total)
    graph.rebind(first, old)
    graph.launch()
    rig.synchronize()
    rig.backend.switch()
    graph.launch()
    rig.backend.switch()
    graph.rebind(old, new)
    del old
    bystanders = [rig.filled(home, MiB, 7) for _ in range(8)]
    rig.current_stream().synchronize()
    assert rig.holds(total.data, MiB, 2)
    del bystanders, first, new, total, graph
    pool.trim(), home.trim()
    assert (pool.total_bytes(), home.total_bytes()) == (0, 0)


@pytest.mark.gpu
def test_pages_are_capable_of_gpudirect_rdma(cp, growth):
    source = """
supported = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
capable = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE
pool, x = rig.current_pool(), cp.ones(4 * MiB)
with allocator.capture(allocator.new_pool_id()) as graph:
    y = x * 2 + 1
if call(driver.cuDeviceGetAttribute, supported, 0):
    assert all(call(driver.cuPointerGetAttribute, capable, each.data.ptr) for each in (x, y))
"""
    assert run(source, growth) == []
