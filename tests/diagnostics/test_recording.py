import csv
import gzip
import json
import re
import sys

import pytest

import allocator
from allocator.device.simulator.backend import SimulatedBackend
from tests.commands import HEADER, replayed
from tests.rigs import HostRig, KiB, MiB, run_python

pytestmark = pytest.mark.growth("chunks")


def actions(snapshot):
    return [(e["action"], e["size"]) for e in snapshot.to_dict()["device_traces"][snapshot.device]]


def rows(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return list(csv.DictReader(file))


def test_events_are_kept_only_while_recording(rig):
    pool = rig.pool(chunk_size=0)
    with pool.record_events() as recorder:
        pool.malloc(1000)
        pool.trim()
    pool.malloc(5)
    assert actions(recorder.snapshot()) == [
        ("segment_alloc", 1024),
        ("alloc", 1000),
        ("free_requested", 1000),
        ("free_completed", 1000),
        ("segment_free", 1024),
    ]
    assert actions(pool.snapshot()) == []


def test_the_buffer_keeps_the_latest(host):
    pool = host.pool()
    with pool.record_events(max_events=3):
        live = [pool.malloc(size) for size in range(1, 101)]
        assert actions(pool.snapshot()) == [("alloc", len(live) - n) for n in (2, 1, 0)]


def test_call_sites(rig):
    pool = rig.pool()
    with pool.record_events(call_sites=True):
        line, blocks = sys._getframe().f_lineno, [pool.malloc(KiB), pool.malloc(KiB)]
    blocks.append(pool.malloc(KiB))
    sites = [block.site for block in pool.snapshot().blocks if block.state == "allocated"]
    assert sites == [(__file__, line, "test_call_sites")] * 2 + [None]


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_a_file_gets_every_event_as_rmm_writes_it(rig, tmp_path, name):
    pool = rig.pool(limit="64MiB")
    older = pool.malloc(77)
    with pool.record_events(tmp_path / name, max_events=4), rig.new_stream() as stream:
        del older
        for size in range(1, 3001):
            pool.malloc(size)
        with pytest.raises(MemoryError):
            pool.malloc(65 * MiB)
    found = rows(tmp_path / name)
    assert ",".join(found[0]) + "\n" == HEADER
    assert [(r["Action"], r["Size"], r["Stream"]) for r in found[:3]] == [
        ("allocate", "77", "0"),
        ("free", "77", "0"),
        ("allocate", "1", hex(stream.ptr)),
    ]
    assert re.fullmatch(
        r"\d+,\d\d:\d\d:\d\d\.\d{6},free,0x[0-9a-f]+,.*", ",".join(found[3].values())
    )
    assert (found[-1]["Action"], found[-1]["Pointer"]) == ("allocate failure", "(nil)")
    result = replayed(tmp_path / name)
    assert (result["events"], result["peak_live"], result["warnings"]) == (6003, 3000, [])


def test_a_call_site_in_the_file_stays_text(host, tmp_path):
    pool, name = host.pool(), '=cmd(),"a"\n;\udc80.py'
    with pool.record_events(tmp_path / "t.csv", call_sites=True):
        eval(compile("pool.malloc(8)", name, "eval"))
    assert json.loads(rows(tmp_path / "t.csv")[0]["CallSite.v1"]) == [name, 1, "<module>"]
    assert replayed(tmp_path / "t.csv")["events"] == 2


def test_a_device_that_is_first_used_later_gets_its_own_file(tmp_path):
    rig = HostRig(SimulatedBackend(device_count=2))
    pool = rig.pool()
    with pool.record_events(tmp_path / "t.csv") as recorder:
        pool.malloc(10)
        with rig.backend.devices[1].made_current():
            pool.malloc(20)
    assert [rows(tmp_path / name)[0]["Size"] for name in ("t.csv", "t.dev1.csv")] == ["10", "20"]
    assert ("alloc", 20) in actions(recorder.snapshot(1))


def test_the_file_is_finished_at_exit_and_a_child_leaves_it_alone(tmp_path):
    source = """
        import os, sys, warnings, allocator
        warnings.simplefilter("ignore", DeprecationWarning)
        pool = allocator.Allocator(backend="host")
        pool.record_events(sys.argv[1])
        pool.malloc(10)
        if not os.fork():
            sys.exit()
        os.wait()
        pool.malloc(20)
    """
    run_python(source, tmp_path / "t.csv.gz")
    assert [row["Size"] for row in rows(tmp_path / "t.csv.gz")] == ["10", "10", "20", "20"]


def test_a_write_that_fails_is_reported_at_the_stop(host, tmp_path):
    pool = host.pool()
    recorder = pool.record_events(tmp_path / "t.csv")
    writer = recorder._streamer._first
    writer.file.close()
    writer.file = open("/dev/full", "wb")  # noqa: SIM115
    pool.malloc(10)
    with pytest.raises(OSError, match=r"incomplete.*No space"):
        recorder.stop()
    pool.record_events().stop()


@pytest.mark.growth("chunks", "virtual")
def test_a_snapshot_on_running_out(rig, tmp_path):
    pool = rig.pool(limit="16MiB")
    with pool.record_events(snapshot_on_oom=tmp_path / "oom.pickle"):
        kept = pool.malloc(10 * MiB)
        assert not list(tmp_path.iterdir())
        with pytest.raises(allocator.OutOfMemoryError):
            pool.malloc(8 * MiB)
    snapshot = allocator.load_snapshot(tmp_path / "oom.pickle")
    assert snapshot.stats.allocated_bytes == kept.mem.size
    assert actions(snapshot)[-1] == ("oom", 8 * MiB)


def test_a_snapshot_that_fails_does_not_hide_the_error(host):
    pool = host.pool(limit="1MiB")
    with (
        pool.record_events(snapshot_on_oom=lambda snapshot: 1 / 0),
        pytest.warns(RuntimeWarning, match="not written"),
        pytest.raises(allocator.OutOfMemoryError),
    ):
        pool.malloc(2 * MiB)


@pytest.mark.parametrize(
    "options",
    [
        {"max_events": 0},
        {"max_events": 1.5},
        {"call_sites": "yes"},
        {"path": 3},
        {"path": "/no/such/folder/t.csv"},
        {"snapshot_on_oom": "/"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(host, options):
    pool = host.pool()
    with pytest.raises((TypeError, ValueError, OSError), match=next(iter(options))):
        pool.record_events(**options)
    pool.record_events().stop()


def test_one_recorder_at_a_time(host, tmp_path):
    pool = host.pool()
    with pool.record_events(tmp_path / "t.csv") as recorder:
        pool.malloc(8)
        with pytest.raises(RuntimeError, match="already"):
            pool.record_events(tmp_path / "t.csv")
    recorder.stop()
    assert len(rows(tmp_path / "t.csv")) == 2
