"""`replay` and `run`."""

import io
import os
import sys
import textwrap
import time

import pytest

import allocator
from allocator.cli.common import progress_bar
from benchmarks.recorded import FOLDER, peak_live, replay
from tests.commands import RMM_SAMPLE, ROOT, invoke, refusal, replayed, spawn, text_of, write_log
from tests.rigs import MiB, driver_calls, run_python


@pytest.fixture
def growing(tmp_path):
    steps = [step for size in (4096, 4608, 5120) for step in (("a", size), "a")]
    return write_log(tmp_path / "growing.csv", *steps)


def test_a_replay_equals_the_allocator(host):
    pool = host.pool()
    replay("cupy_images", pool.malloc)
    result = replayed(FOLDER / "cupy_images.csv.gz", "--growth", host.growth)
    assert result["peak_live"] == peak_live("cupy_images")
    assert result["peak_reserved"] == pool.stats().peak_reserved_bytes
    assert result["driver_calls"] == driver_calls(pool)


def test_settings_and_comparison(growing, monkeypatch):
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", "1")
    result = replayed(growing, "--chunk-size", 0, "--compare", "--min-limit")
    found = {
        each["release"]: (each["peak_reserved"], each["driver_calls"], each["min_limit"])
        for each in result["policies"]
        if each["growth"] == "chunks"
    }
    assert found["before_growth"] == (5120, 5, 5120)
    assert found["on_demand"] == (13824, 3, 5120)
    assert found["never"] == (13824, 3, 13824)
    assert "chunks, never" in invoke("replay", growing, "--compare").stdout
    assert "5120 (5.00 KiB)" in invoke("replay", growing, "--chunk-size", 0, "--min-limit").stdout


def test_the_smallest_limit_works_and_is_tight():
    limit = replayed(RMM_SAMPLE, "--min-limit")["min_limit"]
    assert replayed(RMM_SAMPLE, "--limit", limit)["finished"]
    assert not replayed(RMM_SAMPLE, "--limit", int(limit * 0.99), status=1)["finished"]


def test_running_out(growing):
    result = replayed(growing, "--limit", "5kB", status=1)
    assert (result["finished"], result["failed_at"], result["peak_live"]) == (False, 5, 4608)
    assert "5,120 bytes" in result["error"]
    assert replayed(growing, "--device-memory", "5kB", "--min-limit", status=1)["min_limit"] is None


def test_failed_requests_are_made_only_if_asked():
    assert replayed(RMM_SAMPLE, "--retry-failures")["peak_live"] == 2 << 30


def test_a_trace_larger_than_any_device(tmp_path):
    assert replayed(write_log(tmp_path / "t", ("a", 1 << 42)))["peak_reserved"] >= 1 << 42


@pytest.mark.parametrize(
    "flags", [("--limit", "lots"), ("--release", "soon"), ("--device-memory", "50%")], ids=str
)
def test_a_bad_flag_is_named(growing, flags):
    message = refusal("replay", growing, *flags)
    assert flags[0].lstrip("-") in message
    assert flags[1] in message


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar() as progress:
        time.sleep(0.35)
        progress("Replaying", 0.5)
    assert ("Replaying" in stderr.getvalue()) == terminal


@pytest.fixture(params=["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, tmp_path, cp):
    def run(source, *arguments):
        (tmp_path / "job.py").write_text("import os, sys, cupy\n" + textwrap.dedent(source))
        path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
        # Where there is a GPU, the host backend warns that kernels cannot use its memory.
        environment = os.environ | {"PYTHONPATH": path, "PYTHONWARNINGS": 'ignore:backend="host"'}
        return spawn("run", "--backend", request.param, *arguments, cwd=tmp_path, env=environment)

    return run


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]], ids=["script", "module"])
def test_run_is_transparent(run, tmp_path, target):
    (tmp_path / "beside.py").write_text("")
    source = """
        import beside
        x = cupy.cuda.alloc(3 << 20)
        print(__name__, sys.argv[1:], cupy.get_default_memory_pool().get_limit())
        sys.exit(7)
    """
    done = run(source, "--limit", "1GiB", *target, "--limit", "-m", "--help")
    assert (done.returncode, done.stdout) == (
        7,
        f"__main__ ['--limit', '-m', '--help'] {1 << 30}\n",
    )
    assert done.stderr.startswith("allocator: device 0: peak 3.00 MiB live")


@pytest.mark.parametrize("has_used_gpu", [False, True])
def test_run_says_that_it_did_not_see_pytorch(run, has_used_gpu):
    source = f"""
        import types
        sys.modules["torch.cuda"] = types.SimpleNamespace(is_initialized=lambda: {has_used_gpu})
    """
    said = run(source, "--report", "r.html", "job.py").stderr
    assert ("Add --torch" in said) == has_used_gpu
    assert "no array was live" in said
    assert "use allocator run" not in said


def test_run_follows_a_program_that_installs_its_own_allocator(run, tmp_path):
    source = """
        import allocator
        pool = allocator.install(limit="64MiB", growth="chunks")
        assert pool.snapshot().settings["growth"] == "virtual", "the flag comes first"
        kept = cupy.cuda.alloc(40 << 20), cupy.cuda.alloc(40 << 20)
    """
    done = run(source, "--growth=virtual", "--report", "r.html", "--trace", "t.csv", "job.py")
    assert "at least 80.0 MiB was needed at once, and there was 64.0 MiB" in done.stderr
    assert "another allocator" not in done.stderr
    assert replayed(tmp_path / "t.csv")["recorded_failures"] == 1


def test_run_keeps_its_figures_if_the_program_installs_an_allocator_later(run):
    source = """
        import allocator
        kept = cupy.cuda.alloc(3 << 20)
        allocator.install(backend=sys.argv[1])
    """
    said = run(source, "job.py", "host").stderr
    assert "peak 3.00 MiB live" in said
    assert "another allocator" in said


def test_run_cannot_give_pytorch_host_memory(tmp_path, cp):
    (tmp_path / "job.py").write_text("print('started')")
    done = spawn("run", "--backend=host", "--torch", tmp_path / "job.py")
    assert (done.returncode, done.stdout) == (2, "")
    assert "PyTorch" in done.stderr.splitlines()[-1]


def test_run_explains_a_program_that_ran_out(run, tmp_path):
    source = """
        os.chdir("/")
        kept = [cupy.cuda.alloc(10 << 20) for _ in range(3)]
        cupy.cuda.alloc(20 << 20)
    """
    files = ["--trace", "t.csv", "--report", "r.html", "--snapshot", "s.pickle"]
    done = run(source, "--limit", "40MiB", *files, "job.py")
    assert done.returncode == 1
    assert done.stderr.startswith('Traceback (most recent call last):\n  File "job.py", line 5')
    for text in (done.stderr, text_of(tmp_path / "r.html")):
        assert "Memory ran out asking for 20.0 MiB at job.py:5" in text
        assert "held the most: 30.0 MiB in 3 blocks" in text
    assert 'gets past that request with `limit="5' in done.stderr
    assert replayed(tmp_path / "t.csv")["recorded_failures"] == 1
    assert allocator.load_snapshot(tmp_path / "s.pickle").stats.allocated_bytes == 30 * MiB


@pytest.mark.gpu
def test_run_warns_of_the_host_backend_beside_a_gpu(tmp_path):
    (job := tmp_path / "job.py").write_text("")
    done = spawn("run", "--backend", "host", str(job))
    assert done.returncode == 0
    assert "host memory, which its kernels cannot use" in done.stderr


def test_run_waits_for_threads_and_reports_the_peak(run):
    source = """
        import threading, time
        def late():
            time.sleep(0.3)
            cupy.cuda.alloc(64 << 20)
        threading.Thread(target=late).start()
    """
    done = run(source, "--report", "r.html", "job.py")
    assert done.returncode == 0
    assert "job.py:6 in late held the most: 64.0 MiB" in done.stderr


def test_finding_a_call_site_imports_nothing(cp):
    source = """
        import sys, allocator
        pool = allocator.Allocator(backend="host")
        with pool.record_events(call_sites=True):
            block, before = pool.malloc(1), set(sys.modules)
            print(pool.snapshot().blocks[0].site.line, [*set(sys.modules) - before])
    """
    assert run_python(source) == "5 []\n"


def test_run_checks_its_outputs_first(run, tmp_path):
    for flags, cause in [
        (["--report", "no/r.html", "job.py"], "--report is in a folder that does not exist"),
        (["--trace", "job.py", "job.py"], "--trace would overwrite the input"),
        (["--trace", "t.csv", "other.py"], "other.py: No such file"),
        (["-m", "other"], "no module named 'other'"),
    ]:
        done = run("print('ran')", *flags)
        assert (done.returncode, done.stdout) == (2, "")
        assert cause in done.stderr
    assert os.listdir(tmp_path) == ["job.py"]
