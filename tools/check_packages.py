"""Installs the last commit from a git URL and from a wheel, and runs each outside the checkout.

The wheel is built from the sdist, just as installing the sdist would do. It is installed and run
with no compiler on the path. Neither environment has CuPy, so this also shows that the package
works without it.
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


def run(*command: str | Path, cwd: Path, env: dict[str, str] = ENV) -> str:
    done = subprocess.run(command, cwd=cwd, env=env, text=True, capture_output=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def check(name: str, requirement: str | Path, folder: Path, env: dict[str, str] = ENV) -> None:
    venv.create(folder / name, with_pip=True)
    scripts = folder / name / "bin"
    run(scripts / "python", "-m", "pip", "install", requirement, cwd=folder, env=env)
    output = run(scripts / "allocator", "demo", cwd=folder, env=env)
    if "default policy" not in output:
        sys.exit(f"the demo from the {name} printed:\n{output}")
    sample = ROOT / "tests/samples/torch_mlp.pickle"
    run(scripts / "allocator", "report", sample, "-o", f"{name}.html", cwd=folder, env=env)
    print(f"{name}: installs and runs")


def main() -> None:
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as threads:
        folder = Path(name)
        from_git = threads.submit(check, "git", f"git+{ROOT.as_uri()}", folder)
        run("git", "clone", ROOT, "clone", cwd=folder)
        run("make", "wheel", f"PYTHON={sys.executable}", cwd=folder / "clone")
        (wheel,) = folder.glob("clone/dist/*manylinux*.whl")
        check("wheel", wheel, folder, ENV | {"PATH": str(folder / "wheel/bin")})
        from_git.result()


if __name__ == "__main__":
    main()
