"""Whatever a function reads or changes in Python, it gives the eager results and effects."""

import contextlib
import functools
import gc
import importlib
import io
import os
import re
import sys
import threading
import types
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import allocator
from allocator import cond, eager, graphed, pure, scan, while_loop
from allocator.functions.capture import first_runs
from allocator.functions.python import trust
from tests.rigs import run_python

pytestmark = pytest.mark.growth("chunks")

_, *_SECTIONS = re.split(
    r"^## (\w+): (\w+)\n", Path(__file__).with_name("python_state.txt").read_text(), flags=re.M
)
PROGRAMS = dict(zip(_SECTIONS[1::3], _SECTIONS[2::3], strict=True))
VERDICTS = dict(zip(_SECTIONS[1::3], _SECTIONS[::3], strict=True))
CALLS = 40


@pytest.fixture
def site_packages(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "mysolver.py").write_text("DT = 1.0\ndef step(x):\n    return multiply(x, DT)\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield folder
    sys.modules.pop("mysolver", None)


def outcomes(xp, source, wrap, calls=CALLS):
    """What each call returned, printed and left behind; the function; and the warnings."""

    def value(array):
        return xp.asnumpy(array).item()

    sys.modules.pop("mysolver", None)
    importlib.import_module("mysolver").multiply = xp.multiply
    names = {"add": xp.add, "multiply": xp.multiply, "array": xp.asarray, "value": value}
    exec(source, names := {"__name__": "program", "eager": eager, **names})
    function, found = wrap(names["f"]), []
    with warnings.catch_warnings(record=True) as caught, np.errstate():
        warnings.simplefilter("always")
        for n in range(calls):
            names.get("change", int)(n)
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                try:
                    result = value(function(xp.asarray(1.0 + n)))
                except ZeroDivisionError:
                    result = None
            found.append((result, printed.getvalue(), names.get("state", int)()))
    ours = [str(each.message) for each in caught if each.category is RuntimeWarning]
    return [*found, len(caught) - len(ours)], function, ours


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_graphed_function(xp, site_packages, name):
    found, fast, warned = outcomes(xp, PROGRAMS[name], graphed)
    assert found == outcomes(xp, PROGRAMS[name], lambda f: f)[0]
    assert not [each for each in fast.stats().eager_reasons if "could not be watched" in each]
    if VERDICTS[name] == "replays":
        assert (warned, fast.stats().replays >= 21) == ([], True), fast.stats()
    else:
        assert len(warned) == 1, fast.stats()


def python_scan(body, carry, length):
    for _ in range(length):
        carry, _ = body(carry, None)
    return carry, None


def contexts(xp, is_plain):
    """Ways to run a function `f` by `graphed` and the loops, or in the same way by plain Python."""

    def python_cond(pred, true_fn, false_fn, x):
        return (true_fn if xp.asnumpy(pred) else false_fn)(x)

    def python_while(test, body, state):
        while xp.asnumpy(test(state)):
            state = body(state)
        return state

    wrap, loop, branch, repeat = graphed, scan, cond, while_loop
    if is_plain:
        wrap, loop, branch, repeat = (lambda f: f), python_scan, python_cond, python_while

    def sometimes(f, x):
        return branch(xp.equal(xp.remainder(x, 3), 0), f, lambda x: xp.negative(x), x)

    def a_few_times(f, x):
        def step(state):
            return xp.subtract(state[0], 1), f(state[1])

        return repeat(lambda state: xp.greater(state[0], 0), step, (xp.remainder(x, 3), x))[1]

    return {
        "after a cut": lambda f: wrap(lambda x: f(eager(xp.add)(x, 0))),
        "as an argument": lambda f: functools.partial(wrap(lambda g, x: g(x)), f),
        "scan": lambda f: lambda x: loop(lambda c, _: (f(c), None), x, length=3)[0],
        "cond": lambda f: lambda x: sometimes(f, x),
        "while_loop": lambda f: lambda x: a_few_times(f, x),
        "cond in graphed": lambda f: wrap(lambda x: sometimes(f, x)),
        "while_loop in graphed": lambda f: wrap(lambda x: a_few_times(f, x)),
    }


@pytest.mark.parametrize("context", contexts(None, is_plain=True))
def test_the_loops_and_other_contexts(xp, site_packages, context):
    for name, source in PROGRAMS.items():
        if name == "worker_thread" or (name == "write_only_attribute" and context != "scan"):
            continue  # Each needs exactly one call of its function for each change.
        expected = outcomes(xp, source, contexts(xp, is_plain=True)[context], calls=24)[0]
        found, _, warned = outcomes(xp, source, contexts(xp, is_plain=False)[context], calls=24)
        assert (name, found, warned[1:]) == (name, expected, [])
        allocator.teardown()


def test_a_refusal_names_the_line_in_a_library_and_the_users_line(xp, site_packages):
    (site_packages / "mysolver.py").write_text("import time\ndef step():\n    time.time()\n")
    mysolver = importlib.import_module("mysolver")
    fast, line = graphed(lambda: mysolver.step()), sys._getframe().f_lineno
    trail = rf"time\.time.*mysolver\.py:3 in step \(called from .*test_watch\.py:{line} "
    with pytest.warns(RuntimeWarning, match=trail):
        [fast() for _ in range(4)]


def test_so_does_an_error(xp, site_packages):
    (site_packages / "mysolver.py").write_text("def step(t):\n    return t > 1 or None\n")
    mysolver = importlib.import_module("mysolver")
    fast, line = graphed(lambda t: mysolver.step(t), dynamic="t"), sys._getframe().f_lineno
    fast(1.0)
    with pytest.raises(RuntimeError, match=rf"mysolver\.py:2 in step \(called from .*py:{line} "):
        fast(2.0)


def test_it_replays_once_the_cause_has_gone(xp, capsys):
    def step(x):
        if is_verbose:
            print("step")
        return xp.add(x, 1)

    fast, x, is_verbose = graphed(step), xp.asarray(0), True
    with pytest.warns(RuntimeWarning, match="it uses print"):
        [fast(x) for _ in range(50)]
    is_verbose = False
    assert [xp.asnumpy(fast(x)) for _ in range(30)] == [1] * 30
    assert (capsys.readouterr().out.count("step"), fast.stats().replays >= 20) == (50, True)


def test_a_function_that_has_fallen_back_is_seldom_watched(xp):
    fast, log = graphed(lambda: log.insert(0, 1)), []
    with pytest.warns(RuntimeWarning, match="it changes log"):
        [fast() for _ in range(5000)]
    reasons = fast.stats().eager_reasons
    assert sum(count for why, count in reasons.items() if why.startswith("warm-up")) <= 6
    assert len(log) == fast.stats().calls == 5000


def test_the_type_of_a_dynamic_scalar_is_its_own(xp):
    scales = {int: 1, float: 10}
    fast = graphed(lambda x, t: xp.add(x, t * scales.get(type(t), 0)), dynamic="t")
    results = [xp.asnumpy(fast(xp.asarray(0.0), t)) for t in (1, 2, 3, 1.0, 2.0, 3.0)]
    assert (results, fast.stats().replays) == ([1, 2, 3, 10, 20, 30], 2)


def test_a_dynamic_bool_that_is_tested_by_identity(xp):
    fast = graphed(lambda x, n: xp.add(x, 1 if (n < 3) is True else 2), dynamic="n")
    with pytest.warns(RuntimeWarning, match="by `is`, at .*test_watch"):
        assert [xp.asnumpy(fast(xp.asarray(0), n)) for n in range(5)] == [1, 1, 1, 2, 2]


@pytest.mark.parametrize(
    "measure",
    [
        lambda x, whole: x.data.ptr - whole.data.ptr,
        lambda x, whole: int(getattr(x, "data")) - int(whole.data),  # noqa: B009
        lambda x, whole: x.base.size + int(x.base is whole),
    ],
)
@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_a_function_that_asks_where_its_argument_lies(xp, measure):
    whole = xp.asarray(np.zeros(4096))
    fast = graphed(lambda x: xp.add(x, measure(x, whole)))
    for start in [0] * 4 + [*range(0, 2048, 256)] * 2:
        x = whole[start : start + 1]
        assert xp.asnumpy(fast(x)).item() == measure(x, whole)


def test_a_pointer_that_goes_straight_to_a_launcher_moves(rig, xp, cp):
    def step(x):
        y = cp.ndarray(x.shape, x.dtype)
        launch(y.data.ptr, x.data.ptr, x.nbytes, 1)
        return y

    launch, fast = pure(rig.add), graphed(step)
    inputs = [xp.asarray(np.full(64, n, "B")) for n in range(9)]
    assert [xp.asnumpy(fast(x)).max() for x in inputs] == [*range(1, 10)]
    assert fast.stats().replays == 7


@pytest.mark.parametrize("takes", ["array", "pointer"])
def test_a_launcher_that_uses_another_stream_raises(rig, xp, takes):
    launch = pure(lambda x: getattr(getattr(x, "data", None), "ptr", x))
    fast = graphed(lambda x: launch(x) if takes == "array" else launch(x.data.ptr))
    fast(x := xp.asarray(np.zeros(4)))
    with pytest.raises(RuntimeError, match=r"test_watch\.py:\d+ .* queues no work on the current"):
        fast(x)
    with pytest.raises(TypeError, match="pure needs a function"):
        pure(None)


def test_a_buffer_that_an_eager_call_hands_out_only_later_raises(xp):
    fast, results = graphed(lambda: xp.add(eager(next)(source), 1)), [xp.asarray(7)]
    source = (results[0] if n == 3 else xp.asarray(n) for n in range(4))
    assert [xp.asnumpy(fast()) for _ in range(3)] == [1, 2, 3]
    with pytest.raises(RuntimeError, match="other owners"):
        fast()


def test_an_eager_call_may_read_a_result_that_was_not_to_be_copied(xp):
    def step(x):
        y = xp.add(x, 1)
        eager(lambda: seen.append(xp.asnumpy(last).item()))()
        return y

    fast, last, seen = graphed(step, copy_results=False), xp.asarray(0), []
    for n in range(6):
        last = fast(xp.asarray(n))
    assert seen == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("wrap", [lambda f: f, graphed], ids=["alone", "graphed"])
@pytest.mark.parametrize(
    "effect",
    [
        "print('taken')",
        "log.append(1)",
        "held.k = 1",
        "global k; k = 1",
        "host[0] = 1",
        "next(numbers)",
        "members.add(1)",
        "Settings.k = 1",
        "raise ValueError",
    ],
)
def test_a_branch_that_is_not_taken_has_no_effect_in_python(xp, capsys, wrap, effect):
    names = {"log": [], "held": types.SimpleNamespace(k=0), "k": 0, "host": np.zeros(1)}
    names |= {"numbers": iter(range(9)), "members": set(), "Settings": type("Settings", (), {})}
    exec(f"def branch(x):\n    {effect}\n    return x", names)
    never, negative = xp.asarray(False), xp.negative
    run = wrap(lambda x: cond(never, names["branch"], negative, x))
    with pytest.warns(RuntimeWarning, match="<string>:2"):
        assert [xp.asnumpy(run(xp.asarray(n))) for n in range(5)] == [0, -1, -2, -3, -4]
    assert (names["log"], names["held"].k, names["k"], names["host"][0]) == ([], 0, 0, 0)
    assert (next(names["numbers"]), names["members"], capsys.readouterr().out) == (0, set(), "")
    assert not hasattr(names["Settings"], "k")


@pytest.mark.parametrize("wrap", [lambda f: f, graphed], ids=["alone", "graphed"])
@pytest.mark.parametrize("kind", ["lru_cache", "cached_property", "dict"])
@pytest.mark.filterwarnings("ignore:.*(host tests|runs eagerly)")
def test_a_branch_that_is_not_taken_fills_no_cache(xp, wrap, kind):
    def make(*_):
        return xp.add(one, 1)

    def branch(x):
        if kind == "dict" and not table:
            table[0] = make()
        found = cached() if kind == "lru_cache" else table[0] if kind == "dict" else held.two
        return xp.add(x, found)

    one, table, cached = xp.asarray(1), {}, functools.lru_cache(make)
    held = type("Held", (), {"two": functools.cached_property(make)})()
    run = wrap(lambda flag, x: cond(flag, branch, lambda x: x, x))
    flags = [False] * 4 + [True] * 4
    assert [xp.asnumpy(run(xp.asarray(flag), one)) for flag in flags] == [1] * 4 + [3] * 4


def test_a_pandas_argument(xp):
    frame = pytest.importorskip("pandas").DataFrame({"k": [0.0]})
    fast = graphed(lambda x, frame: xp.add(x, float(frame["k"].iloc[0])))
    with pytest.warns(RuntimeWarning, match="runs eagerly"):  # noqa: PT031
        for frame.loc[0, "k"] in (0.0, 0.0, 0.0, 1.0, 1.0):
            assert xp.asnumpy(fast(xp.asarray(0.0), frame)) == frame["k"][0]


def test_threads_watch_one_class_at_once(xp):
    class Model:
        def step(self, x):
            return xp.add(x, self.k)

    def work(number):
        fast, model = graphed(Model.step), Model()
        for model.k in [number] * 4 + [number + 1] * 4:
            results.append(xp.asnumpy(fast(model, xp.asarray(0))) == model.k)

    results, interval = [], sys.getswitchinterval()
    threads = [threading.Thread(target=work, args=(n,)) for n in range(6)]
    sys.setswitchinterval(1e-5)
    try:
        [each.start() for each in threads], [each.join() for each in threads]
    finally:
        sys.setswitchinterval(interval)
    assert results == [True] * 48


def test_code_that_the_interpreter_has_specialised_is_seen(xp):
    class Model:
        scale = 1

        def factor(self):
            return self.k * Model.scale * settings.k * module.k

    model, settings, module = Model(), types.SimpleNamespace(k=1), types.ModuleType("module")
    model.k = module.k = 1
    fast, x = graphed(lambda x: xp.multiply(x, model.factor())), xp.asarray(1)
    for holder, name in [(model, "k"), (Model, "scale"), (settings, "k"), (module, "k")]:
        [model.factor() for _ in range(5000)]
        for value in (1, 1, 1, 2, 2, 2):
            setattr(holder, name, value)
            assert xp.asnumpy(fast(x)) == model.factor()


_BESIDE = """
import sys, warnings, cupy, allocator
from tests.arrays import arrays_for
from tests.rigs import HostRig

(rig := HostRig()).current_pool()
xp, k = arrays_for(rig, cupy), 1

@allocator.graphed
def fast(x):
    y = xp.add(x, k)
    return y

def run():
    global k
    for k in (1, 1, 1, 2, 2, 2):
        assert xp.asnumpy(fast(xp.asarray(0))) == k
"""


def test_it_works_beside_coverage_which_sees_the_function(tmp_path):
    pytest.importorskip("coverage")
    (program := tmp_path / "program.py").write_text(_BESIDE)
    source = f"""
        import coverage, runpy
        measure = coverage.Coverage(data_file=None, include=[{str(program)!r}])
        measure.start()
        (names := runpy.run_path({str(program)!r}))["run"]()
        measure.stop()
        print(names["fast"].stats().replays, measure.analysis({str(program)!r})[2])
    """
    assert run_python(source) == "2 []\n"


def test_it_works_beside_an_audit_hook():
    source = _BESIDE + "sys.addaudithook(lambda *_: None)\nrun()\nprint(fast.stats().replays)"
    assert run_python(source) == "2\n"


@pytest.mark.parametrize(
    "commands",
    [
        ["break 11", "continue", "next", "p y.shape", *["continue"] * 9],
        ["break 11", "continue", "clear 1", "continue"],
        ["break 11", "continue", "clear 1", "p [run() for _ in 'a']", "continue"],
    ],
    ids=["stepping", "leaving", "calling from the prompt"],
)
def test_it_works_beside_pdb(tmp_path, commands):
    (program := tmp_path / "program.py").write_text(_BESIDE + "\nrun()\nrun()\nprint('right')\n")
    source = f"""
        import io, pdb, warnings
        warnings.filterwarnings("ignore", ".*debugger")
        typed, shown = io.StringIO("\\n".join({commands!r}) + "\\n"), io.StringIO()
        code = compile(open({str(program)!r}).read(), {str(program)!r}, "exec")
        pdb.Pdb(stdin=typed, stdout=shown, nosigint=True).run(code, {{"__name__": "program"}})
        print("y = xp.add(x, k)" in shown.getvalue(), "Error" in shown.getvalue())
    """
    assert run_python(source) == "right\nTrue False\n"


def test_the_table_covers_this_version_of_cupy_and_numpy(cp):
    import cupyx

    def is_trusted(function):
        return bool(trust.verdict_on(trust.dotted_name(function)))

    refused = [cp.load, cp.save, cp.loadtxt, cp.fromfile, cp.random.rand, cp.random.seed]
    refused += [cp.random.default_rng, cp.random.RandomState, cp.cuda.runtime.memcpy, cupyx.seterr]
    refused += [cp.cuda.driver.ctxGetCurrent, cp.get_default_memory_pool, cp.cuda.set_allocator]
    refused += [np.load, np.savez, np.genfromtxt, np.fromfile, np.random.default_rng, np.seterr]
    assert [each for each in refused if is_trusted(each)] == []
    trusted = [cp.sum, cp.add, cp.RawKernel, cp.cuda.Device, cp.cuda.get_current_stream, np.prod]
    assert [each for each in trusted if not is_trusted(each)] == []


def test_a_garbage_collection_during_the_function_is_not_its_doing(xp, monkeypatch):
    monkeypatch.setattr(first_runs, "_YOUNG_OBJECTS", 700)

    class Noisy:
        def __del__(self):
            print("collected")

    def step(x):
        for _ in range(2000):
            (cycle := []).append(cycle)
        return xp.add(x, 1)

    def litter(*_):
        noisy = Noisy()
        noisy.cycle = noisy

    fast = graphed(step)
    gc.callbacks.append(litter)
    try:
        assert [xp.asnumpy(fast(xp.asarray(n))) for n in range(4)] == [1, 2, 3, 4]
    finally:
        gc.callbacks.remove(litter)
    assert fast.stats().replays == 2


@pytest.mark.parametrize("threshold", [0, 123, 10**6])
@pytest.mark.parametrize("changes_it", [False, True])
def test_the_collectors_threshold_stays_the_programs(xp, threshold, changes_it):
    def step(x):
        if changes_it:
            gc.set_threshold(threshold + 1)
        return xp.add(x, 1)

    fast, before = graphed(step), gc.get_threshold()
    try:
        for _ in range(2):
            gc.set_threshold(threshold)
            fast(xp.asarray(1))
            assert gc.get_threshold() == (threshold + changes_it, *before[1:])
    finally:
        gc.set_threshold(*before)
