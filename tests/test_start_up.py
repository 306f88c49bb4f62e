"""Installing the allocator neither starts CUDA nor makes a context."""

import importlib.util
import os
import subprocess
import sys

import pytest

from tests.commands import ROOT
from tests.rigs import run_python

gpu = pytest.mark.gpu

HIDES_THE_GPU = """
import os
os.environ["CUDA_VISIBLE_DEVICES"] = ""
import cupy
print(cupy.cuda.is_available())
"""
SHOWS_THE_GPU = """
import os
os.environ["CUDA_VISIBLE_DEVICES"] = "0"
import cupy
print(int(cupy.arange(5).sum()))
"""
FORKS = """
import ctypes, multiprocessing, warnings, cupy
ctypes.CDLL("libnvidia-ml.so.1").nvmlInit_v2()  # As torch.cuda.device_count() does.
warnings.simplefilter("ignore", DeprecationWarning)
def total(n):
    return int(cupy.arange(n).sum())
if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(2) as workers:
        print(workers.map_async(total, [5, 6]).get(60))
    print(total(7))
"""


def output_of(*command, **environment):
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | environment | {"PYTHONPATH": path}
    options = {"env": environment, "capture_output": True, "text": True, "timeout": 120}
    done = subprocess.run([sys.executable, *command], check=False, **options)
    assert done.returncode == 0, done.stderr
    return done


def test_a_program_loads_only_what_it_uses():
    source = """
        import sys, allocator
        def loaded():
            return {name.split(".")[1] for name in sys.modules if name.startswith("allocator.")}
        print(loaded() - {"support"})
        allocator.Allocator(backend="host").malloc(1)
        print(loaded() & {"debug", "diagnostics", "functions", "integrations", "report"})
        allocator.graphed
        print([name for name in allocator.__all__ if name not in vars(allocator)])
    """
    assert run_python(source).split() == ["set()", "set()", "[]"]


@gpu
def test_install_imports_no_more_of_cupy():
    source = """
        import sys, cupy, allocator
        before = {*sys.modules}
        allocator.install()
        print([name for name in sys.modules.keys() - before if name.startswith(("cupyx", "scipy"))])
    """
    assert run_python(source) == "[]\n"


@gpu
@pytest.mark.parametrize(
    "flags",
    ["", "--limit 80% --preallocate 8MiB --debug --overflow 1GiB --trace t.csv --report r.html"],
)
@pytest.mark.parametrize(
    ("source", "expected"),
    [(HIDES_THE_GPU, "False\n"), (SHOWS_THE_GPU, "10\n"), (FORKS, "[10, 15]\n21\n")],
    ids=["hides", "shows", "forks"],
)
def test_a_script_runs_as_under_plain_python(tmp_path, monkeypatch, source, expected, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(source)
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if source == SHOWS_THE_GPU else {}
    done = output_of("-m", "allocator", "run", *flags.split(), "job.py", **hidden)
    assert done.stdout == expected
    assert ("nothing was allocated" in done.stderr) == (source == HIDES_THE_GPU)


@gpu
@pytest.mark.parametrize(
    ("library", "call"),
    [
        ("cupy", "install(pinned=0, limit='50%')"),
        ("rmm", "install_rmm()"),
        ("numba", "install_numba()"),
        ("torch", "install_torch()"),
    ],
)
def test_a_program_forks_after_install(library, call):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    source = f"import allocator; allocator.{call}{FORKS}"
    assert output_of("-c", source).stdout == "[10, 15]\n21\n"


@gpu
def test_hidden_devices_are_named_at_the_first_allocation():
    source = """
        import cupy, pytest, allocator
        pool = allocator.install()
        for use in (lambda: pool.malloc(1), pool.stats):
            with pytest.raises(RuntimeError, match="no usable GPU.*CUDA_VISIBLE_DEVICES"):
                use()
    """
    run_python(source, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


@gpu
@pytest.mark.parametrize(
    ("library", "call"),
    [
        (
            "cupy",
            "[install(pinned='1GiB', overflow='1GiB', debug=True) for _ in 'ab'], uninstall()",
        ),
        ("rmm", "allocator.install_rmm()"),
        ("torch", "allocator.install_torch()"),
        ("numba", "allocator.install_numba()"),
        ("distributed", "allocator.DaskPlugin().setup(SimpleNamespace(id=0, metrics={}))"),
    ],
)
def test_no_install_function_makes_a_context(library, call):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    run_python(f"""
        from types import SimpleNamespace
        import allocator
        from allocator import install, uninstall
        from cuda.bindings import driver
        {call}
        driver.cuInit(0)
        assert not driver.cuDevicePrimaryCtxGetState(0)[2]
    """)


def test_a_script_sets_cupys_variables(cp, tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import os\n"
        "os.environ.update(CUPY_GPU_MEMORY_LIMIT='4096000', CUPY_ACCELERATORS='')\n"
        "import cupy\n"
        "print(cupy.get_default_memory_pool().get_limit())\n"
    )
    done = output_of("-m", "allocator", "run", "--backend", "host", script)
    assert done.stdout == "4096000\n"
    assert "set CUPY_ACCELERATORS too late" in done.stderr
