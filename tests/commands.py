"""Runs the command line, in this process or in another."""

import html
import json
import re
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from allocator.cli import app

ROOT = Path(__file__).parent.parent
RMM_SAMPLE = ROOT / "tests/samples/rmm_log.dev0.csv"
TORCH_SAMPLE = ROOT / "tests/samples/torch_mlp.pickle"
HEADER = "Thread,Time,Action,Pointer,Size,Stream\n"


def invoke(*arguments):
    """An exception that would have been a traceback fails the test."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def replayed(path, *flags, status=0):
    done = invoke("replay", path, "--json", *flags)
    assert done.exit_code == status, done.stderr
    return json.loads(done.stdout)


def refusal(*arguments):
    done = invoke(*arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    return done.stderr


def spawn(*arguments, **options):
    command = [sys.executable, "-m", "allocator", *map(str, arguments)]
    options = {"cwd": ROOT, "capture_output": True, "text": True, "timeout": 200} | options
    return subprocess.run(command, check=False, **options)


def text_of(page):
    """Returns a report's page with its sentences as a reader sees them."""
    return html.unescape(re.sub("</?code>", "", page.read_text()))


def write_log(path, *steps):
    """Each step is (name, size) to allocate, or a name to free."""
    rows, sizes, addresses = [], {}, {}
    for number, step in enumerate(steps):
        action, name = ("allocate", step[0]) if isinstance(step, tuple) else ("free", step)
        if action == "allocate":
            sizes[name] = step[1]
        address = addresses.setdefault(name, (len(addresses) + 1) << 32)
        rows.append(f"1,10:00:00.{number:06},{action},{address:#x},{sizes[name]},0\n")
    path.write_text(HEADER + "".join(rows))
    return path
