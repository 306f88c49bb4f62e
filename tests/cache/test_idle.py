"""`idle_timeout`: which memory goes back by itself, and what its thread must never do."""

import gc
import threading
import time
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import allocator
from allocator.cache import idle
from allocator.heap import Heap
from tests.commands import spawn
from tests.rigs import KiB, MiB, cache_of, driver_calls, run_python

TIMEOUT = 8


@pytest.fixture
def aging(rig, cp, monkeypatch):
    """Makes a pool, and a function that sweeps it once a second on a clock of the test's own."""
    now = [0.0]
    monkeypatch.setattr(idle, "time", mock.Mock(monotonic=lambda: now[0], thread_time=float))

    def make(**options):
        pool = rig.current_pool(**options)
        memory = idle.IdleMemory(cache_of(pool), TIMEOUT)

        def wait(seconds=TIMEOUT + 2, meanwhile=rig.synchronize):
            for _ in range(seconds):
                meanwhile()
                now[0] += 1
                memory.sweep()

        return pool, wait

    return make


@pytest.mark.parametrize("tag", [None, "a"])
def test_each_piece_goes_once_it_has_been_unused_for_the_timeout(rig, aging, tag):
    pool, wait = aging()
    with allocator.tagged(tag) if tag else allocator.persistent():
        live, first, second = (rig.filled(pool, 64 * MiB, value) for value in (1, 2, 3))
    del second
    wait(4)
    del first
    wait(TIMEOUT - 4)
    assert pool.total_bytes() == 192 * MiB
    wait(2)
    assert pool.total_bytes() == 128 * MiB
    wait(4)
    assert pool.total_bytes() == 64 * MiB
    assert rig.holds(live, 64 * MiB, 1)


def test_a_loop_that_keeps_using_its_cache_makes_no_driver_call(rig, aging):
    pool, wait = aging()

    def step():
        blocks = [pool.malloc(size) for size in (100, 700 * KiB, 3 * MiB, 20 * MiB, 64 * MiB)]
        del blocks[3]
        pool.malloc(18 * MiB)

    wait(3 * TIMEOUT, step)
    before = driver_calls(pool), pool.stats().device_waits
    with mock.patch.object(cache_of(pool).device, "is_idle", side_effect=AssertionError):
        wait(5 * TIMEOUT, step)
    assert (driver_calls(pool), pool.stats().device_waits) == before


@pytest.mark.parametrize("size", [100, 4 * MiB])
def test_a_finished_stage_s_memory_goes_while_a_smaller_loop_runs(rig, aging, size):
    pool, wait = aging()
    stage = [pool.malloc(12 * MiB) for _ in range(40)]
    del stage
    wait(2 * TIMEOUT, lambda: pool.malloc(size))
    assert size <= pool.total_bytes() <= 50 * MiB
    calls = driver_calls(pool)
    wait(2 * TIMEOUT, lambda: pool.malloc(size))
    assert driver_calls(pool) == calls


def test_preallocated_memory_stays(rig, aging):
    pool, wait = aging(preallocate="32MiB", small_preallocate="2MiB")
    pool.malloc(128 * MiB)
    wait()
    assert pool.total_bytes() == 34 * MiB
    waits = pool.stats().device_waits
    wait()
    assert pool.stats().device_waits == waits


@pytest.mark.parametrize("pooled", [False, True])
def test_frozen_memory_stays_until_its_graph_is_gone(rig, aging, pooled):
    (pool, wait), size = aging(), 16 * MiB
    x = rig.filled(pool, size, 1)
    with allocator.capture(allocator.new_pool_id() if pooled else None) as graph:
        y = rig.chain(pool, x, size)
    del x
    frozen = pool.stats().frozen_bytes
    wait()
    assert pool.stats().frozen_bytes == frozen >= 2 * size
    graph.launch()
    assert rig.holds(y, size, 4)
    del graph, y
    wait(TIMEOUT + 4)
    assert cache_of(pool).heap.reserved == 0


def test_memory_that_was_waiting_for_another_stream_goes(rig, aging):
    pool, wait = aging()
    blocks = [pool.malloc(32 * MiB) for _ in range(2)]
    with rig.new_stream() as other:
        rig.stall(20)
    pool.record_stream(blocks[0], other)
    cache_of(pool).deferred.hold_until_wait(pool._block_of(blocks[1])[1])
    del blocks
    wait(TIMEOUT + 4)
    assert cache_of(pool).heap.reserved == 0


def test_it_does_not_wait_behind_a_busy_device(rig, aging):
    pool, wait = aging()
    pool.malloc(32 * MiB)
    with rig.spinning():
        wait(meanwhile=tuple)
        assert pool.total_bytes() == 32 * MiB
    wait(1)
    assert pool.total_bytes() == 0


def test_it_leaves_a_capture_alone(rig, aging):
    pool, wait = aging()
    x = rig.filled(pool, KiB, 1)
    pool.malloc(32 * MiB)
    rig.synchronize()
    with allocator.capture() as graph:
        y = rig.chain(pool, x, KiB)
        (sweeper := threading.Thread(target=wait, args=(TIMEOUT + 2, tuple))).start()
        sweeper.join()
    assert pool.total_bytes() > 32 * MiB
    graph.launch()
    assert rig.holds(y, KiB, 4)
    wait(1)
    assert pool.total_bytes() < 32 * MiB


def test_the_thread_releases_with_no_call_and_ends_with_its_allocator(rig):
    others = set(threading.enumerate())
    pool = rig.pool(idle_timeout=0.05)
    pool.malloc(32 * MiB)
    (thread,) = set(threading.enumerate()) - others
    heap = cache_of(pool).heap
    assert rig.eventually(lambda: heap.reserved == 0)
    rig.pools.clear()
    del pool
    gc.collect()
    thread.join(5)
    assert not thread.is_alive()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1000, 4 * MiB])
def test_the_thread_finds_a_gap_in_a_loop_of_real_kernels(cp, growth, size):
    pool = allocator.install(growth=growth, idle_timeout=0.1)
    x, steps = cp.zeros(size, "i"), 0
    [cp.ones(12 * MiB, "B") for _ in range(40)]
    deadline = time.monotonic() + 20
    while pool.total_bytes() > 160 * MiB and time.monotonic() < deadline:
        x, steps = x * 1 + 1, steps + 1
        if not steps % 10:
            assert int(x[-1]) == steps
    assert pool.total_bytes() <= 160 * MiB
    assert (x == steps).all()


def test_it_is_off_by_default(host):
    others = set(threading.enumerate())
    host.pool().malloc(MiB)
    assert set(threading.enumerate()) <= others


def test_a_fork_finds_no_lock_held_and_an_exit_does_not_wait():
    source = """
        import os, signal, threading, time, warnings
        import allocator
        from allocator.cache import idle

        warnings.simplefilter("ignore", DeprecationWarning)
        find, is_sweeping = idle._take_unused, threading.Event()
        idle._take_unused = lambda cache: is_sweeping.set() or time.sleep(0.1) or find(cache)
        pools = [allocator.Allocator(backend="host", idle_timeout=each) for each in (0, 3600)]
        blocks = [pool.malloc(1) for pool in pools]
        is_sweeping.wait()
        if not os.fork():
            signal.alarm(5)
            pools[0].stats()
            own = allocator.Allocator(backend="host", idle_timeout=0)
            own.malloc(1)
            while own.total_bytes():
                time.sleep(0.01)
            os._exit(0)
        print(os.wait()[1], time.time())
    """
    status, ended_at = run_python(source).split()
    assert status == "0"
    assert time.time() - float(ended_at) < 5


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"idle_timeout": -1}, ValueError, "0 seconds or more"),
        ({"idle_timeout": float("nan")}, ValueError, "0 seconds or more"),
        ({"idle_timeout": "10"}, TypeError, "a number of seconds"),
        ({"idle_timeout": True}, TypeError, "a number of seconds"),
        ({"idle_timeout": 0, "release": "never"}, ValueError, 'release="never"'),
    ],
)
def test_a_bad_value_is_refused(options, kind, message):
    with pytest.raises(kind, match=f"idle_timeout .*{message}"):
        allocator.Allocator(backend="host", **options)
    pytest.importorskip("distributed")
    with pytest.raises(kind, match=f"idle_timeout .*{message}"):
        allocator.DaskPlugin(**options)


def test_the_run_command_takes_it(cp, tmp_path):
    (tmp_path / "job.py").write_text(
        "import cupy, time\ncupy.ndarray(8 << 20, 'b')\n"
        "while cupy.get_default_memory_pool().total_bytes(): time.sleep(0.01)\n"
    )
    done = spawn("run", "--backend=host", "--idle-timeout=0.05", "job.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    done = spawn("run", "--backend=host", "--idle-timeout=-1", "job.py", cwd=tmp_path)
    assert (done.returncode, "0 seconds or more" in done.stderr) == (2, True)


@given(st.lists(st.integers(-8, 8), max_size=60))
def test_the_heap_never_calls_a_used_byte_unused(steps):
    """A positive step allocates that many KiB, a negative one frees a block, and 0 asks."""
    heap = Heap(alignment=512, padding=0, small_threshold=MiB, always_defer=False, short_loop=0)
    chunk, live = heap.add_chunk(MiB, 512 * KiB, 0, None), {}
    everything = set(range(MiB, MiB + 512 * KiB, KiB))
    used = set(everything)

    def unused():
        return {at for run in heap.take_unused(chunk, KiB) for at in range(*run, KiB)}

    for step in [*steps, 0]:
        if step > 0:
            block = heap.block(heap.allocate(step * KiB, False))
            live[block.id] = set(range(block.address, block.address + block.size, KiB))
            used |= live[block.id]
        elif step < 0 and live:
            heap.deallocate(number := list(live)[step % len(live)])
            del live[number]
        elif not step:
            assert not unused() & used
            used = set().union(*live.values())
    assert unused() == everything - used
