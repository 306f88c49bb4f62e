"""The debug mode finds each kind of misuse, and nothing in programs that have none."""

import gc
import inspect
import threading

import numpy as np
import pytest

import allocator
from allocator.debug.cache import DebugCache
from allocator.debug.findings import MemoryMisuseError
from allocator.device.patterns import pattern_of
from allocator.device.simulator.kernels import SimulatedPatterns
from allocator.diagnostics.loading import load
from allocator.report.replay import Player
from tests.arrays import arrays_for
from tests.commands import ROOT, spawn
from tests.rigs import KiB, MiB, run_python


@pytest.fixture
def pool(rig, cp):
    return rig.current_pool(debug=True)


@pytest.fixture
def xp(rig, cp, pool):
    return arrays_for(rig, cp)


def here(offset=0):
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + offset} in "


def finding(pool):
    with pytest.raises(MemoryMisuseError) as caught:
        pool.check()
    pool.check()  # It is raised once, and the allocator goes on.
    return str(caught.value)


@pytest.mark.parametrize("size", [1, 7, 511, 512, 4 * KiB + 2, 2 * MiB, 5 * MiB + 3])
@pytest.mark.parametrize("is_freed", [False, True])
@pytest.mark.parametrize("side", ["past the end", "before the start"])
def test_one_byte_outside_is_found(rig, pool, size, is_freed, side):
    block, allocated_at = pool.malloc(size), here()
    rig.fill(block.ptr, size, 0)
    rig.fill(block.ptr + (offset := size if "past" in side else -1), 1, 0)
    freed_at = here(2)
    if is_freed:
        del block
    text = finding(pool)
    assert f"wrote {side} of an array, at byte {offset:,} of its {size:,}." in text
    assert f"allocated at {allocated_at}" in text
    assert f"on default stream, and {f'was freed at {freed_at}' if is_freed else 'is'}" in text


@pytest.mark.parametrize("size", [5, 6, 400])
def test_a_copy_from_one_guard_to_another_is_found(rig, pool, size):
    source, target = pool.malloc(size), pool.malloc(size)
    rig.add(target.ptr, source.ptr, size + 1, 0)
    assert f"The array is at {target.ptr:#x}" in finding(pool)


@pytest.mark.parametrize("is_freed", [False, True])
def test_the_next_allocation_raises_it(rig, pool, is_freed):
    with rig.new_stream() as stream:
        block, allocated_at = pool.malloc(100), here()
        rig.fill(block.ptr, 101, 0)
    if is_freed:
        del block
    rig.synchronize()
    with pytest.raises(MemoryMisuseError, match=f"at {allocated_at}.*stream {stream.ptr:#x}"):
        pool.malloc(8)
    assert pool.stats().requested_bytes == (0 if is_freed else 100)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8", "c16"])
def test_new_and_freed_arrays_read_as_nan(rig, cp, xp, dtype):
    x = cp.ndarray(1001, dtype)
    assert np.isnan(xp.asnumpy(x)).all()
    xp.add(xp.asarray(np.ones(1001, dtype)), 1, out=x)
    memory = cp.cuda.UnownedMemory(x.data.ptr, x.nbytes, None, 0)
    dangling = cp.ndarray(1001, dtype, cp.cuda.MemoryPointer(memory, 0))
    assert (xp.asnumpy(dangling) == 2).all()
    del x
    assert np.isnan(xp.asnumpy(dangling)).all()


def test_every_pattern_is_nan_in_bfloat16_and_signals_in_float64():
    words = np.array([pattern_of(number) for number in range(500)], "<u4")
    assert np.isnan((words.view("<u2").astype("<u4") << 16).view("f")).all()
    assert not (words >> 19 & 1).any()


@pytest.mark.parametrize("size", [100, 40 * MiB])
@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_missing_record_stream_is_found(rig, pool, size, is_recorded):
    block, other = pool.malloc(size), rig.new_stream()
    with other:
        let_it_write = rig.spin()
        rig.fill(block.ptr + 50, 1, 3)
    if is_recorded:
        pool.record_stream(block, other)
    del block
    rig.current_stream().synchronize()
    let_it_write()
    if not is_recorded:
        text = finding(pool)
        assert "after it was freed, at byte 50 of" in text
        assert f"freed at {here(-6)}" in text
        assert "record_stream" in text


@pytest.mark.parametrize(("size", "offset"), [(1021, 1020), (3 * MiB + 5, 2 * MiB + 9)])
def test_each_of_many_freed_arrays_is_checked_whole(rig, pool, size, offset):
    addresses = [pool.malloc(size if number == 21 else 1000 + number).ptr for number in range(40)]
    rig.fill(addresses[21] + offset, 1, 0)
    assert f"after it was freed, at byte {offset:,} of its {size:,}." in finding(pool)


@pytest.mark.parametrize("dropped", [slice(0, None), slice(0, 30), slice(5, 35), slice(10, None)])
def test_an_old_array_is_watched_again_once_newer_ones_are_gone(rig, pool, dropped):
    old, newer = pool.malloc(100), [pool.malloc(100) for _ in range(40)]
    del newer[dropped]
    rig.fill(old.ptr, 101, 0)
    rig.synchronize()
    with pytest.raises(MemoryMisuseError, match=f"{old.ptr:#x}"):
        pool.malloc(100)


def test_hits_and_plain_frees_run_no_slow_path(rig, pool, monkeypatch):
    pool.malloc(100)
    polls = []
    monkeypatch.setattr(DebugCache, "poll", lambda *_, **__: polls.append(1))
    for _ in range(50):
        rig.filled(pool, 100, 1)
    monkeypatch.undo()
    assert not polls
    assert pool.stats().pending_bytes == 51 * 1536


def test_a_graph_keeps_a_freed_array_that_it_still_names(rig, pool):
    address = pool.malloc(KiB).ptr
    with allocator.capture() as graph:
        rig.fill(address, KiB, 1)
    graph.launch()
    assert "after it was freed" in finding(pool)
    graph.close()
    pool.trim()
    assert pool.total_bytes() == 0


def test_a_recorded_stream_still_reads_its_data(rig, pool):
    block, other = rig.filled(pool, KiB, 5), rig.new_stream()
    rig.synchronize()
    with other:
        rig.stall()
        rig.expect(block.ptr, KiB, 5)
    pool.record_stream(block, other)
    del block
    rig.current_stream().synchronize()
    assert rig.mismatches() == 0


def test_a_new_array_can_be_written_on_any_stream_at_once(rig, pool):
    rig.stall()
    block = pool.malloc(MiB)
    with rig.new_stream() as other:
        rig.fill(block.ptr, MiB, 9)
        other.synchronize()
    assert rig.holds(block, MiB, 9)


def test_the_quarantine_is_bounded_and_checks_what_leaves(rig, monkeypatch):
    monkeypatch.setattr("allocator.debug.cache._MOST_BLOCKS", 64)
    pool = rig.pool(debug=True, limit="160MiB")
    for size in (MiB, 100):
        for _ in range(200):
            rig.filled(pool, size, 1)
        assert 0 < pool.stats().pending_bytes < 12 * MiB
    assert pool.stats().pending_bytes < 70 * KiB
    rig.fill(pool.malloc(100).ptr, 1, 0)
    with pytest.raises(MemoryMisuseError, match="after it was freed"):
        all(pool.malloc(100) for _ in range(70))


def test_the_quarantine_does_not_make_the_cache_thrash(monkeypatch):
    for name in ("start", "run", "queue"):  # A replay's addresses have no memory.
        monkeypatch.setattr(SimulatedPatterns, name, lambda *_: True)
    player = Player(load(ROOT / "benchmarks/traces/cupy_images.csv.gz", None, print))
    plain, debug = (player.play({"debug": on}).stats.driver_calls for on in (False, True))
    assert debug <= plain


def test_the_quarantine_gives_way(rig):
    pool = rig.pool(debug=True, limit="64MiB")
    for _ in range(3):
        rig.filled(pool, 60 * MiB, 1)
    pool.trim()
    assert pool.total_bytes() == 0


def test_the_figures_count_guards_as_rounding(pool):
    block = pool.malloc(1000)
    stats = pool.stats()
    assert (stats.requested_bytes, stats.allocated_bytes) == (1000, 2048)
    assert (block.ptr % 512, block.mem.ptr, block.mem.size) == (0, block.ptr, 1000)


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("fate", ["reused", "dropped", "kept", "forked"])
@pytest.mark.parametrize("excess", [0, 1])
def test_an_overrun_in_a_graph_is_found(rig, pool, pooled, fate, excess):
    size, side = 3 * MiB + 1, rig.new_stream()
    with allocator.capture(allocator.new_pool_id() if pooled else None) as graph:
        origin = rig.current_stream()
        if fate == "forked":
            side.wait_event(origin.record())
        with side if fate == "forked" else origin:
            block, allocated_at = pool.malloc(size), here()
            rig.fill(block.ptr, size + excess, 1)
        if fate == "forked":
            origin.wait_event(side.record())
        if fate != "kept":
            del block
        result = rig.filled(pool, size + 4 * KiB, 2) if fate == "reused" else None
    pool.check()
    graph.launch()
    graph.launch()
    assert not result or rig.holds(result, size + 4 * KiB, 2)
    graph.close()
    pool.trim()
    if excess:
        text = finding(pool)
        assert f"at byte {size:,} of" in text
        assert f"allocated in a capture at {allocated_at}" in text
        assert ("is still live" if fate == "kept" else f"freed at {__file__}") in text


def test_each_replay_poisons_what_the_capture_allocates(rig, cp, xp):
    graph, (unwritten, doubled) = rig.captured(lambda: (x := cp.ndarray(9, "f"), xp.add(x, x)))
    for _ in range(2):
        rig.fill(unwritten.data.ptr, 36, 0)
        graph.launch()
        assert np.isnan(xp.asnumpy(doubled)).all()


def test_an_input_that_a_graph_froze_is_poisoned_only_after_it(rig, pool):
    source = rig.filled(pool, KiB, 1)
    with allocator.capture() as graph:
        result = rig.plus(pool, source, KiB, 1)
    del source
    pool.check()
    graph.launch()
    assert rig.holds(result, KiB, 2)


def test_functions_loops_and_branches_give_their_results(rig, xp, pool):
    def step(x, limit):
        y = allocator.eager(lambda x: xp.add(x, 1))(xp.multiply(x, 2))
        y = allocator.cond(xp.less(xp.sum(y), 0), xp.negative, lambda y: xp.add(y, 0), y)
        return allocator.while_loop(lambda y: xp.less(xp.max(y), limit), lambda y: xp.add(y, 1), y)

    fast, limit = allocator.graphed(step), xp.asarray(np.float32(12))
    for start in (0, 1, 9, 2, 9):
        result = fast(xp.asarray(np.full(3 * MiB, start, "f")), limit)
        assert (xp.asnumpy(result) == max(2 * start + 1, 12)).all()
    assert fast.stats().replays


def test_a_body_that_was_given_up_is_not_checked(rig, xp, pool):
    def give_up(x):
        xp.add(x, 1)
        raise KeyError

    x, flag = xp.asarray(np.ones(9)), xp.asarray(np.True_)
    allocator.cond(flag, xp.negative, xp.positive, x)  # This loads the kernels.
    with allocator.capture() as graph:
        with pytest.raises(KeyError):
            allocator.cond(flag, give_up, xp.positive, x)
        y = allocator.cond(flag, xp.negative, xp.positive, x)
    graph.launch()
    assert (xp.asnumpy(y) == -1).all()


def test_an_overrun_that_only_a_replay_makes_is_found(rig, cp, xp, pool):
    @allocator.graphed
    def step(x):
        y = xp.add(x, 1)
        rig.fill(y.data.ptr, y.nbytes + bool(rig.current_stream().ptr), 0)  # only in the capture
        return y

    x = xp.asarray(np.ones(5, "B"))
    with pytest.raises(MemoryMisuseError, match=r"byte 5 of its 5\..* in a capture"):
        [(step(x), pool.check()) for _ in range(4)]


@pytest.mark.parametrize("discard", [False, True])
def test_offloaded_memory_is_no_finding(rig, pool, discard):
    with allocator.tagged("model"):
        kept, dropped = rig.filled(pool, 3 * MiB, 1), rig.filled(pool, 100, 1)
        rig.filled(pool, 100, 1)
    pool.offload("model", discard=discard)
    del dropped
    pool.malloc(8)
    pool.check()
    pool.restore()
    assert discard or rig.holds(kept, 3 * MiB, 1)


def test_threads_that_free_each_other_s_arrays(rig, pool):
    handed = []

    def work(value):
        with rig.new_stream():
            for step in range(150):
                handed.append(block := rig.filled(pool, size := 100 + 37 * step, value))
                rig.expect(block.ptr, size, value)
                del block, handed[:-3]

    threads = [threading.Thread(target=work, args=[value]) for value in range(4)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    gc.collect()
    assert rig.mismatches() == 0


def test_the_option_is_checked():
    with pytest.raises(TypeError, match="debug must be True or False"):
        allocator.Allocator(backend="host", debug="no")


OVERRUN = "import ctypes, cupy\nx = cupy.ndarray(10, 'f')\nctypes.memset(x.data.ptr, 0, {})\n"
CAUGHT = "try:\n    cupy.ndarray(1)\nexcept Exception as error:\n    print(error)\n"


@pytest.mark.parametrize(
    ("source", "status"),
    [
        (OVERRUN.format(40), 0),
        (OVERRUN.format(44), 1),
        (OVERRUN.format(40) + "at = x.data.ptr; del x; ctypes.memset(at, 0, 1)", 1),
        (OVERRUN.format(44) + CAUGHT, 1),
        (OVERRUN.format(44) + "raise SystemExit(7)", 7),
    ],
)
def test_run_ends_with_a_failing_status(cp, tmp_path, source, status):
    (tmp_path / "job.py").write_text(f"log = open('{tmp_path}/log', 'w'); log.write('a')\n{source}")
    done = spawn("run", "--debug", "--backend=host", tmp_path / "job.py")
    assert done.returncode == status, done.stderr
    assert ("job.py:3 in <module>" in done.stdout + done.stderr) == bool(status)
    assert (tmp_path / "log").read_text() == "a"


def test_a_program_that_never_checks_is_told_at_its_exit():
    source = """
        import ctypes, sys, allocator
        sys.stderr = sys.stdout
        block = allocator.Allocator(backend="host", debug=True).malloc(10)
        ctypes.memset(block.ptr, 0, 11)
    """
    assert "wrote past the end" in run_python(source)


@pytest.mark.gpu
def test_cupy_s_own_kernels(cp):
    pool = allocator.install(debug=True)
    x = cp.random.default_rng(0).random((301, 301))
    for dtype in ("f2", "f4", "i1"):
        cp.sort((x * 99).astype(dtype), axis=None).cumsum()
    assert cp.allclose(cp.fft.ifft2(cp.fft.fft2(x)).real, x)
    assert cp.allclose(x @ cp.linalg.solve(x, x[0]), x[0])
    pool.check()
    add = cp.RawKernel('extern "C" __global__ void f(double* x) { x[threadIdx.x] += 1; }', "f")
    add((1,), (11,), (cp.zeros(10),))
    assert "past the end" in finding(pool)
