"""Files in each version of the formats must open whole in every later release."""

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
