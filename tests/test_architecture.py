"""The rules of `allocator/README.md` that can be checked."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from tests.commands import ROOT
from tests.rigs import MiB

PACKAGE = ROOT / "allocator"
LAYERS = [
    *("__main__", "__init__", "cli", "report", "integrations", "functions"),
    *("installation", "pool", "diagnostics", "debug", "host", "graphs", "runtime", "cache"),
    *("device", "heap", "cupy_patches", "cupy_types", "support"),
]
SOURCES = sorted(
    p for p in PACKAGE.rglob("*") if p.suffix in (".py", ".pyi", ".pyx", ".pxd", ".pxi")
)
FOR_TYPES = re.compile(r"^if TYPE_CHECKING:\n(    .*\n)+", re.MULTILINE)
IMPORT = re.compile(r"^ *(?:from ([\w.]+) )?(c?)import (\([^)]*\)|.*)", re.MULTILINE)


def module_of(path):
    """A .pxd counts apart from its module, as a C header does."""
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    return name + ".pxd" * (path.suffix == ".pxd")


def layer_of(module):
    return [*module.split("."), "__init__"][1]


MODULES = {module_of(path) for path in SOURCES}


def imports_of(path, *, for_types):
    """The package's modules that a file imports in any scope, with or without those for types."""
    text = path.read_text()
    if not for_types:
        text = "" if path.suffix == ".pyi" else FOR_TYPES.sub("", text)
    for origin, compiled, names in IMPORT.findall(text):
        assert not origin.startswith("."), f"{path} has a relative import"
        for name in re.findall(r"([\w.]+)(?: as \w+)?", re.sub("#.*", "", names)):
            meanings = [f"{origin}.{name}", origin] if origin else [name]
            meanings = [each + ".pxd" * bool(compiled) for each in meanings]
            yield from [each for each in meanings if each in MODULES][:1]


def edges(**options):
    return {(module_of(path), each) for path in SOURCES for each in imports_of(path, **options)}


def test_imports_point_down_the_layers():
    assert {layer_of(module) for module in MODULES} == set(LAYERS)
    rank = {module: LAYERS.index(layer_of(module)) for module in MODULES}
    assert [edge for edge in sorted(edges(for_types=True)) if rank[edge[0]] > rank[edge[1]]] == []


def test_no_modules_import_each_other():
    sorter = graphlib.TopologicalSorter()
    for importer, imported in edges(for_types=False):
        sorter.add(importer, imported)
    sorter.prepare()  # It raises, and names the modules, if there is a cycle.


def trees():
    return [(path, ast.parse(path.read_text())) for path in SOURCES if path.suffix == ".py"]


def test_no_two_types_share_a_name():
    names = Counter()
    for path in SOURCES:
        if path.suffix == ".py":
            tree = ast.parse(path.read_text())
            names.update(node.name for node in tree.body if isinstance(node, ast.ClassDef))
        elif path.suffix != ".pyi":  # A .pxd declares the classes of its .pyx.
            kinds = "struct|enum" if path.suffix == ".pxd" else "struct|enum|class"
            names.update(re.findall(rf"^(?:c\w*def )?(?:{kinds}) (\w+)", path.read_text(), re.M))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_private_names_of_an_allocator_stay_in_its_module():
    source = (PACKAGE / "pool.py").read_text()
    private = set(re.findall(r"(?:self\.|def )(_[a-z]\w*)", source))
    assert private
    reaches = [
        f"{path}:{node.lineno}"
        for path, tree in trees()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in private and path.name != "pool.py"
        if ast.unparse(node.value) != "self"
    ]
    assert reaches == []


def test_the_private_parts_of_cupy_are_used_in_one_package():
    private = re.compile(r"cupyx?(\.\w+)*(\.| import )_[a-z]|cupy_backends|__pyx_(capi|vtable)")
    users = {path for path in SOURCES if private.search(path.read_text())}
    assert users
    # The table of trusted code names some of CuPy's modules, and imports none of them.
    assert [path.name for path in users if "cupy_patches" not in path.parts] == ["trust.py"]


@pytest.mark.growth("chunks")
@pytest.mark.parametrize("size", [1000, 8 * MiB, 200 * MiB])
def test_a_miss_that_only_grows_makes_few_python_calls(host, size):
    pool, calls = host.pool(), []
    _kept = [pool.malloc(2 * MiB) for _ in range(2)]
    misses = pool.stats().cache_misses
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        _block = pool.malloc(size)
    finally:
        sys.setprofile(None)
    assert pool.stats().cache_misses == misses + 1
    assert len(calls) <= 30, calls


def test_importing_a_clone_that_is_not_built_says_what_to_do(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "allocator", ignore=shutil.ignore_patterns("*.so"))
    command = [sys.executable, "-c", "import allocator"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "start Python from another folder" in done.stderr.splitlines()[-1]
    assert "pip install --editable ." in done.stderr.splitlines()[-1]
