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

def t(x, *_):
    return x

class Tensor:
    __add__ = __iadd__ = __neg__ = __lt__ = sum = new = new_empty = __class__ = allocate
    __getitem__ = t = t
"""
OPERATORS = ["x + x", "x += x", "-x", "x < x"]
CALLS = [
    "torch.relu(x)",
    "torch.nn.relu(x, 1 if x else 2, key=[0 for _ in 'ab'])",
    "torch.relu(*[x], 1, **{})",
    "relu(x)",
    "x.sum()",
    "x[1:].sum()",
    "x[0].t().sum()",
    "torch.t(x).sum()",
    "holder.weight.sum()",
    "self = holder; self.weight.sum()",
    "self = holder; self.xp.relu(x)",
    "xp = torch; xp.relu(x)",
    "(lambda: x.sum())()",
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
UNDER_AN_OPERATIONS_NAME = [
    "holder.sum(3)",
    "holder.tanh(3)",
    "self = holder; self.sum(3)",
    "x = holder; x.sum(3)",
    "x = extension; x.sum(3)",
    "x = [holder]; x[0].sum(3)",
    "[holder][0].sum(3)",
    "[x for x in [holder]][0].sum(3)",
    "(lambda: holder)().sum(3)",
    "(x and holder).sum(3)",
    "(holder\n        .sum(3))",
    "x.mine = holder; x.mine.sum(3)",
    "x.mine = holder; x.t().mine.sum(3)",
    "torch.t(torch.empty)(3)",
    "holder.labelled(3)",
    "labelled = holder.labelled; labelled(3)",
]


def verdicts(source, monkeypatch):
    """Run a line of a program against a stand-in for PyTorch, often enough to be specialized."""
    torch, extension, found = ModuleType("torch"), ModuleType("extension"), []
    vars(torch).update(found=found, is_in_operation=is_in_operation, nn=torch)
    exec(compile(COMPILED_CODE, "native.pyx", "exec"), vars(torch))
    torch.relu, torch.empty, extension.sum = map(torch.function, ["relu", "empty", "sum"])
    extension.sum.__module__ = "extension"
    names = {"torch": torch, "relu": torch.relu, "zeros": torch.empty, "extension": extension}
    holder = SimpleNamespace(make=torch.empty, sum=torch.empty, tanh=torch.empty, xp=torch)
    holder.weight, holder.labelled = torch.Tensor(), torch.function("of_an_extension")
    names |= {"holder": holder, "partial": partial, "defaultdict": defaultdict}
    lines = source.replace("; ", "\n    ")  # Python 3.13 fuses a store and a load on one line.
    exec(compile(f"def line(x):\n    {lines}", "program.py", "exec"), names)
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


@pytest.mark.parametrize("source", OTHERS + UNDER_AN_OPERATIONS_NAME)
def test_no_other_call_is(source, monkeypatch):
    assert verdicts(source, monkeypatch) == {False}


def test_looking_up_a_variable_keeps_no_array_alive(monkeypatch):
    source = "y = x.sum(); y.sum(); gone = __import__('weakref').ref(y); del y; assert not gone()"
    assert verdicts(source, monkeypatch) == {sys.version_info >= (3, 11)}
