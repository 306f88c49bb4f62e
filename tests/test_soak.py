"""A short run of the soak test, which must also be able to fail."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rigs import run_python

OPTIONS = ["--operations", "16000", "--seed", "1"]


def test_a_short_soak(rig, cp):
    source = "from tools import soak; soak.main()"
    # The sanitizer keeps freed memory, which looks like growth until its quarantine is full.
    sanitizer = {"ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=16"}
    options = *OPTIONS, "--backend", rig.name, "--growth", rig.growth
    output = run_python(source, *options, env=os.environ | sanitizer)
    assert "round 10: 16,000 operations, 0 corrupt, 0 bytes leaked" in output
    operations = "capture", "launch", "lend", "move", "share", "pause", "trim", "interrupted"
    assert all(f" {each} " in output for each in operations)


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ("Allocator.record_stream = lambda *_: None", "blocks were corrupt"),
        (
            "kept = []; Allocator.record_stream = lambda _, block, s: kept.append(block)",
            "memory leaked",
        ),
        (
            "kept, real = [], Allocator.record_stream; "
            "Allocator.record_stream = lambda *a: kept.append(b'x' * 50_000) or real(*a)",
            "host memory grew",
        ),
    ],
)
def test_it_notices_a_fault(cp, fault, verdict):
    source = f"from allocator import Allocator; from tools import soak; {fault}; soak.main()"
    done = subprocess.run(
        [sys.executable, "-c", source, *OPTIONS, "--backend", "host"],
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert verdict in done.stderr
