import gzip
import os
import pickle
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import allocator
from allocator.diagnostics.formats import safe_pickle
from allocator.diagnostics.loading import load
from tests.commands import RMM_SAMPLE, ROOT, TORCH_SAMPLE, invoke, refusal, replayed
from tests.rigs import KiB, MiB


@pytest.fixture
def busy(rig, cp):
    """Blocks in every state, a pool of two graphs, and events with call sites."""
    pool = rig.current_pool(chunk_size=32 * MiB)
    with pool.record_events(call_sites=True):
        x, dropped = rig.filled(pool, 4 * MiB, 1), rig.filled(pool, 4 * MiB, 1)
        pool_id, kept = allocator.new_pool_id(), []
        for source in (x, dropped):
            with allocator.capture(pool_id) as graph:
                kept += [graph, rig.chain(pool, source, 4 * MiB, steps=2)]
        address = dropped.ptr
        del dropped, source
        pending = pool.malloc(KiB)
        with rig.new_stream() as stream:
            rig.stall()
        pool.record_stream(pending, stream)
        del pending
        return pool.snapshot(), x, address, kept


def test_blocks_tile_their_chunks_and_agree_with_the_figures(busy):
    snapshot = busy[0]
    for chunk in snapshot.chunks:
        ends = [chunk.address] + [block.address + block.size for block in chunk.blocks]
        assert ends == [block.address for block in chunk.blocks] + [chunk.address + chunk.size]
    for state in ("allocated", "frozen", "pending", "free"):
        size = sum(chunk.bytes_in(state) for chunk in snapshot.chunks)
        assert size == getattr(snapshot.stats, f"{state}_bytes") > 0


def test_it_names_the_graphs_that_froze_each_block(busy):
    snapshot, x, dropped, (first, first_output, second, _) = busy
    blocks = {block.address: block for block in snapshot.blocks}
    assert (blocks[x.ptr].state, blocks[x.ptr].graphs) == ("allocated", (first.id,))
    assert (blocks[dropped].state, blocks[dropped].graphs) == ("frozen", (second.id,))
    assert blocks[first_output.ptr].graphs == (first.id,)
    scratch = [b for b in snapshot.blocks if b.state == "frozen" and not b.requested]
    assert [block.graphs for block in scratch] == [(first.id, second.id)]
    assert [(g.id, g.pool_id, g.site.name) for g in snapshot.graphs] == [
        (graph.id, graph.pool_id, "busy") for graph in (first, second)
    ]


def test_it_says_why_trim_kept_a_chunk(busy):
    snapshot, x, _, (first, _, second, _) = busy
    why = snapshot.why_kept(x)
    assert ("strands 24.0 MiB" in why) == (snapshot.settings["growth"] == "chunks")
    assert f"a live array used by graph {first.id}" in why
    assert f"frozen by graph {second.id} (captured at {__file__}:" in why
    assert "rigs.py" in why
    assert why in snapshot.why_kept()
    assert "pending until" in snapshot.why_kept()
    assert "in no chunk" in snapshot.why_kept(8)
    with pytest.raises(TypeError, match="where"):
        snapshot.why_kept("x")


@pytest.mark.parametrize(
    ("release", "answer"), [("adaptive", "can release everything"), ("never", 'release="never"')]
)
def test_why_an_idle_chunk_is_kept(host, release, answer):
    pool = host.pool(release=release)
    pool.malloc(8 * MiB)
    assert answer in pool.snapshot().why_kept()


def test_it_is_consistent_while_threads_allocate(host):
    pool, stop = host.pool(), threading.Event()

    def churn(size):
        while not stop.is_set():
            [pool.malloc(size * n) for n in range(1, 9)]

    threads = [threading.Thread(target=churn, args=(size,)) for size in (KiB, MiB)]
    with pool.record_events(max_events=500):
        for thread in threads:
            thread.start()
        try:
            for _ in range(20):
                snapshot = pool.snapshot()
                trace = snapshot._trace(with_earlier=True)
                assert sum(b.size for b in snapshot.blocks) == snapshot.stats.reserved_bytes
                assert trace.live[-1:].sum() == snapshot.stats.requested_bytes
        finally:
            stop.set()
            for thread in threads:
                thread.join()


@pytest.mark.parametrize("name", ["s.pickle", "s.pickle.gz"])
def test_saving_and_loading_loses_nothing(busy, tmp_path, name):
    snapshot = busy[0]
    snapshot.save(tmp_path / name)
    loaded = allocator.load_snapshot(tmp_path / name)
    assert (loaded.stats, loaded.chunks) == (snapshot.stats, snapshot.chunks)
    assert (loaded.graphs, loaded.settings) == (snapshot.graphs, snapshot.settings)
    assert loaded.to_dict() == snapshot.to_dict()
    assert os.listdir(tmp_path) == [name]


def test_its_trace_is_an_rmm_log(busy, tmp_path):
    busy[0].save_trace(tmp_path / "t.csv")
    result = replayed(tmp_path / "t.csv")
    assert (result["peak_live"], result["warnings"]) == (busy[0].stats.peak_requested_bytes, [])


def test_undoing_its_events_as_the_viewer_does_leaves_nothing(busy):
    data = busy[0].to_dict()
    active = {
        block["address"]
        for segment in data["segments"]
        for block in segment["blocks"]
        if block["state"] != "inactive"
    }
    reserved = sum(segment["total_size"] for segment in data["segments"])
    for event in reversed(data["device_traces"][0]):
        if event["action"] == "alloc":
            active.remove(event["addr"])
        elif event["action"] == "free_completed":
            assert event["addr"] not in active
            active.add(event["addr"])
        elif event["action"].startswith("segment"):
            reserved += event["size"] * (1 if event["action"][8:] in ("free", "unmap") else -1)
    assert (active, reserved) == (set(), 0)


def test_pytorch_reads_it(busy):
    viewer = pytest.importorskip("torch.cuda._memory_viz")
    data = busy[0].to_dict()
    assert f"segments: {len(busy[0].chunks)}" in viewer.segsum(data)
    assert "4.0MiB]" in viewer.trace(data)
    for draw in (viewer.segments, viewer.memory):
        assert "rigs.py" in draw(data, format_flamegraph=str)
    assert "<script" in viewer.trace_plot(data)


@pytest.mark.growth("chunks")
def test_a_failed_save_keeps_the_old_file(host, tmp_path):
    (tmp_path / "s").write_text("old")
    broken = replace(host.pool().snapshot(), settings={"limit": lambda: 0})
    with pytest.raises((AttributeError, pickle.PicklingError)):
        broken.save(tmp_path / "s")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def sample():
    return pickle.loads(TORCH_SAMPLE.read_bytes())


def saved(tmp_path, data, protocol=4):
    path = tmp_path / "s.pickle"
    path.write_bytes(data if isinstance(data, bytes) else pickle.dumps(data, protocol))
    return path


@pytest.mark.parametrize("protocol", range(6))
def test_the_pytorch_sample(tmp_path, protocol):
    path = saved(tmp_path, sample(), protocol)
    result = replayed(path)
    assert result["peak_live"] == 168_673_480
    assert "mid-run" in result["warnings"][0]
    whole = replayed(path, "--include-earlier")
    snapshot = allocator.load_snapshot(path)
    assert whole["peak_live"] == snapshot.stats.peak_requested_bytes > result["peak_live"]
    assert len(snapshot.chunks) == 9


def test_choosing_a_device(tmp_path):
    data = sample()
    data["segments"].append({**data["segments"][0], "device": 3})
    path = saved(tmp_path, data)
    with pytest.warns(RuntimeWarning, match="devices 0, 3"):
        assert allocator.load_snapshot(path).device == 0
    assert len(allocator.load_snapshot(path, device=3).chunks) == 1
    assert "no events" in refusal("replay", path, "--device", 3)
    assert "nothing for device 1" in refusal("replay", path, "--device", 1)


@pytest.mark.growth("chunks")
def test_a_later_version_is_read_as_pytorchs_format(busy, tmp_path):
    data = busy[0].to_dict()
    data["cupy_allocator"]["version"] += 1
    with pytest.warns(RuntimeWarning, match="later release"):
        loaded = allocator.load_snapshot(saved(tmp_path, data))
    assert loaded.stats.allocated_bytes == busy[0].stats.allocated_bytes


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_loading_runs_no_code(tmp_path, monkeypatch, protocol):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = saved(tmp_path, {"segments": [Payload()]}, protocol)
    assert "only plain data" in refusal("replay", path)
    monkeypatch.setattr(safe_pickle, "check", lambda *_: None)  # Either guard is enough.
    with pytest.raises(ValueError, match="mkdir"):
        allocator.load_snapshot(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x80\x04}r\xff\xff\xff\x7f.", "memo"),
        (b"\x80\x04\x8e\x00\x00\x00\x00\x10\x00\x00\x00.", "cut off"),
        (b"\x80\x04})" + b"\x85" * 500_000 + b"Ns.", "not a plain value"),
        (TORCH_SAMPLE.read_bytes()[:-50], "cut off"),
        (gzip.compress(TORCH_SAMPLE.read_bytes())[:-500], "cut off"),
        (b"\x80\x04}\x8a\x09" + b"\x01" * 9 + b"Ns.", "not a plain value"),
        (b"\x80\x04\x95\x01" + bytes(7) + b"K\x01.", "breaks out of its frame"),
        (b"\x80\x04]e.", "more than the stack holds"),
        (b"\x80\x04\xff.", "at position 2"),
        ([1, 2], "[0] is 1, not a dict"),
        ({"device_traces": []}, "no 'segments'"),
    ],
    ids=[
        "memo",
        "length",
        "deep key",
        "cut",
        "cut gzip",
        "long key",
        "frame",
        "no mark",
        "no opcode",
        "list",
        "no segments",
    ],
)
def test_a_bad_pickle(tmp_path, data, cause):
    assert cause in refusal("replay", saved(tmp_path, data))


def test_errors_name_the_place(tmp_path):
    data = sample()
    data["segments"][2]["blocks"][0]["size"] = "big"
    assert "['segments'][2]['blocks'][0]: 'size' is 'big'" in refusal(
        "replay", saved(tmp_path, data)
    )
    data = sample()
    events = data["device_traces"][0]
    at = next(i for i, event in enumerate(events) if event["action"] == "alloc" and i > 20)
    events.insert(at, events[at])
    assert f"['device_traces'][0][{at + 1}]" in refusal("replay", saved(tmp_path, data))


def places(value):
    for key in value if isinstance(value, dict) else range(min(len(value), 3)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.growth("chunks")
def test_no_damaged_field_gives_a_traceback(host, cp, tmp_path):
    pool = host.current_pool(limit="8MiB")
    with pool.record_events(call_sites=True):
        with allocator.capture(allocator.new_pool_id()) as graph:
            graph.keep(pool.malloc(2 * MiB))
        original = pickle.dumps(pool.snapshot().to_dict())
    odd = [None, -1, 0, 1, 1 << 62, 1 << 20000, 0.5, "", "<b>", b"", [], [[]], {}, (None,)]

    @settings(max_examples=250)
    @given(st.data())
    def damage(data):
        snapshot = pickle.loads(original)
        owner, key = (found := list(places(snapshot)))[data.draw(st.integers(0, len(found) - 1))]
        owner[key] = odd[data.draw(st.integers(0, len(odd) - 1))]
        done = invoke("report", saved(tmp_path, snapshot), "-o", tmp_path / "r.html")
        assert done.exit_code == 0 or done.stderr.startswith(f"error: {tmp_path}")

    damage()


def test_the_public_classes_pickle_under_the_packages_name(busy):
    for kind in (allocator.Recorder, allocator.Snapshot, allocator.Stats, allocator.Usage):
        assert kind.__module__ == "allocator"
    snapshot = busy[0]
    code = "import pickle, sys; pickle.dump(pickle.load(sys.stdin.buffer), sys.stdout.buffer)"
    command = [sys.executable, "-c", code]
    copy = pickle.loads(subprocess.check_output(command, input=pickle.dumps(snapshot), cwd=ROOT))
    assert (copy.stats, copy.chunks) == (snapshot.stats, snapshot.chunks)
    assert copy.to_dict() == snapshot.to_dict()


def test_progress_names_its_task():
    for path in (RMM_SAMPLE, TORCH_SAMPLE):
        tasks = set()
        load(path, None, lambda _: None, lambda task, _, tasks=tasks: tasks.add(task))
        assert tasks - {"Checking"} == {"Reading"}
