"""mypy cannot see into CuPy or the CUDA bindings, and a rare branch may never run on a GPU."""

import ast
import pkgutil
from contextlib import suppress

from tests.commands import ROOT


def names_read(path):
    """The full name of each attribute that is read from something imported."""
    nodes, imported = list(ast.walk(ast.parse(path.read_text()))), {}
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {each.asname or each.name: prefix + each.name for each in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            first, *rest = ast.unparse(node).split(".")
            if first in imported and all(part.isidentifier() for part in rest):
                yield ".".join([imported[first], *rest])


def test_every_name_that_the_source_reads_from_them_exists(cp):
    names = {name for path in (ROOT / "allocator").rglob("*.py") for name in names_read(path)}
    theirs = [name for name in names if name.startswith(("cupy", "cuda."))]
    assert len(theirs) > 50
    for name in theirs:
        with suppress(ImportError):  # Some modules need CUDA's libraries.
            pkgutil.resolve_name(name)
