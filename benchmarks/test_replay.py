"""Replay and the report at scale. These need no GPU."""

import csv
import json
import math
import pickle
import pickletools
import random
import subprocess
import sys
import time
from collections import deque
from pathlib import Path
from timeit import repeat

import pytest

import allocator
from allocator.diagnostics.formats.safe_pickle import check
from benchmarks.misses import at_most

TITLE = "Replay of a log with random sizes and 5,000 live blocks"
MEASURED = """
import resource, sys
from allocator.cli import app
app(sys.argv[1:], standalone_mode=False)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=sys.stderr)
"""


def write_log(path, events):
    rng, live = random.Random(0), []
    with path.open("w") as file:
        file.write("Thread,Time,Action,Pointer,Size,Stream\n")
        for i in range(events):
            if len(live) < 5000:
                size = int(math.exp(rng.uniform(math.log(256), math.log(16 << 20))))
                live.append((0x7F0000000000 + 512 * i, size))
                action, (address, size) = "allocate", live[-1]
            else:
                slot = rng.randrange(len(live))
                live[slot], live[-1] = live[-1], live[slot]
                action, (address, size) = "free", live.pop()
            file.write(f"1,10:00:{i // 10**6:02}.{i % 10**6:06},{action},{address:#x},{size},0\n")
    return path


def command(*arguments):
    """Seconds, start-up included; peak MiB; and stdout."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, *arguments],
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
        check=True,
    )
    return time.perf_counter() - start, int(done.stderr) / 1024, done.stdout


def just_reading(path):
    start = time.perf_counter()
    with path.open(newline="") as file:
        for _ in csv.reader(file):
            pass
    return time.perf_counter() - start


@pytest.mark.parametrize("growth", ["chunks", "virtual"])
def test_replay_is_fast_and_linear(figures, tmp_path, growth):
    rows = []
    for events in (1_000_000, 4_000_000):
        log = write_log(tmp_path / "log.csv", events)
        reading = min(just_reading(log) for _ in range(3))
        runs = [command("replay", log, "--json", "--growth", growth) for _ in range(3)]
        seconds, memory, output = min(runs)
        assert json.loads(output)["events"] == events
        rows.append({"csv.reader s": reading, "replay s": seconds, "ratio": seconds / reading})
        figures[TITLE][f"{growth}, {events:,} events"] = rows[-1]
        rows[-1]["peak MiB"] = memory
    assert rows[1]["peak MiB"] < 4.5 * rows[0]["peak MiB"]
    at_most(max(row["ratio"] for row in rows), 10)
    at_most(rows[1]["replay s"], 4.5 * rows[0]["replay s"])


def test_the_report_stays_small(figures, tmp_path):
    log, page = write_log(tmp_path / "log.csv", 1_000_000), tmp_path / "r.html"
    seconds, _, _ = command("report", log, "-o", page)
    figures["Report"]["1,000,000 events"] = {"s": seconds, "MB": page.stat().st_size / 1e6}
    assert page.stat().st_size < 10e6


def test_checking_a_snapshot_costs_little_more_than_reading_its_opcodes(figures, tmp_path):
    pool = allocator.Allocator(backend="host")
    _live = [pool.malloc(512) for _ in range(100_000)]
    pool.snapshot().save(tmp_path / "snapshot.pickle")
    data = (tmp_path / "snapshot.pickle").read_bytes()
    row = figures["A snapshot of 100,000 blocks (ms)"]["best of 3"]
    for name, step in {
        "load_snapshot": lambda _: allocator.load_snapshot(tmp_path / "snapshot.pickle"),
        "check": check,
        "pickle.loads": pickle.loads,
        "pickletools.genops": lambda data: deque(pickletools.genops(data), 0),
    }.items():
        row[name] = min(repeat(lambda step=step: step(data), number=1, repeat=3)) * 1e3
    at_most(row["check"], 2.5 * row["pickletools.genops"])
