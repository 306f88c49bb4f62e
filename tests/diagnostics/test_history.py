"""Other people's snapshots, and histories that are undone by PyTorch's viewer or by the report."""

import pickle
import random
import warnings

import pytest

import allocator
from allocator.diagnostics.rewind import rewound
from allocator.heap.events import Action
from tests.commands import TORCH_SAMPLE, invoke, replayed
from tests.rigs import GiB, KiB, MiB

START = 1 << 40


def saved(tmp_path, data, protocol=4):
    (path := tmp_path / "s.pickle").write_bytes(pickle.dumps(data, protocol))
    return path


def report(path):
    done = invoke("report", path, "-o", path.with_suffix(".html"))
    assert done.exit_code == 0, done.stderr
    return done.stdout


def segment(*sizes, **more):
    """A negative size is a free block."""
    states = {True: "active_allocated", False: "inactive"}
    blocks = [{"size": abs(size), "state": states[size > 0]} for size in sizes]
    return {"address": START, "total_size": sum(map(abs, sizes)), "blocks": blocks, **more}


def event(action, offset, size):
    return {"action": action, "addr": START + offset, "size": size}


@pytest.fixture
def sample():
    return pickle.loads(TORCH_SAMPLE.read_bytes())


@pytest.mark.parametrize("protocol", [0, 1, 2, 4])
def test_a_bare_list_of_segments(sample, tmp_path, protocol):
    path = saved(tmp_path, sample["segments"], protocol)
    assert allocator.load_snapshot(path).chunks == allocator.load_snapshot(TORCH_SAMPLE).chunks
    assert "PyTorch's own" in report(path)
    assert allocator.load_snapshot(saved(tmp_path, [])).chunks == ()


@pytest.mark.parametrize(
    ("skipped", "is_whole"),
    [
        (["free_requested"], True),
        (["free_completed"], True),
        (["free_requested", "segment_alloc", "snapshot"], True),
        (["free_requested", "free_completed"], False),
        (["alloc"], False),
    ],
)
def test_skipped_actions(sample, tmp_path, skipped, is_whole):
    traces = [[e for e in each if e["action"] not in skipped] for each in sample["device_traces"]]
    path = saved(tmp_path, sample | {"device_traces": traces})
    result = replayed(path, "--include-earlier")
    if is_whole:
        assert result == replayed(TORCH_SAMPLE, "--include-earlier")
    else:
        assert "only its segments are read" in result["warnings"][0]
    assert "reserved" in report(path)


@pytest.mark.parametrize(
    ("sizes", "kind", "stranded"),
    [
        ((8 * MiB, 8 * MiB - 20 * GiB), "large", 12 * MiB),
        ((-30 * MiB, 20 * MiB, -50 * MiB), "large", 20 * MiB),
        ((-KiB, KiB, 2 * KiB - 8 * MiB), "small", 2 * MiB - KiB),
        ((-40 * MiB,), "large", 0),
    ],
)
def test_an_expandable_segment_strands_only_parts_of_pages(tmp_path, sizes, kind, stranded):
    path = saved(tmp_path, [segment(*sizes, is_expandable=True, segment_type=kind)])
    assert allocator.load_snapshot(path).stats.stranded_bytes == stranded


@pytest.fixture
def failed(tmp_path):
    """On a device of 8 GiB, with 5 GiB that are older than the events."""
    failure = {"action": "oom", "size": 2 * GiB, "device_free": GiB}
    events = [event("alloc", 5 * GiB, 2 * GiB), failure]
    return saved(tmp_path, {"segments": [segment(5 * GiB, 2 * GiB)], "device_traces": [events]})


def test_a_recorded_failure_is_retried_on_the_recorded_device(failed):
    result = replayed(failed, "--retry-failures", "--min-limit", status=1)
    assert (result["device_memory"], result["peak_live"]) == (8 * GiB, 7 * GiB)
    assert 9 * GiB <= result["min_limit"] < 9.1 * GiB
    text = invoke("replay", failed, "--retry-failures").stdout
    assert "device memory, as recorded 8.00 GiB" in " ".join(text.split())
    assert "no policy could have saved" in report(failed)
    assert replayed(failed, "--retry-failures", "--device-memory=10GiB")["finished"]


def test_each_command_says_what_it_counts(failed):
    text = invoke("replay", failed).stdout
    assert "With --include-earlier, as in report, the peak is 7.00 GiB live" in text
    assert "1, skipped without --retry-failures" in text
    assert "the peak is 2.00 GiB live" in invoke("replay", failed, "--include-earlier").stdout
    text = report(failed)
    assert "The peak of 7.00 GiB live counts 1 block older than the events" in text
    assert "leaves them out, and gives 2.00 GiB" in text
    assert "PyTorch's own, and peak at 7.00 GiB. In a replay, `allocator run --torch`" in text


def outside_segments(data):
    """Undoes the events as PyTorch's viewer does, and yields each block that has no segment."""
    spans = [range(s["address"], s["address"] + s["total_size"]) for s in data["segments"]]
    live = {b["address"] for s in data["segments"] for b in s["blocks"] if b["state"] != "inactive"}
    for entry in reversed(data["device_traces"][0]):
        action, at = entry["action"], entry.get("addr", 0)
        end = at + entry["size"]
        if action == "free_completed":
            live.add(at)
        elif action == "free_requested":
            assert at in live
        elif action == "alloc":
            live.discard(at)
        elif action in ("segment_free", "segment_unmap"):
            assert not any(span.start < end and at < span.stop for span in spans)
            for span in [s for s in spans if "map" in action and (s.stop == at or s.start == end)]:
                spans.remove(span)
                at, end = min(at, span.start), max(end, span.stop)
            spans.append(range(at, end))
        elif action in ("segment_alloc", "segment_map"):
            (span,) = [span for span in spans if span.start <= at and end <= span.stop]
            spans.remove(span)
            spans += filter(None, [range(span.start, at), range(end, span.stop)])
        yield from (address for address in live if not any(address in span for span in spans))


def with_graphs_and_host_memory(rig, seed):
    chance, kept, pool_id = random.Random(seed), [], allocator.new_pool_id()
    pool = rig.current_pool(limit="96MiB", overflow="1GiB")
    with warnings.catch_warnings(), pool.record_events(max_events=chance.choice([60, 9999])):
        warnings.simplefilter("ignore")
        for _ in range(14):
            size, step = chance.randint(1, 24 * MiB), chance.randrange(7)
            if step < 3:
                with allocator.capture(pool_id) as graph:
                    result = [pool.malloc(size // n) for n in (1, 2, 3)][chance.randrange(3)]
                kept += [graph, result]
                del graph, result
            elif step == 3:
                with allocator.tagged("cold"):
                    kept.append(pool.malloc(size))
                pool.offload("cold")
            else:
                kept.append(pool.malloc(2 * size))
            kept = [each for each in kept if chance.random() < 0.8]
            if chance.random() < 0.2:
                pool.trim()
        return pool.snapshot()


@pytest.mark.parametrize("seed", range(12))
def test_the_viewer_finds_a_segment_for_every_block(host, cp, tmp_path, seed):
    snapshot = with_graphs_and_host_memory(host, seed)
    assert [*outside_segments(snapshot.to_dict())] == []
    snapshot.save(path := tmp_path / "s.pickle")
    loaded = allocator.load_snapshot(path)
    read, written = (
        [(at, size) for _, at, size, *_, action in each._events.tolist() if action != Action.SETTLE]
        for each in (loaded, snapshot)
    )
    assert read == written
    assert "reserved" in report(path)


def test_undoing_events_gives_the_memory_as_it_was(host):
    pool, chance, live, taken = host.pool(page_size="2MiB"), random.Random(0), {}, []
    with pool.record_events(call_sites=True):
        for step in range(300):
            live[chance.randrange(12)] = pool.malloc(int(2 ** chance.uniform(8, 26)))
            if step % 70 == 69:
                pool.trim()
            if step % 20 == 0:
                taken.append(pool.snapshot())
        last = pool.snapshot()
    for then in taken:
        rebuilt = rewound(last, len(then._events))
        for name in ("reserved", "allocated", "requested", "stranded"):
            assert getattr(rebuilt.stats, f"{name}_bytes") == getattr(then.stats, f"{name}_bytes")
        busy = [[(b.address, b.site) for b in s.blocks if b.requested] for s in (rebuilt, then)]
        assert busy[0] == busy[1]


def test_a_backward_pass_with_only_cpp_frames_is_named_by_its_node(tmp_path):
    names = (
        "torch::unwind::unwind()",
        "torch::autograd::generated::MmBackward0::apply(std::vector<at::Tensor>&&)",
        "torch::autograd::Engine::thread_main(std::shared_ptr<torch::autograd::GraphTask> const&)",
    )
    frames = [{"filename": "??", "line": 0, "name": name} for name in names]
    live = segment(*[MiB] * 6)
    live["blocks"] = [b | {"frames": frames} for b in live["blocks"]]
    events = [event("alloc", n * MiB, MiB) for n in range(6)]
    events.append({"action": "oom", "size": MiB, "device_free": 0})
    data = {"segments": [live], "device_traces": [[each | {"frames": frames} for each in events]]}
    text = report(saved(tmp_path, data))
    assert "because the first backward pass did not fit" in text
    assert "The backward pass held the most: 6.00 MiB in 6 blocks" in text
    assert "6.00 MiB of it in `MmBackward0`" in text


@pytest.mark.parametrize("file", ["../sysdeps/x86_64/clone3.S", "pthread_create.c", "??", ""])
def test_blocks_with_no_python_frames_are_unknown_with_their_share(tmp_path, file):
    live = segment(8 * MiB, GiB, 3 * GiB)
    live["blocks"][0]["frames"] = [{"filename": file, "line": 81, "name": "clone3"}]
    live["blocks"][1]["frames"] = [{"filename": "train.py", "line": 7, "name": "main"}]
    text = report(saved(tmp_path, {"segments": [live]}))
    assert "The call site of 3.01 GiB, 75% of the memory in use, is unknown" in text
    assert "train.py:7 in main held the most of the rest: 1.00 GiB" in text
    assert "clone3" not in text


def test_advice_on_pytorchs_snapshot_is_in_its_own_calls(tmp_path):
    free = segment(-GiB, address=START + 8 * GiB)
    text = report(saved(tmp_path, {"segments": [segment(GiB), free]}))
    assert "`torch.cuda.empty_cache()` would release" in text
    assert "`torch.cuda.memory._record_memory_history()`" in text
    assert [word for word in ("pool.", "trim", "peak", "ever") if word in text] == []


def test_what_the_report_says_of_a_replay_with_no_requests_is_true(tmp_path):
    events = [event("free_requested", 0, GiB), event("free_completed", 0, GiB)]
    path = saved(tmp_path, {"segments": [segment(-GiB, GiB)], "device_traces": [events]})
    assert "leaves them out, and has no requests" in report(path)
    assert invoke("replay", path).exit_code == 2
