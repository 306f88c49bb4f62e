"""`tagged`: which pages a request is served from."""

import asyncio
import contextvars
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import allocator
from tests.commands import spawn
from tests.rigs import KiB, MiB, cache_of, driver_calls


@pytest.fixture
def pool(rig, cp):
    return rig.current_pool()


def live(pool):
    return {tag: size for tag, u in pool.stats().by_tag.items() if (size := u.requested_bytes)}


@pytest.mark.parametrize("size", [100, 300 * KiB, 3 * MiB])
def test_tags_nest_and_share_no_page(rig, pool, size):
    blocks = []
    for _ in range(3):  # The later ones are hits.
        with allocator.tagged("outer"):
            with allocator.tagged("inner"):
                blocks.append(pool.malloc(size))
            blocks += [pool.malloc(size), pool.malloc(size)]
        blocks.append(pool.malloc(size))
    assert live(pool) == {None: 3 * size, "inner": 3 * size, "outer": 6 * size}
    for chunk in pool.snapshot().chunks:
        assert chunk.paged or chunk.tag is None
    assert sum(u.reserved_bytes for u in pool.stats().by_tag.values()) == pool.total_bytes()


def test_a_tag_is_local_to_its_thread_and_ends_with_an_error(rig, pool):
    with suppress(ZeroDivisionError), allocator.tagged("mine"), ThreadPoolExecutor(1) as other:
        blocks = [pool.malloc(1), other.submit(pool.malloc, 10).result()]
        raise ZeroDivisionError
    blocks.append(pool.malloc(100))
    assert live(pool) == {"mine": 1, None: 110}


def test_a_tag_is_local_to_its_task(rig, pool):
    async def allocate(size):
        await asyncio.sleep(0)
        return pool.malloc(size)

    async def under(tag, size):
        with allocator.tagged(tag):
            return await allocate(size)

    async def main():
        with allocator.tagged("parent"):
            child = asyncio.create_task(allocate(1000))
        return await asyncio.gather(under("a", 1), under("b", 10), allocate(100), child)

    blocks = asyncio.run(main())
    assert live(pool) == {"a": 1, "b": 10, None: 100, "parent": 1000}
    assert len(blocks) == 4


def test_generators_can_leave_their_blocks_in_any_order_and_on_any_thread(rig, pool):
    def suspended():
        with allocator.tagged("generator"):
            yield

    def allocate():
        next(first := suspended())
        next(second := suspended())
        with allocator.tagged("outer"), ThreadPoolExecutor(1) as other:
            first.close()
            other.submit(second.close).result()
            tagged = pool.malloc(1)
        return tagged, pool.malloc(10)

    # The abandoned tag stays in the context, where it would send later tests' hits to Python.
    _blocks = contextvars.copy_context().run(allocate)
    assert live(pool) == {"outer": 1, None: 10}


def test_it_decorates_only_a_function_that_runs_when_called(host):
    async def coroutine():
        pass

    pool = host.pool()
    block = allocator.tagged("a")(pool.malloc)(1)
    assert live(pool) == {"a": 1}
    assert block.ptr
    with pytest.raises(TypeError, match="`with` block"):
        allocator.tagged("a")(coroutine)


@pytest.mark.parametrize("name", [None, 3, b"a", ""])
def test_a_bad_name_is_refused(name):
    with pytest.raises((TypeError, ValueError), match="a tag must"), allocator.tagged(name):
        pass


def test_a_loop_under_a_tag_stops_calling_the_driver(rig, pool):
    def step():
        with allocator.tagged("a"):
            blocks = [pool.malloc(size) for size in (100, 3 * MiB, 20 * MiB)]
            del blocks[1]
            pool.malloc(25 * MiB)
        pool.malloc(40 * MiB)

    for _ in range(8):
        step()
    calls = driver_calls(pool)
    for _ in range(8):
        step()
    assert driver_calls(pool) == calls


def test_growing_arrays_under_a_tag_do_not_fragment(rig, pool):
    with allocator.tagged("a"):
        for size in range(40 * MiB, 200 * MiB, 7 * MiB):
            pool.malloc(size)
    assert pool.stats().peak_reserved_bytes <= 1.25 * 200 * MiB


@pytest.mark.parametrize(("first", "second"), [(None, "a"), ("a", None), ("a", "b")])
@pytest.mark.parametrize("limit", [0, 256 * MiB])
def test_idle_memory_passes_from_one_tag_to_another(host, first, second, limit):
    pool = host.pool(limit=limit, release="on_demand" if limit else "adaptive")
    for tag in (first, second):
        with allocator.tagged(tag) if tag else allocator.persistent():
            pool.malloc(256 * MiB)
    assert pool.stats().peak_reserved_bytes == 256 * MiB


def test_a_tag_for_each_task_leaves_little_behind(host):
    pool = host.pool()
    for number in range(500):
        with allocator.tagged(f"request {number}"):
            pool.malloc(100)
    assert pool.total_bytes() <= 64 * MiB
    assert len(cache_of(pool).zones.tags_by_number()) <= 32


def test_more_tags_than_the_index_has_bins_stay_apart(host):
    pool, blocks = host.pool(), []
    for _ in range(2):
        for number in range(300):
            with allocator.tagged(str(number)):
                blocks.append(pool.malloc(512 + number))
    assert live(pool) == {str(number): 1024 + 2 * number for number in range(300)}


def test_a_tag_s_memory_changes_stream_only_after_a_wait(rig, pool):
    pool.set_limit(8 * MiB)
    with allocator.tagged("a"):
        with rig.new_stream():
            block = rig.filled(pool, 8 * MiB, 1)
            rig.stall()
            rig.expect(block.ptr, 8 * MiB, 1)
        del block
        with rig.new_stream():
            rig.filled(pool, 8 * MiB, 2)
    assert rig.mismatches() == 0


@pytest.mark.parametrize("pooled", [False, True])
def test_a_capture_s_results_have_its_tag(rig, pool, pooled):
    x = rig.filled(pool, 4 * MiB, 1)
    with allocator.capture(allocator.new_pool_id() if pooled else None) as graph:
        other = rig.chain(pool, x, 4 * MiB)
        with allocator.tagged("result"):
            y = rig.chain(pool, other, 4 * MiB)
    graph.launch()
    assert live(pool) == {None: 8 * MiB, "result": 4 * MiB}
    assert pool.offload("result") >= 4 * MiB
    assert live(pool) == {None: 8 * MiB}
    assert pool.stats().by_tag["result"].reserved_bytes == 0
    assert rig.holds(y, 4 * MiB, 7)


def test_a_replay_s_results_have_the_tags_of_an_eager_call_s(rig, xp):
    @allocator.graphed
    def fast(x):
        with allocator.tagged("inner"):
            first = xp.add(x, x)
        return first, xp.add(first, x)

    x = xp.asarray(np.ones(KiB, "b"))
    for tag in "aaabc":
        with allocator.tagged(tag):
            results = fast(x)
        assert live(rig.pools[0]) == {None: KiB, "inner": KiB, tag: KiB}
        del results


HOSTILE = "<script>None</script>"


@pytest.fixture
def mixed(host):
    """A pool with memory in every location."""
    pool, blocks = host.pool(limit="8MiB", overflow="8MiB"), []
    pool.record_events(call_sites=True)
    for tag in (HOSTILE, "none", "Cache"):
        with allocator.tagged(tag):
            blocks.append(pool.malloc(2 * MiB - 1))
    pool.offload(HOSTILE)
    pool.offload("Cache", discard=True)
    with pytest.warns(RuntimeWarning):
        blocks += [pool.malloc(6 * MiB), pool.malloc(4 * MiB)]
    yield pool
    blocks.clear()


def test_the_figures_say_where_each_tag_is(mixed):
    stats = mixed.stats()
    found = {
        t: (u.reserved_bytes, u.host_bytes, u.discarded_bytes) for t, u in stats.by_tag.items()
    }
    expected = {None: (6, 4, 0), HOSTILE: (0, 2, 0), "none": (2, 0, 0), "Cache": (0, 0, 2)}
    assert found == {tag: tuple(n * MiB for n in sizes) for tag, sizes in expected.items()}
    assert (stats.host_bytes, stats.overflow_bytes) == (6 * MiB, 4 * MiB)
    assert pickle.loads(pickle.dumps(stats)) == stats
    assert set(json.loads(json.dumps(stats.to_dict()))["by_tag"]) == {"", HOSTILE, "none", "Cache"}
    assert "tag 'Cache'" in str(stats)
    assert HOSTILE not in stats._repr_html_()


def test_a_snapshot_and_its_report_cover_them(mixed, tmp_path):
    (snapshot := mixed.snapshot()).save(tmp_path / "s.pickle")
    loaded = allocator.load_snapshot(tmp_path / "s.pickle")
    assert (loaded.stats, loaded.chunks) == (snapshot.stats, snapshot.chunks)
    assert loaded.off_device == snapshot.off_device
    assert sum(chunk.size for chunk in loaded.chunks) == loaded.stats.reserved_bytes
    places = {chunk.tag: chunk.location for chunk in loaded.off_device}
    assert places == {None: "host", HOSTILE: "host", "Cache": "discarded"}
    assert "until restore()" in loaded.why_kept(loaded.off_device[0].address)
    done = spawn("report", "s.pickle", "-o", "r.html", cwd=tmp_path)
    assert "6.00 MiB was on the host, of which 4.00 MiB had overflowed" in " ".join(
        done.stdout.split()
    )
    page = (tmp_path / "r.html").read_text()
    assert "Tags and host memory" in page
    assert HOSTILE not in page


def test_the_run_command_overflows(cp, tmp_path):
    (tmp_path / "job.py").write_text("import cupy\nkept = cupy.ndarray(8 << 20, 'b')\n")
    options = "--backend=host", "--limit=2MiB", "--overflow=8MiB", "--report=r.html"
    done = spawn("run", *options, "job.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "job.py:2" in done.stderr
    assert "8.00 MiB on the host" in " ".join(done.stderr.split())
    assert "A replay keeps everything on the device" in " ".join(done.stderr.split())
