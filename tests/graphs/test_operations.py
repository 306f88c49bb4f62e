"""Which calls are known to write the arrays that they allocate."""

import sys
from collections import defaultdict
from functools import partial
from types import ModuleType, SimpleNamespace

import pytest

from allocator.graphs.operations import is_in_operation

COMPILED_CODE = """
def allocate(*_, **__):
    found.append(is_in_operation())
    return Tensor()

def function(name):
    def call(*_, **__):
        return allocate()
    call.__name__ = name
    return call

class Tensor:
    __add__ = __iadd__ = __neg__ = __lt__ = __getitem__ = sum = new = new_empty = allocate
    __class__ = allocate
"""
OPERATORS = ["x + x", "x += x", "-x", "x < x"]
CALLS = [
    "torch.relu(x)",
    "torch.nn.relu(x, 1 if x else 2, key=[0 for _ in 'ab'])",
    "torch.relu(*[x], 1, **{})",
    "relu(x)",
    "x.sum()",
    "(x\n        .sum())",
    "[x][0].sum()",
]
OTHERS = [
    "torch.empty(3)",
    "torch.empty(torch.relu)",
    "zeros(3)",
    "relu = torch.empty; relu(3)",
    "partial(torch.empty, 3)()",
    "getattr(torch, 'empty')(3)",
    "[torch.relu, torch.empty][1](3)",
    "(torch.empty if x else torch.relu)(3)",
    "list(map(torch.empty, [3]))",
    "defaultdict(torch.empty)[0]",
    "x.new(3)",
    "x.new_empty(3)",
    "x.__class__(3)",
    "extension.sum(3)",
    "holder.make(3)",
]


def verdicts(source, monkeypatch):
    """Run a line of a program against a stand-in for PyTorch, often enough to be specialized."""
    torch, extension, found = ModuleType("torch"), ModuleType("extension"), []
    vars(torch).update(found=found, is_in_operation=is_in_operation, nn=torch)
    exec(compile(COMPILED_CODE, "native.pyx", "exec"), vars(torch))
    torch.relu, torch.empty, extension.sum = map(torch.function, ["relu", "empty", "sum"])
    extension.sum.__module__ = "extension"
    names = {"torch": torch, "relu": torch.relu, "zeros": torch.empty, "extension": extension}
    names |= {"holder": SimpleNamespace(make=torch.empty, array=torch.empty, tanh=torch.relu)}
    names |= {"partial": partial, "defaultdict": defaultdict}
    exec(compile(f"def line(x):\n    {source}", "program.py", "exec"), names)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", torch)
        for _ in range(100):
            names["line"](torch.Tensor())
    return set(found)


@pytest.mark.parametrize("source", OPERATORS)
def test_an_operator_is_an_operation(source, monkeypatch):
    assert verdicts(source, monkeypatch) == {True}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 records no columns")
@pytest.mark.parametrize("source", CALLS)
def test_a_function_or_method_of_the_library_is_an_operation(source, monkeypatch):
    assert verdicts(source, monkeypatch) == {True}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 records no columns")
def test_so_is_a_ufunc_of_a_module_that_is_passed_around(monkeypatch):
    pytest.importorskip("cupy")
    assert verdicts("xp = holder; xp.tanh(x)", monkeypatch) == {True}
    assert verdicts("xp = holder; xp.array(x)", monkeypatch) == {False}


@pytest.mark.parametrize("source", OTHERS)
def test_no_other_call_is(source, monkeypatch):
    assert verdicts(source, monkeypatch) == {False}
