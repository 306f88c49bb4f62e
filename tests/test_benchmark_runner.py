"""`make bench` measures a figure again if it is past its bound, and forgives nothing else."""

import os
import subprocess
import sys

import pytest

from tests.commands import ROOT

BENCHMARKS = """
from pathlib import Path

import pytest

from benchmarks.misses import at_least, at_most, within


def count(name):
    with open(name, "a") as file:
        file.write(".")
    return len(Path(name).read_text())


@pytest.fixture
def breaks_once():
    yield
    assert count("teardowns") > 1


def test_steady():
    at_most(count("steady"), 1)


def test_subject(request):
    attempt = count("subject")
    {subject}


def test_neighbour():
    {neighbour}
"""
SLOW_ONCE = "at_least(attempt, 2)"
CASES = {
    "within its bound": ("at_most(1, 1)", "pass", True, 1),
    "slow once": (SLOW_ONCE, "pass", True, 2),
    "slow twice": ("within({'a time': (4 - attempt, 1)})", "pass", True, 3),
    "slow, then a known miss": ("within({'a hit with x': (2.1 / attempt, 1)})", "pass", True, 2),
    "always slow": ("at_most(2, 1)", "pass", False, 3),
    "not a number": ("at_most(float('nan'), 1)", "pass", False, 3),
    "wrong once": ("assert attempt > 1", "pass", False, 1),
    "slow, then wrong": (f"{SLOW_ONCE}; assert attempt > 2", "pass", False, 2),
    "slow beside a wrong result": (SLOW_ONCE, "assert count('neighbour') > 1", False, 1),
    "slow, and its teardown fails": (
        f"request.getfixturevalue('breaks_once'); {SLOW_ONCE}",
        "pass",
        False,
        1,
    ),
}


def passes_with(folder, subject, neighbour, *flags):
    (folder / "test_it.py").write_text(BENCHMARKS.format(subject=subject, neighbour=neighbour))
    command = [sys.executable, "-m", "benchmarks", "-p", "benchmarks.conftest", "test_it.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.call([*command, *flags], cwd=folder, env=environment) == 0


@pytest.mark.parametrize(("subject", "neighbour", "passes", "attempts"), CASES.values(), ids=CASES)
def test_what_is_measured_again(tmp_path, subject, neighbour, passes, attempts):
    assert passes_with(tmp_path, subject, neighbour) == passes
    assert len((tmp_path / "subject").read_text()) == attempts
    assert (tmp_path / "steady").read_text() == "."


def test_a_run_that_stopped_at_its_first_failure_does_not_pass(tmp_path):
    assert not passes_with(tmp_path, SLOW_ONCE, "pass", "--exitfirst")
    assert (tmp_path / "subject").read_text() == "."
