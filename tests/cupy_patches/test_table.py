"""CuPy is patched only through the table, and the package works without CuPy."""

import ast
import functools
import sys
from types import SimpleNamespace

import pytest

from allocator.cupy_patches import Internal, uploads
from tests.commands import ROOT
from tests.rigs import run_python

PACKAGE = ROOT / "allocator"
MEANS = {"setattr", "delattr", "__setattr__", "__delattr__", "redirected", "assigned", "shared"}
"""The functions that can change an attribute without a row."""
OWN_STATE = {"self", "this_thread", "_this_thread", "escapes.this_thread.current"}
OWN_INSTANCES = {
    "streams.py": {"wrapper", "stream"},
    "uploads.py": {"stream"},
    "escapes.py": {"key"},
    "cusparse.py": {"matrix"},
}
"""The names of single objects that are given an attribute, which patches no class or module."""


def changed_objects(tree):
    """Yield the line and the source of each object whose attribute is set or deleted."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            yield node.lineno, ast.unparse(node.value)
        elif isinstance(node, ast.Call) and node.args:
            name = ast.unparse(node.func)
            if name.removeprefix("type.").removeprefix("object.") in MEANS:
                yield node.lineno, ast.unparse(node.args[0])


def names_from_cupy(tree):
    """Return the names that a module imports from CuPy, directly or through `cupy_types`."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                origin = getattr(node, "module", alias.name)
                if origin.startswith(("cupy", "allocator.cupy_types")):
                    names.add(alias.asname or alias.name.partition(".")[0])
    return names


def patches_without_a_row(path, source):
    tree = ast.parse(source)
    if "cupy_patches" in path.parts:  # Here any object may be CuPy's.
        allowed = OWN_STATE | OWN_INSTANCES.get(path.name, set())
        return [each for each in changed_objects(tree) if each[1] not in allowed]
    theirs = names_from_cupy(tree)
    return [each for each in changed_objects(tree) if each[1].partition(".")[0] in theirs]


def test_no_module_patches_cupy_other_than_through_the_table():
    found = {path: patches_without_a_row(path, path.read_text()) for path in PACKAGE.rglob("*.py")}
    assert {path: lines for path, lines in found.items() if lines} == {}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("cupy_patches/streams.py", "kind.__init__ = wrapper"),
        ("cupy_patches/streams.py", "setattr(module, name, wrapper)"),
        ("cupy_patches/uploads.py", "redirected(function, wrap)"),
        ("pool.py", "import cupy\ncupy.cuda.Stream.use = use"),
        ("pool.py", "from allocator.cupy_types import ndarray\nassigned(ndarray, 'get', get)"),
    ],
)
def test_a_patch_without_a_row_is_found(path, source):
    assert patches_without_a_row(PACKAGE / path, source)


@pytest.mark.parametrize("means", ["put", "wrap", "put_on_compiled_class", "patched", "redirected"])
def test_a_row_refuses_a_name_that_it_does_not_list(means):
    owner = SimpleNamespace(other=1)
    with pytest.raises(LookupError, match="does not list other"):
        getattr(Internal.UPLOADS, means)(owner, "other", id)
    assert owner.other == 1


def test_a_function_that_the_program_has_wrapped_is_still_redirected():
    def copyto():
        return "original"

    module = SimpleNamespace(copyto=functools.wraps(copyto)(lambda: copyto()))
    with Internal.SCALAR_OPERANDS.redirected(module, "copyto", lambda _: lambda: "ours"):
        assert module.copyto() == "ours"
    assert module.copyto() == "original"


def test_the_host_backend_works_without_cupy():
    output = run_python("""
        import sys
        sys.modules["cupy"] = sys.modules["cuda"] = None
        import allocator
        print(allocator.Allocator(backend="host").malloc(1000).mem.size)
    """)
    assert output == "1024\n"


def test_offering_uploads_is_cheap_and_leaves_cupy_as_it_was(cp):
    def attributes():
        return vars(cp.ndarray)["__new__"], cp._core.array

    with uploads.offering_to(print):
        pass
    before, calls = attributes(), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        with uploads.offering_to(print):
            with_patches = vars(cp.ndarray)["__new__"], cp._core.array
    finally:
        sys.setprofile(None)
    assert len(calls) <= 15, calls
    assert all(new is not old for new, old in zip(with_patches, before, strict=True))
    assert (attributes(), uploads.this_thread.receiver) == (before, None)
