"""`explain` lists every blocker of one eager run, and the calls inside that could be graphed."""

import ctypes
import inspect
import time

import numpy as np
import pytest

import allocator
from allocator import eager, explain, graphed

pytestmark = pytest.mark.growth("chunks")


class Operator:
    def __init__(self, xp, depth=4):
        self.xp, self.depth, self.calls = xp, depth, 0

    def __call__(self, x, scale=1.0):
        self.calls += 1
        for _ in range(self.depth):
            x = self.xp.multiply(x, scale)
        return x

    def __matmul__(self, x):
        return self.apply(x)

    def apply(self, x):
        return self(x)


class Timed(Operator):
    def apply(self, x):
        time.time()
        return self(x)


class Solver:
    def __init__(self, xp):
        self.xp, self.x, self.t, self.cost = xp, xp.asarray([1.0]), 0.0, []
        self.A, self.B, self.small = Operator(xp, 8), Timed(xp), Operator(xp, 1)

    def step(self):
        self.x = self.B @ self.small(self.A(self.A(self.x)))
        self.cost.append(self.xp.asnumpy(self.x))
        self.t += 0.5  # state
        print(end="")  # first
        print(end="")  # second
        return self.x


def line_of(function, mark):
    lines, first = inspect.getsourcelines(function)
    return f":{first + next(n for n, line in enumerate(lines) if mark in line)} in "


def test_every_blocker_is_listed_with_its_line_and_remedy(xp, cp):
    report = explain((solver := Solver(xp)).step)
    assert (report.result is solver.x, solver.t, solver.A.calls) == (True, 0.5, 2)
    expected = [
        ("unknown compiled code", line_of(Timed.apply, "time()"), "eager"),
        ("read by the host", " in step" if xp is cp else " in asnumpy", "eager"),
        ("unknown compiled code", line_of(Solver.step, "# first"), "eager"),
        ("unknown compiled code", line_of(Solver.step, "# second"), "eager"),
        ("changing state", line_of(Solver.step, "# state"), 'dynamic="self.t"'),
    ]
    for found, (kind, line, remedy) in zip(report.blockers, expected, strict=True):
        assert (found.kind, line in found.where, remedy in found.remedy) == (kind, True, True)


def test_the_largest_calls_are_named_and_do_replay(xp):
    calls = explain((solver := Solver(xp)).step).calls
    assert calls == [("self.A", 2, 16, ("scale",)), ("self.B", 1, 4, ("scale",))]
    solver.A = graphed(solver.A)
    solver.step(), solver.step()
    assert solver.A.stats().replays == 2


def test_an_operator_is_named_by_the_method_that_it_calls(xp):
    def step(op, helper, x):
        return xp.asnumpy(helper(op @ x))

    def twice(x):
        return xp.add(xp.add(xp.add(x, 1), 1), 1)

    calls = explain(step, Operator(xp), twice, x=xp.asarray([1.0])).calls
    assert [each.expression for each in calls] == ["op.apply", "helper"]


def test_what_is_replayed_is_no_blocker(xp):
    def step(solver, fn):
        solver.t += 0.5
        solver.x = fn(solver.A(solver.x))
        eager(lambda: print(xp.asnumpy(solver.x)))()
        solver.cost.append(solver.x)
        return allocator.cond(xp.greater(solver.x, 0), fn, fn, solver.x)

    fast, inner = graphed(step, dynamic="solver.t"), graphed(lambda x: xp.add(x, 1))
    report = explain(fast, Solver(xp), inner)
    assert (report.blockers, report.calls, fast.stats().calls) == ([], [], 0)
    assert "Nothing in this run keeps" in str(report)


def test_changes_to_outer_state_block_the_calls_that_make_them(xp):
    def remember(x):
        seen[len(seen)] = 1
        return op(x)

    seen, op, absolute = {}, Operator(xp), ctypes.CDLL(None).abs
    report = explain(lambda x: (remember(x), absolute(1)), xp.asarray([1.0]))
    assert [each.kind for each in report.blockers] == ["unknown compiled code", "changing state"]
    assert [each.expression for each in report.calls] == ["op"]


def test_it_prints_as_a_table_and_users_text_stays_text(xp):
    table = {"<b>": time.time}
    report = explain(lambda op, x: (op(x), table["<b>"]()), Operator(xp), xp.asarray([1.0]))
    heading, row, _, second_heading, call = str(report).splitlines()
    assert (heading.index("Kind"), row[:16]) == (row.index("unknown"), "test_explain.py:")
    assert (second_heading[:16], call.split()) == ("Could be graphed", ["op", "1", "4", "scale"])
    assert "&lt;b&gt;" in report._repr_html_()
    assert "<b>" not in report._repr_html_()


def test_errors(xp, cp):
    with pytest.raises(TypeError, match="explain needs a function, got 3"):
        explain(3)
    with pytest.raises(ZeroDivisionError):
        explain(lambda: 1 / 0)
    assert "get" not in vars(cp.ndarray)
    with pytest.raises(RuntimeError, match="inside a capture"), allocator.capture():
        explain(int)


def test_each_refusal_points_to_it(xp):
    fast, x = graphed(lambda: time.time()), xp.asarray([1.0])
    with pytest.warns(RuntimeWarning, match=r"allocator\.explain"):
        [fast() for _ in range(3)]
    (fast := graphed(lambda: xp.asnumpy(x)))()
    with pytest.raises(RuntimeError, match=r"allocator\.explain"):
        fast()


READS = "float(x[0]); x.sum().item(); x.get(); x[0] and 1; x.tolist(); cp.asnumpy(x); f'{x}'"
SHAPES = "x[x > 2]; cp.nonzero(x); x.nonzero(); cp.unique(x); cp.where(x > 1); cp.argwhere(x)"
FINE = "cp.linalg.svd(a); cp.linalg.solve(a, x); a @ a; cp.fft.fft(x); cp.array([1.0]); cp.sort(x)"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source", "kinds"),
    [
        *[(each, {"read by the host"}) for each in READS.split("; ")],
        ("cp.cuda.get_current_stream().synchronize()", {"read by the host"}),
        *[(each, {"shape that depends on data"}) for each in SHAPES.split("; ")],
        ("cp.random.rand(3)", {"unknown compiled code"}),
        *[(each, set()) for each in FINE.split("; ")],
    ],
)
def test_cupys_operations(cp, source, kinds):
    allocator.install()
    function, x = eval(f"lambda x, a: {source}", {"cp": cp}), cp.asarray(np.arange(8.0))
    assert {each.kind for each in explain(function, x, cp.eye(8)).blockers} == kinds


@pytest.mark.gpu
def test_a_routine_that_no_capture_allows(cp):
    from cupyx.scipy import sparse

    allocator.install()
    matrix = sparse.csr_matrix(cp.eye(8))
    assert "cusparse" in str(explain(lambda: matrix @ matrix))
