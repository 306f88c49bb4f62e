"""Files in each version of the formats must open whole in every later release."""

import pickle

import allocator
from tests.commands import ROOT, invoke, replayed
from tests.rigs import KiB, MiB

TRACE, SNAPSHOT = ROOT / "tests/samples/trace_v1.csv", ROOT / "tests/samples/snapshot_v1.pickle"


def test_a_version_1_snapshot():
    snapshot = allocator.load_snapshot(SNAPSHOT)
    assert [(b.state, b.size, b.graphs, b.pool_id, b.site) for b in snapshot.blocks] == [
        ("frozen", 4 * MiB, (1,), 1, None),
        ("allocated", 2 * MiB, (1,), 1, ("job.py", 5, "step")),
        ("frozen", KiB, (1,), None, ("job.py", 9, "<module>")),
        ("free", 255 * KiB, (), None, None),
    ]
    (graph,) = snapshot.graphs
    figures = graph.private_bytes, graph.shared_bytes, graph.referenced_bytes
    assert (graph.site.line, *figures) == (11, 2 * MiB, 4 * MiB, KiB)
    assert (snapshot.settings["limit"], snapshot.stats.failures) == (64 * MiB, 1)
    assert snapshot.stats.frozen_bytes_by_pool == {1: 4 * MiB + KiB}
    assert replayed(SNAPSHOT)["peak_live"] == 8 * MiB + 1000


def test_a_version_1_trace(tmp_path):
    result = replayed(TRACE)
    assert (result["events"], result["recorded_failures"], result["warnings"]) == (8, 1, [])
    assert result["peak_live"] == 8 * MiB + 1000
    assert invoke("report", TRACE, "-o", tmp_path / "page.html").exit_code == 0
    assert "job.py:5" in (tmp_path / "page.html").read_text()


def test_pickles_of_stats_and_an_error_from_the_first_release():
    stats, error = pickle.loads((ROOT / "tests/samples/stats_and_error_v1.pickle").read_bytes())
    assert (type(stats), type(stats.by_size["small"])) == (allocator.Stats, allocator.Usage)
    assert (stats.requested_bytes, stats.limit_bytes) == (4 * MiB + 1000, 8 * MiB)
    assert (stats.by_size["small"].allocated_bytes, stats.free_histogram) == (KiB, {8 * KiB: 1})
    assert (type(error), error.size, error.stats) == (allocator.OutOfMemoryError, 16 * MiB, stats)
    assert "raising the limit to 20.02 MiB" in str(error)
    assert pickle.loads(pickle.dumps(stats)) == stats
    assert (stats.host_bytes, stats.by_tag[None].reserved_bytes) == (0, stats.reserved_bytes)
    assert "reserved" in str(stats)


def test_a_pickled_chunk_from_the_first_release_has_no_tag():
    saved = b"callocator.diagnostics.parts\nChunk\n)\x81](K\x00K\x01\x88\x89)eb."
    chunk = pickle.loads(b"\x80\x02" + saved)
    assert (chunk.size, chunk.large, chunk.tag, chunk.location) == (1, True, None, "device")
