"""The manual: its examples run, its links lead somewhere, and its reference matches the code."""

import builtins
import importlib.util
import inspect
import os
import re
import shlex
import subprocess
import symtable
import sys

import pytest

import allocator
from tests.commands import ROOT, spawn

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = ("allocator", "benchmarks", "examples", "tests", "tools")
BESIDE_THE_CODE = sorted(page for folder in FOLDERS for page in (ROOT / folder).rglob("*.md"))
PUBLIC = [name for name in allocator._MODULES if not name.startswith("_")]
PRELUDE = "import cupy as cp\nimport allocator\npool = allocator.install()\n"
ENV = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


EXAMPLES = {
    f"{page.stem}-{number}": source if "import allocator" in source else PRELUDE + source
    for page in PAGES
    for number, source in enumerate(blocks(page, "python"), 1)
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, tmp_path):
    for library in set(re.findall(r"^(?:from|import) (\w+)", EXAMPLES[name], re.M)):
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    (tmp_path / "example.py").write_text(EXAMPLES[name])
    command = [sys.executable, "-W", "error::RuntimeWarning", "example.py"]
    done = subprocess.run(command, cwd=tmp_path, env=ENV, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_names_only_what_exists(name):
    """This much can be checked without a GPU."""
    source = EXAMPLES[name]
    table = symtable.symtable(source, name, "exec")
    defined = {each.get_name() for each in table.get_symbols() if each.is_local()}
    used = {
        each.get_name()
        for scope in (table, *table.get_children())
        for each in scope.get_symbols()
        if each.is_global()
    }
    assert used - defined - set(dir(builtins)) == set()
    assert set(re.findall(r"\ballocator\.(\w+)", source)) <= set(PUBLIC)
    assert set(re.findall(r"\bpool\.(\w+)", source)) <= set(dir(allocator.Allocator))


def test_the_run_command_works_as_shown(cp, tmp_path):
    (tmp_path / "job.py").write_text("import cupy\nkept = cupy.ndarray(1000)\n")
    (command,) = blocks(ROOT / "docs/inspecting.md", "sh")
    _, verb, *arguments = shlex.split(command)
    done = spawn(verb, "--backend=host", *arguments, cwd=tmp_path, env=ENV)
    assert done.returncode == 0, done.stderr
    assert "job.py" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("page", PAGES + BESIDE_THE_CODE, ids=lambda p: str(p.relative_to(ROOT)))
def test_links_lead_to_pages_and_headings(page):
    for target in re.findall(r"\]\(([^)]+)\)", page.read_text()):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, target


@pytest.mark.parametrize("name", PUBLIC)
def test_the_reference_gives_its_signature(name):
    (entry,) = re.findall(
        rf"^\| `{name}(\(.*?\))?` ", (ROOT / "docs/reference.md").read_text(), re.M
    )
    try:
        thing = getattr(allocator, name)
    except ImportError as error:
        pytest.skip(str(error))
    if entry or not inspect.isclass(thing):
        parameters = inspect.signature(thing).parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        assert entry == str(bare).replace("'", '"')


@pytest.mark.gpu
@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.stem)
def test_an_example_program_runs(path):
    for package in ("pylops", "torch"):
        if f"import {package}" in path.read_text() and not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    command = [sys.executable, "-W", "error::RuntimeWarning", path]
    done = subprocess.run(command, env=ENV, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
