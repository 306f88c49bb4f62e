"""Builds a copy of the package with AddressSanitizer and UBSan, and tests it on the host backend.

Arguments go to pytest, in place of the usual choice of tests.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Python's own flags include -fwrapv, which would hide signed overflow.
FLAGS = "-O1 -g1 -fno-wrapv -fsanitize=address,undefined -fno-sanitize-recover=all"
# These reach the compiled code that runs without a GPU, in a fraction of the whole suite's time.
TESTS = (
    "heap/test_best_fit",
    "debug/test_debug",
    "heap/test_drop_in",
    "graphs/test_freezing",
    "functions/test_graphed",
    "device/test_no_waiting",
    "diagnostics/test_recording",
    "integrations/test_rmm",
    "diagnostics/test_rmm_logs",
    "diagnostics/test_snapshots",
    "test_soak",
    "cache/test_statistics",
    "cache/test_streams",
    "integrations/test_torch_hooks",
    "cache/test_virtual",
)
SLOW = "damage or notices_a_fault or run_ends"


def runtime(name: str) -> str:
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        for folder in ("allocator", "benchmarks", "tests", "tools"):
            shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.so"))
        for file in ("README.md", "conftest.py", "pyproject.toml", "setup.py"):
            shutil.copy(ROOT / file, copy)
        flags = {"CC": "gcc", "CXX": "g++", "CFLAGS": FLAGS, "CXXFLAGS": FLAGS, "LDFLAGS": FLAGS}
        build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(build, cwd=copy, env=os.environ | flags, check=True)
        settings = {
            # Without the C++ library from the start, the sanitizer cannot follow an exception.
            "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
            # Python frees little at exit. A report goes to a file, which pytest cannot swallow.
            "ASAN_OPTIONS": f"detect_leaks=0:allocator_may_return_null=1:log_path={copy}/report"
            ":malloc_context_size=4:quarantine_size_mb=32",
            "UBSAN_OPTIONS": f"print_stacktrace=1:log_path={copy}/report",
            "PYTHONMALLOC": "malloc",
            "CUDA_VISIBLE_DEVICES": "",
        }
        chosen = sys.argv[1:] or [*(f"tests/{each}.py" for each in TESTS), f"-k=not ({SLOW})"]
        test = [sys.executable, "-m", "pytest", "-q", "-rfE", "-nauto", "-pno:benchmark"]
        status = subprocess.run([*test, *chosen], cwd=copy, env=os.environ | settings).returncode
        reports = [report.read_text() for report in copy.glob("report.*")]
        print(*reports, sep="\n", end="")
        return status or any("ERROR" in text or "runtime error" in text for text in reports)


if __name__ == "__main__":
    sys.exit(main())
