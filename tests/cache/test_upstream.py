"""`Allocator(upstream=...)`. No test uses managed memory, since too much of it can hang a GPU."""

import gc
import weakref

import numpy as np
import pytest

import allocator
from allocator.runtime import runtime_of
from tests.arrays import arrays_for
from tests.rigs import HostRig, KiB, MiB, run_python

pytestmark = pytest.mark.growth("chunks")

SIZE = 4 * MiB


class Counting:
    """A CuPy allocator over the driver, which knows what it has out."""

    def __init__(self, rig, cp, *, most=None, offset=0):
        self.live, self.calls, self.streams = {}, 0, []
        self._rig, self._cp, self._most, self._offset = rig, cp, most, offset
        self._backend = runtime_of(rig.pool()).backend

    @property
    def bytes(self):
        return sum(self.live.values())

    def holds(self, address):
        return any(0 <= address - start < size for start, size in self.live.items())

    def __call__(self, size):
        if self._most is not None and self.bytes + size > self._most:
            raise self._cp.cuda.memory.OutOfMemoryError(size, self.bytes, self._most)
        self.calls += 1
        self.streams.append(self._rig.current_stream())
        self._rig.stall(0)  # as a stream-ordered upstream may queue work
        start, owner = self._backend.devices[0].allocate(size + self._offset), set()
        self.live[address := start + self._offset] = size
        weakref.finalize(owner, self._free, start, address).atexit = False
        memory = self._cp.cuda.UnownedMemory(address, size, owner, 0)
        return self._cp.cuda.MemoryPointer(memory, 0)

    def _free(self, start, address):
        self._backend.devices[0].release(start, self.live.pop(address) + self._offset)


def test_every_chunk_comes_from_it_and_goes_back(rig, cp):
    pool = rig.pool(upstream=(upstream := Counting(rig, cp)))
    for _ in range(3):
        blocks = [rig.filled(pool, size, 1) for size in (100, KiB, SIZE, 10 * SIZE)]
        assert all(upstream.holds(block.ptr) for block in blocks)
        assert rig.all_hold(blocks[:3], 100, 1)
        del blocks
    assert (upstream.bytes, upstream.calls) == (pool.total_bytes(), pool.stats().driver_allocs)
    assert upstream.calls <= 4
    pool.trim()
    assert upstream.bytes == pool.total_bytes() == 0


def test_a_dropped_allocator_gives_it_everything_back(rig, cp):
    block = rig.pool(upstream=(upstream := Counting(rig, cp))).malloc(SIZE)
    rig.pools.pop()
    gc.collect()
    assert upstream.bytes
    del block
    assert rig.eventually(lambda: not upstream.bytes)


def test_a_chunk_goes_back_only_once_queued_work_has_ended(rig, cp):
    """This upstream frees at once, as a pool does."""
    inner = rig.pool()
    pool = rig.pool(upstream=inner.malloc)
    with rig.new_stream():
        block = rig.filled(pool, SIZE, 1)
        rig.stall()
        rig.expect(block.ptr, SIZE, 1)
        checked = rig.current_stream().record()
        del block
    pool.trim()
    assert rig.is_done(checked)
    assert inner.used_bytes() == 0
    with rig.new_stream() as other:
        next_user = rig.filled(pool, SIZE, 2)
        other.synchronize()
    assert rig.mismatches() == 0
    assert next_user.ptr


def test_its_running_out_is_ours_after_the_usual_steps(rig, cp):
    pool = rig.pool(upstream=(upstream := Counting(rig, cp, most=10 * SIZE)))
    pool.malloc(6 * SIZE)
    kept = rig.filled(pool, 9 * SIZE, 1)
    with pytest.raises(allocator.OutOfMemoryError, match="upstream") as caught:
        pool.malloc(2 * SIZE)
    assert "virtual" not in str(caught.value)
    assert rig.holds(kept, 9 * SIZE, 1)
    assert upstream.bytes == pool.total_bytes()


def test_it_can_overflow(rig, cp):
    pool = rig.pool(upstream=Counting(rig, cp, most=SIZE), overflow=4 * SIZE)
    with pytest.warns(RuntimeWarning, match="out of memory"):
        block = rig.filled(pool, 2 * SIZE, 1)
    assert rig.holds(block, 2 * SIZE, 1)


def test_memory_that_is_aligned_less_well(rig, cp):
    pool = rig.pool(upstream=(upstream := Counting(rig, cp, offset=256)), chunk_size=0)
    blocks = [pool.malloc(SIZE) for _ in range(3)]
    assert [block.ptr % 512 for block in blocks] == [0, 0, 0]
    assert all(upstream.holds(block.ptr + SIZE - 1) for block in blocks)
    assert upstream.calls == 4


def test_it_may_have_more_than_the_device(cp):
    """As managed memory does."""
    from allocator.device.simulator.backend import SimulatedBackend

    upstream = Counting(HostRig(), cp)
    pool = HostRig(SimulatedBackend(capacity=SIZE)).pool(upstream=upstream, limit=8 * SIZE)
    block = pool.malloc(5 * SIZE)
    assert upstream.holds(block.ptr)
    with pytest.raises(allocator.OutOfMemoryError, match="limit"):
        pool.malloc(5 * SIZE)


def test_graphs_take_all_their_memory_from_it_on_a_stream_that_is_not_capturing(rig, cp):
    pool = rig.current_pool(upstream=(upstream := Counting(rig, cp)))
    xp = arrays_for(rig, cp)
    x = xp.asarray(np.ones(SIZE))
    with (
        pytest.warns(RuntimeWarning, match="share no scratch"),
        allocator.capture(allocator.new_pool_id()) as graph,
    ):
        y, capturing = xp.add(xp.add(x, x), x), rig.current_stream()
    assert capturing not in upstream.streams
    assert upstream.holds(y.data.ptr)
    graph.launch()
    assert (xp.asnumpy(y) == 3).all()
    fast = allocator.graphed(lambda x: xp.add(xp.add(x, x), x))
    assert all((xp.asnumpy(fast(x)) == 3).all() for _ in range(4))
    assert fast.stats().replays
    pool.trim()
    assert upstream.bytes == pool.total_bytes()


def raising(error):
    def upstream(size):
        raise error

    return upstream


@pytest.mark.parametrize(
    ("upstream", "error", "text"),
    [
        (lambda size: size, TypeError, "must return a cupy.cuda.MemoryPointer"),
        (raising(KeyError("theirs")), KeyError, "theirs"),
        (raising(MemoryError()), allocator.OutOfMemoryError, "Out of memory"),
        (lambda size: HostRig().pool().malloc(0), allocator.OutOfMemoryError, "Out of memory"),
        (lambda size: HostRig().pool().malloc(512), ValueError, "gave 512 bytes"),
    ],
)
def test_a_faulty_one_gets_a_clear_error(host, cp, upstream, error, text):
    with pytest.raises(error, match=text):
        host.pool(upstream=upstream).malloc(SIZE)


def test_one_that_calls_back_is_refused(host, cp):
    host.current_pool(upstream=cp.cuda.alloc)
    with pytest.raises(RecursionError, match="this same allocator"):
        cp.ndarray(SIZE)


def test_bad_combinations_are_refused(host, cp):
    with pytest.raises(ValueError, match='upstream needs growth="chunks"'):
        host.pool(upstream=print, growth="virtual")
    with pytest.raises(TypeError, match="upstream must be a CuPy allocator"):
        host.pool(upstream="managed")


PROGRAM = """
    import sys
    import cupy as cp, allocator

    if sys.argv[1] == "rmm":
        import rmm
        from rmm.allocators.cupy import rmm_cupy_allocator as upstream

        rmm.set_logging_level(rmm.level_enum.off)  # It logs each request that it refuses.
        resource = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), "64MiB", "512MiB")
        rmm.mr.set_current_device_resource(counted := rmm.mr.StatisticsResourceAdaptor(resource))
        odd = rmm.DeviceBuffer(size=1)
        held = lambda: counted.allocation_counts.current_bytes - 1
    elif sys.argv[1] == "pool":
        (inner := cp.cuda.MemoryPool()).set_limit(512 << 20)
        upstream, held = inner.malloc, inner.used_bytes
    else:
        upstream, held = cp.cuda.malloc_async, None
    pool = allocator.install(upstream=upstream)
    fast = allocator.graphed(lambda x: cp.sort(x * 2)[::-1].cumsum())
    with cp.cuda.Stream(non_blocking=True):
        x = cp.arange(1 << 21)
        results = {int(fast(x)[-1]) for _ in range(4)}
        print(results == {int((x * 2).sum())}, fast.stats().replays > 0)
    if held:
        assert pool.total_bytes() <= held() <= pool.total_bytes() + (1 << 16)
        try:
            cp.empty(600 << 20, "b")
        except allocator.OutOfMemoryError:
            print("refused")
        del x
        allocator.teardown()
        assert (held(), pool.total_bytes()) == (0, 0), (held(), pool.stats())
"""


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rmm", "pool", "async"])
def test_real_upstreams(name):
    if name == "rmm":
        pytest.importorskip("rmm")
    assert run_python(PROGRAM, name).split() == ["True", "True", "refused"][: 3 - (name == "async")]
