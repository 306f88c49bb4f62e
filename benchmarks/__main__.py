"""Runs the benchmarks, and measures again those that were past their bounds.

On a shared host, a few of the hundreds of figures are past their bounds in any run, and different
ones each time. A slow spell lasts seconds and a slow process stays slow, so they are measured again
after the rest, in a new process. Any other failure, such as a wrong result, is final.

The arguments are passed to pytest.
"""

import subprocess
import sys

from benchmarks.misses import ONLY_BOUNDS_FAILED

ATTEMPTS = 3
OPTIONS = ["-o", "testpaths=benchmarks", "--benchmark-columns=min,median,rounds"]


def main(arguments: list[str]) -> int:
    command = [sys.executable, "-m", "pytest", *OPTIONS, *arguments]
    status = subprocess.call(command)
    for attempt in range(2, ATTEMPTS + 1):
        if status != ONLY_BOUNDS_FAILED:
            break
        print(f"\nMeasuring the failures again: attempt {attempt} of {ATTEMPTS}.", flush=True)
        status = subprocess.call([*command, "--last-failed"])
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
