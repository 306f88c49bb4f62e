"""Checks the patches against other versions of CuPy or PyTorch, with no GPU.

Each library gets an environment of its own under build/, with CUDA's libraries. It runs the
checkout's own modules, which `make` has built for the same Python.
"""

import re
import subprocess
import sys
import venv
from importlib.metadata import requires
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REQUIREMENTS = requires("cupy-allocator") or []
PLAIN = [each for each in REQUIREMENTS if "extra ==" not in each]


def extra(name: str) -> list[str]:
    return [each.partition(";")[0] for each in REQUIREMENTS if f'extra == "{name}"' in each]


def environment(name: str) -> Path:
    venv.create(folder := ROOT / "build" / f"fit-{name}", with_pip=True)
    return folder / "bin/python"


def install(python: Path, *requirements: str) -> None:
    command = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--upgrade"]
    subprocess.run([*command, *PLAIN, *requirements], check=True)


def check_cupy() -> None:
    python, newest = environment("cupy"), extra("cuda13")
    cupy, *others = newest
    oldest = f"cupy-cuda13x[ctk]=={re.findall(r'>=([0-9.]+)', cupy)[0]}"
    for requirements in ([oldest, *others], newest):
        install(python, *requirements, "pytest")  # The check loads `cupy.testing`, which needs it.
        subprocess.run([python, "-m", "tests.cupy_fit"], cwd=ROOT, check=True)


def check_torch() -> None:
    install(python := environment("torch"), *extra("torch"), "pytest")
    subprocess.run([python, "-m", "tests.torch_fit"], cwd=ROOT, check=True)


if __name__ == "__main__":
    try:
        {"cupy": check_cupy, "torch": check_torch}[sys.argv[1]]()
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
