"""Objects, globals and changing scalars that pass through loops and branches are never stale."""

import dataclasses
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import allocator
from allocator import eager, graphed

pytestmark = pytest.mark.growth("chunks")

SOURCES = """
loop(lambda s,o: less(s,20), lambda s,o: add(add(s,o.w),o.k), x, invariants=[o])
loop(lambda s: less(s,20), lambda s: add(add(s,o.inner.w),o.k), x)
loop(lambda s: less(s,20), partial(step, o), x)
loop(lambda s: less(s.w,20), lambda s: S(add(s.w,t)), o.inner).w
loop(lambda s: less(s[0].w,20), lambda s: [S(add(s[0].w,o.w))], [o.inner])[0].w
loop(lambda s: less(s.w,20), lambda s: o.inner, S(x), max_steps=2).w
loop(lambda s: less(s.w,20), lambda s: replace(s, w=add(s.w,s.k), k=add(s.k,0)), o).w
loop(lambda s: less(s,20), lambda s: add(s,G.w), x)
loop(lambda s: less(s.w,20), lambda s: NS(w=add(s.w,1)), G).w
loop(lambda s: less(s["a"],20), lambda s: {"a": add(s["a"],1)}, D)["a"]
loop(lambda s: less(s,20), lambda s: add(s, xp.asarray(np.array(o.k))), x)
loop(lambda s: less(s,20), lambda s: add(s, t), add(x,t))
cond(less(x,3), lambda o: o.w, lambda o: o.inner.w, o)
cond(less(x,3), lambda: o.inner, lambda: S(x)).w
cond(less(x,3), lambda: G, lambda: NS(w=x)).w
cond(less(x,3), lambda t: add(x,t), lambda t: xp.multiply(x,t*2), t)
cond(less(x,3), lambda d: add(d["a"],1), lambda d: d["a"], D)
cond(less(x,3), lambda: eager(lambda: o.inner)(), lambda: S(x)).w
loop(lambda s: less(s.w,20), lambda s: S(eager(add)(s.w,t)), o.inner).w
loop(lambda s,o: less(s,20), lambda s,o: eager(lambda: add(s,o.w))(), x, invariants=[o])
scan(lambda c,_: (NS(w=add(c.w,t)),None), G, length=3)[0].w
scan(lambda c,_,o: (add(c,o.inner.w),None), x, length=3, invariants=[o])[0]
scan(lambda c,_: (cond(less(c.w,4), lambda: o.inner, lambda: c),None), S(x), length=4)[0].w
inner(o, t)
loop(lambda s: less(s,20), lambda s: add(s, inner(o, t)), x)
"""


@dataclasses.dataclass
class Outer:
    w: object
    k: float
    inner: object


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    w: object


def plain_loop(xp, test, body, state, max_steps=None, invariants=()):
    steps = 0
    while steps != max_steps and xp.asnumpy(test(state, *invariants)):
        state, steps = body(state, *invariants), steps + 1
    return state


def plain_cond(xp, pred, true_fn, false_fn, *operands):
    return (true_fn if xp.asnumpy(pred) else false_fn)(*operands)


def plain_scan(body, carry, length, invariants=()):
    for _ in range(length):
        carry, _ = body(carry, None, *invariants)
    return carry, None


@pytest.mark.filterwarnings("ignore:.*(runs eagerly|is thrashing):RuntimeWarning")
@pytest.mark.parametrize("period", [1, 4])
@pytest.mark.parametrize("dynamic", [None, (), "t"], ids=["alone", "graphed", "dynamic"])
@pytest.mark.parametrize("source", SOURCES.strip().splitlines())
def test_it_gives_what_python_does(xp, source, dynamic, period):
    """The globals G and D are replaced after each `period` calls."""

    def inner(o, t):
        return xp.add(o.inner.w, t)

    def array(value):
        kept.append(xp.asarray(np.array(float(value))))
        return kept[-1]

    names = {"xp": xp, "np": np, "add": xp.add, "less": xp.less, "eager": eager, "partial": partial}
    names |= {"S": Slotted, "NS": SimpleNamespace, "replace": dataclasses.replace}
    names |= {"step": lambda o, state: xp.add(state, o.w), "__name__": "user"}
    ours = names | {"loop": allocator.while_loop, "cond": allocator.cond, "scan": allocator.scan}
    theirs = names | {"loop": partial(plain_loop, xp), "cond": partial(plain_cond, xp)}
    ours["inner"], theirs["inner"], theirs["scan"] = graphed(inner, dynamic="t"), inner, plain_scan
    code, kept = compile(f"lambda x, o, t: {source}", "user.py", "eval"), []
    fast, plain = eval(code, ours), eval(code, theirs)
    fast = fast if dynamic is None else graphed(fast, dynamic=dynamic)
    for n in range(14):
        era = n // period
        for scope in (ours, theirs) if n % period == 0 else ():
            scope["G"], scope["D"] = SimpleNamespace(w=array(era + 2)), {"a": array(era + 0.5)}
        outer = Outer(array(n % 5 + 1), 1.0 + era % 3, Slotted(array(n + 1)))
        arguments = array(n % 6), outer, 1.0 + (n if dynamic else era % 2)
        assert xp.asnumpy(fast(*arguments)) == xp.asnumpy(plain(*arguments))
