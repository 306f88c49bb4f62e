"""Random programs that read and change Python state, graphed and run eagerly side by side.

A program keeps a few numbers, each in a random kind of place. Its function reads and writes some by
random routes, and its caller changes others between calls.
"""

import os
import random
import sys
import textwrap
import types
import warnings

import pytest

import allocator
from tests.functions.test_watch import contexts

pytestmark = pytest.mark.growth("chunks")

PRELUDE = """
import collections, contextvars, copy, dataclasses, enum, functools, operator, os, sys, threading
import types, weakref
import numpy as np

class Plain:
    pass

def closure():
    k = 0
    def get():
        return k
    def put(value):
        nonlocal k
        k = value
    def add():
        nonlocal k
        k += 1
    return get, put, add
"""

# For each kind of place: how to make one called H, the ways to read it, and the ways to store V.
_ATTRIBUTE_READS = [
    "H.k",
    "getattr(H, 'k')",
    "getattr(H, 'kk'[1:], 9)",
    "operator.attrgetter('k')(H)",
    "int('{0.k}'.format(H))",
    "int(f'{H.k}')",
    "next(map(getattr, [H], 'k'))",
    "functools.partial(getattr, H)('k')",
    "operator.methodcaller('__getattribute__', 'k')(H) if not isinstance(H, type) else H.k",
    "(lambda held: held.k)(H)",
    "[each.k for each in (H,)][0]",
]
_ATTRIBUTE_STORES = ["H.k = V", "setattr(H, 'k', V)", "H.k += V - H.k"]
_DICT_READS = ["vars(H)['k']", "H.__dict__.get('k')", "dict(vars(H))['k']"]
_COPIES = ["copy.copy(H).k", "copy.deepcopy(H).k"]
_OBJECT_STORES = [*_ATTRIBUTE_STORES, "object.__setattr__(H, 'k', V)", "vars(H).update(k=V)"]
_ITEM_READS = [
    "H[0]",
    "operator.getitem(H, 0)",
    "H.__getitem__(0)",
    "operator.itemgetter(0)(H)",
    "(lambda key: H[key])(0)",
    "copy.copy(H)[0]",
]
_ITEM_STORES = ["H[0] = V", "operator.setitem(H, 0, V)", "H[0] += V - H[0]"]
_SEQUENCE_READS = [*_ITEM_READS, "sum(H)", "next(iter(H))", "[*H][0]"]
PLACES = [
    (
        "H = 0",
        ["H", "globals()['H']", "eval('H')", "(lambda: H)()", "sys.modules[__name__].H"],
        ["global H; H = V", "globals()['H'] = V", "sys.modules[__name__].H = V"],
    ),
    (
        "H = closure()",
        ["H[0]()", "H[0].__closure__[0].cell_contents"],
        ["H[1](V)", "H[0].__closure__[0].cell_contents = V"],
    ),
    (
        "H = Plain(); H.k = 0",
        [*_ATTRIBUTE_READS, *_DICT_READS, *_COPIES, "object.__getattribute__(H, 'k')"],
        _OBJECT_STORES,
    ),
    (
        "H = type('Slotted', (), {'__slots__': ('k',)})(); H.k = 0",
        [*_ATTRIBUTE_READS, *_COPIES, "type(H).k.__get__(H)"],
        [*_ATTRIBUTE_STORES, "type(H).k.__set__(H, V)"],
    ),
    (
        "H = dataclasses.make_dataclass('Record', ['k'])(0)",
        [*_ATTRIBUTE_READS, "dataclasses.astuple(H)[0]", "dataclasses.replace(H).k"],
        [*_OBJECT_STORES, "H.__init__(V)"],
    ),
    (
        "H = types.SimpleNamespace(k=0)",
        [*_ATTRIBUTE_READS, *_DICT_READS, *_COPIES, "int(repr(H)[12:-1])"],
        [*_OBJECT_STORES, "H.__init__(k=V)"],
    ),
    ("H = threading.local(); H.k = 0", [*_ATTRIBUTE_READS, *_DICT_READS], _ATTRIBUTE_STORES),
    ("H = types.ModuleType('H'); H.k = 0", [*_ATTRIBUTE_READS, *_DICT_READS], _OBJECT_STORES),
    ("H = lambda: 0; H.k = 0", [*_ATTRIBUTE_READS, *_DICT_READS], _OBJECT_STORES),
    ("H = functools.partial(int); H.k = 0", _ATTRIBUTE_READS, _ATTRIBUTE_STORES),
    ("H = functools.cache(abs); H.k = 0", _ATTRIBUTE_READS, _ATTRIBUTE_STORES),
    ("H = allocator.graphed(int); H.k = 0", _ATTRIBUTE_READS, _ATTRIBUTE_STORES),
    ("H = allocator.eager(int); H.k = 0", _ATTRIBUTE_READS, _ATTRIBUTE_STORES),
    ("H = type('Number', (int,), {})(); H.k = 0", _ATTRIBUTE_READS, _OBJECT_STORES),
    ("H = type('Items', (list,), {})(); H.k = 0", _ATTRIBUTE_READS, _OBJECT_STORES),
    ("H = collections.OrderedDict(); H.k = 0", _ATTRIBUTE_READS, _ATTRIBUTE_STORES),
    ("H = enum.Enum('Mode', 'A').A; H.k = 0", _ATTRIBUTE_READS, _ATTRIBUTE_STORES),
    ("H = ValueError(); H.k = 0", _ATTRIBUTE_READS, _ATTRIBUTE_STORES),
    (
        "H = type('Settings', (), {'k': 0})",
        [*_ATTRIBUTE_READS, *_DICT_READS, "H().k", "type('Derived', (H,), {}).k"],
        [*_ATTRIBUTE_STORES, "type.__setattr__(H, 'k', V)"],
    ),
    (
        "H = type('Derived', (type('Base', (), {'k': 0}),), {})()",
        [*_ATTRIBUTE_READS, "type(H).k", "super(type(H), H).k", "H.__class__.__base__.k"],
        ["type(H).__base__.k = V", "type(H).__mro__[1].k = V"],
    ),
    ("H = Plain(); H.me = H; H.k = 0", ["H.me.me.k", "weakref.ref(H.me)().k"], ["H.me.k = V"]),
    (
        "H = [0]",
        [*_SEQUENCE_READS, "H[:][0]"],
        [*_ITEM_STORES, "H[:] = [V]", "H.pop(); H.append(V)"],
    ),
    ("H = collections.deque([0], 1)", _SEQUENCE_READS, [*_ITEM_STORES, "H.append(V)"]),
    ("H = bytearray(1)", _SEQUENCE_READS, _ITEM_STORES),
    ("H = np.zeros(1, int)", [*_SEQUENCE_READS, "H.item()"], [*_ITEM_STORES, "H.fill(V)"]),
    ("H = np.zeros(4, int)[1::2]", ["H[0]", "H.base[1]"], ["H[0] = V", "H.base[1] = V"]),
    ("H = np.zeros(1, [('k', int)])[0]", ["H['k']"], ["H['k'] = V"]),
    (
        "H = {0: 0}",
        [*_ITEM_READS, "H.get(0)", "sum(H.values())", "{**H}[0]"],
        [*_ITEM_STORES, "H.update({0: V})"],
    ),
    ("H = collections.defaultdict(int)", ["H[0]", "H.get(0, 0)"], _ITEM_STORES),
    ("H = collections.Counter()", ["H[0]", "H.total()"], _ITEM_STORES),
    ("H = collections.ChainMap({}, {0: 0})", ["H[0]"], [*_ITEM_STORES, "H.maps[1][0] = V"]),
    ("H = {0}", ["sum(H)", "max(H)"], ["H.clear(); H.add(V)"]),
    ("H = ([0],)", ["H[0][0]", "sum(*H)"], ["H[0][0] = V"]),
    ("H = lambda k=0: k", ["H()", "H.__defaults__[0]"], ["H.__defaults__ = (V,)"]),
    ("H = lambda: 0", ["H()"], ["H.__code__ = eval(f'lambda: {V}').__code__"]),
    (
        "H = functools.partial(lambda k: k, k=0)",
        ["H()", "H.keywords['k']"],
        ["H.keywords['k'] = V"],
    ),
    ("H = functools.lru_cache(lambda: [0])", ["H()[0]"], ["H()[0] = V"]),
    (
        "H = type('Sized', (), {'__len__': lambda _: 0})()",
        ["len(H)", "H.__len__()"],
        ["type(H).__len__ = lambda _, n=V: n"],
    ),
    ("H = contextvars.ContextVar('H', default=0)", ["H.get()"], ["H.set(V)"]),
    ("os.environ['H'] = '0'", ["int(os.getenv('H'))"], ["os.environ['H'] = str(V)"]),
]


# For each kind of counter or log: how to make it, read it, store V in it, and add to it.
_ADDITIONS = [
    "H.k += 1",
    "H.k -= 1; H.k += len('ab')",
    "H.k += 0",
    "H.k += 1 if H else 2",
    "H.k += 1; H.k -= 1",
]
ADDED_TO = [
    *[(*place, _ADDITIONS) for place in PLACES if "H.k" in place[1] and "H.k = V" in place[2]],
    (*PLACES[0], ["global H; H += 1", "sys.modules[__name__].H += 2"]),
    (*PLACES[1], ["H[2]()"]),
    ("H = {0: 0}", ["H[0]", "H.get(0)", "sum(H.values())"], _ITEM_STORES, ["H[0] += 1"]),
    ("H = [0]", ["sum(H)", "len(H)", "H[-1]"], ["H[:] = [V]", "H.append(V)"], ["H.append(1)"]),
    (
        "H = Plain(); H.d = {'k': [0]}",
        ["len(H.d['k'])", "len(*H.d.values())", "len(copy.deepcopy(H).d['k'])"],
        ["H.d['k'] = [V]", "H.d = {'k': [V, V]}"],
        ["H.d['k'].append(1)"],
    ),
    (
        "H = type('Default', (), {'k': 0})()",
        ["H.k", "type(H).k", "vars(H).get('k', 7)"],
        ["H.k = V", "vars(H).clear()", "type(H).k = V"],
        ["H.k += 1", "type(H).k += 1", "type(H)().k += 1"],
    ),
]


def generate(rng):
    """A module with `f(x)`, `change(n)` and `state()`."""
    adds = rng.random() < 0.4
    places = rng.choices(ADDED_TO if adds else PLACES, k=rng.randint(1, 3))
    lines = [PRELUDE]

    def define(number, name, parameter, body):
        body = body.replace("H", f"H{number}").replace("(V", "(v").replace(" V", " v")
        lines.append(f"def {name}{number}({parameter}):\n    {body.replace('{V}', '{v}')}")

    for number, (make, reads, stores, *additions) in enumerate(places):
        for name in ("bump", "raise_") if adds else ():
            define(number, name, "", rng.choice(*additions))
        lines.append(make.replace("H", f"H{number}"))
        define(number, "get", "", f"return int({rng.choice(reads)})")
        define(number, "peek", "", f"return int({reads[0]})")
        for name in ("put", "reset"):
            define(number, name, "v", rng.choice(stores).replace("=V", "= V").replace("[V", "[ V"))
    steps = []
    for _ in range(rng.randint(1, 4)):
        n, other = rng.randrange(len(places)), rng.randrange(len(places))
        choices = [f"x = add(x, get{n}())", f"x = add(x, 1 if get{n}() else get{other}())"] * 5
        choices += [f"put{n}(1)", f"put{n}((get{other}() + 1) % 3)", f"if get{n}(): put{other}(2)"]
        choices += [f"old = get{n}(); put{n}(5); x = add(x, get{n}()); put{n}(old)"]
        choices += ["x = eager(add)(x, 1)", f"x = add(x, eager(lambda: array(get{n}()))())"]
        if adds:
            choices += [f"bump{n}()", f"raise_{n}()"] * 12 + [f"eager(bump{n})()"] * 2
        steps.append(rng.choice(choices))
    lines.append("def f(x):\n" + textwrap.indent("\n".join([*steps, "return add(x, 0)"]), "    "))
    changes = {n: f"reset{rng.randrange(len(places))}({rng.randrange(3)})" for n in range(0, 24, 4)}
    lines.append(f"def change(n):\n    exec({changes!r}.get(n, ''))")
    lines.append(
        f"def state():\n    return {[f'peek{n}()' for n in range(len(places))]}".replace("'", "")
    )
    return "\n".join(lines)


def run(xp, source, wrap, monkeypatch):
    monkeypatch.setitem(sys.modules, "program", program := types.ModuleType("program"))
    given = {"add": xp.add, "array": xp.asarray, "eager": allocator.eager, "allocator": allocator}
    vars(program).update(given)
    exec(source, vars(program))
    function, outcomes = wrap(program.f), []
    for n in range(24):
        program.change(n)
        outcomes.append((xp.asnumpy(function(xp.asarray(float(n)))).item(), program.state()))
    return outcomes, function


@pytest.mark.parametrize("seed", range(8))
def test_results_and_effects_are_the_eager_ones(xp, monkeypatch, seed):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    rng, replayed = random.Random(seed), 0
    plain, fast = contexts(xp, is_plain=True), contexts(xp, is_plain=False)
    plain["graphed"], fast["graphed"] = (lambda f: f), allocator.graphed
    for number in range(40):
        source, context = generate(rng), "graphed" if number % 2 else rng.choice([*plain])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            found, function = run(xp, source, fast[context], monkeypatch)
        assert found == run(xp, source, plain[context], monkeypatch)[0], f"{context}\n{source}"
        replayed += context == "graphed" and function.stats().replays > 0
        allocator.teardown()
    assert replayed >= 5
