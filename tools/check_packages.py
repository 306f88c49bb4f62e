"""Installs a wheel, an sdist and a git URL, each in a new environment, and runs them elsewhere.

None of the environments has CuPy, so this also shows that the package works without it.
"""

import os
import subprocess
import sys
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Optimising is most of a build's time, and has no bearing on what a package holds.
ENV = os.environ | {"CFLAGS": "-O0", "CXXFLAGS": "-O0"}


def run(*command: str | Path, cwd: Path) -> str:
    done = subprocess.run(command, cwd=cwd, env=ENV, text=True, capture_output=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def check(name: str, requirement: str | Path, folder: Path) -> None:
    venv.create(folder / name, with_pip=True)
    scripts = folder / name / "bin"
    run(scripts / "python", "-m", "pip", "install", requirement, cwd=folder)
    output = run(scripts / "allocator", "demo", cwd=folder)
    if "default policy" not in output:
        sys.exit(f"the demo from the {name} printed:\n{output}")
    sample = ROOT / "tests/samples/torch_mlp.pickle"
    run(scripts / "allocator", "report", sample, "-o", f"{name}.html", cwd=folder)
    print(f"{name}: installs and runs")


def main() -> None:
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as threads:
        folder = Path(name)
        checks = [threads.submit(check, "git", f"git+{ROOT.as_uri()}", folder)]
        run(sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT, cwd=folder)
        for kind, pattern in (("wheel", "*.whl"), ("sdist", "*.tar.gz")):
            checks.append(threads.submit(check, kind, next(folder.glob(f"dist/{pattern}")), folder))
        for finished in checks:
            finished.result()


if __name__ == "__main__":
    main()
