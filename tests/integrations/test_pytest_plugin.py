"""The plugin that runs other people's suites."""

import os
import subprocess
import sys

import pytest

from tests.commands import ROOT

SUITE = """
import cupy, pytest

@pytest.mark.parametrize("again", range(3))
def test_resets_the_allocator(again):
    array = cupy.ndarray(1000, "b")
    assert cupy.get_default_memory_pool().used_bytes() == 1024
    cupy.cuda.set_allocator(None)
    cupy._default_memory_pool = None

def test_allocates_nothing():
    assert cupy.get_default_memory_pool().snapshot().settings["growth"] == "virtual"
"""


@pytest.fixture
def run(cp, tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    env = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", "-p", "allocator.integrations.pytest"]

    def outcome(*options):
        arguments = [*command, "--allocator-growth=virtual", *options]
        done = subprocess.run(arguments, cwd=tmp_path, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    return outcome


@pytest.mark.parametrize("processes", ["-n0", "-n1"])
def test_it_is_installed_afresh_for_each_test(run, processes):
    status, output = run("--allocator-backend=host", processes)
    assert status == 0, output
    assert "allocator (virtual): 3 allocations in 3 of 4 tests\n" in output


@pytest.mark.parametrize("ending", ["", "with pytest.raises(Exception): cupy.ndarray(1)"])
def test_a_misuse_of_memory_fails_the_test_that_made_it(run, tmp_path, ending):
    (tmp_path / "test_suite.py").write_text(
        "import ctypes, cupy, pytest\n"
        "@pytest.mark.parametrize('size', [8, 9, 7])\n"
        "def test_fill(size):\n"
        "    ctypes.memset((x := cupy.ndarray(1)).data.ptr, 0, size)\n"
        f"    if size == 9:\n        {ending or 'pass'}\n"
    )
    status, output = run("--allocator-backend=host", "--allocator-debug")
    assert status == 1
    assert "ERROR test_suite.py::test_fill[9]" in output
    assert "3 passed" in output
    assert "1 error" in output


def test_a_run_that_never_reached_it_fails(run):
    status, output = run("--allocator-backend=host", "-k", "nothing")
    assert status == 1
    assert "0 of 1 tests, so the run proves nothing" in output


def test_with_no_gpu_it_says_so(run):
    status, output = run()
    assert status == pytest.ExitCode.USAGE_ERROR
    assert "no usable GPU" in output
