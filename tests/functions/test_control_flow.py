"""`while_loop` and `cond` against the same code with Python's `while` and `if`."""

import gc
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import allocator
from allocator import cond, eager, graphed, scan, while_loop
from tests.arrays import counted
from tests.rigs import MiB

pytestmark = pytest.mark.growth("chunks")


def doubling(xp, x, limit, **options):
    """Double x until its sum reaches the limit. Also gives the number of steps."""
    return while_loop(
        lambda s: xp.less(xp.sum(s[0]), limit),
        lambda s: (xp.multiply(s[0], 2), xp.add(s[1], 1)),
        (x, 0),
        **options,
    )


def expected_doubling(x, limit, max_steps=None):
    steps = 0
    while steps != max_steps and x.sum() < limit:
        x, steps = x * 2, steps + 1
    return x, steps


def assert_same(xp, found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_array_equal(xp.asnumpy(ours), theirs)


def without_nodes(rig, monkeypatch):
    conditionals = allocator.runtime.runtime_of(rig.pools[0]).backend.captures.conditionals
    monkeypatch.setattr(type(conditionals), "are_supported", lambda _: False)


@pytest.mark.parametrize("wrap", [lambda f: f, graphed], ids=["alone", "graphed"])
@pytest.mark.parametrize("max_steps", [None, 0, 1, 2, 5])
@pytest.mark.parametrize("has_nodes", [True, False], ids=["device", "older driver"])
def test_a_loop_runs_as_many_steps_as_the_data_needs(
    rig, xp, wrap, max_steps, has_nodes, monkeypatch
):
    if not has_nodes:
        without_nodes(rig, monkeypatch)
    run = wrap(lambda x: doubling(xp, x, 1000, max_steps=max_steps))
    for start in (2000, 1, 300, 2000, 0.01, 126, 1):
        x = xp.asarray(data := np.full(4, start, "f"))
        assert_same(xp, [*run(x), x], [*expected_doubling(data, 1000, max_steps), data])


@pytest.mark.growth("chunks", "virtual")
def test_a_loop_runs_no_python_and_does_not_wait_once_it_has_a_graph(rig, xp):
    body = counted(lambda x: xp.add(x, 1))

    def run(x, limit):
        return while_loop(lambda x, n: xp.less(x, n), lambda x, n: body(x), x, invariants=[limit])

    zero, limits = xp.asarray(0.0), [xp.asarray(float(n)) for n in (50, 70, 0, 900)]
    run(zero, limits[0]), run(zero, limits[0])
    calls = body.calls
    with rig.without_waiting():
        results = [run(zero, limit) for limit in limits]
    assert_same(xp, results, [50, 70, 0, 900])
    assert calls == body.calls <= 3


def counting_to(xp, max_steps=None):
    """A function that counts up to a limit, and returns how often the body's Python has run."""
    step, zero = counted(lambda x: xp.add(x, 1)), xp.asarray(0.0)

    def run(limit):
        before = step.calls
        found = while_loop(lambda x: xp.less(x, limit), step, zero, max_steps=max_steps)
        assert xp.asnumpy(found) == min(np.ceil(limit), max_steps or np.inf)
        return step.calls - before

    return run


@pytest.mark.parametrize("max_steps", [None, 63, 64, 65, 66, 200])
def test_a_loop_whose_number_keeps_changing_is_captured_only_if_it_is_long(xp, max_steps):
    run = counting_to(xp, max_steps)
    short = [run(4 + n / 1000) for n in range(1, 200)]
    assert short[0] == 2  # The warm-up and the capture.
    assert short.count(5) > 170
    assert max(map(run, range(300, 330))) <= 66


def test_a_loop_whose_number_stops_changing_gets_a_graph_again(xp):
    run = counting_to(xp)
    assert [run(4 + n / 1000) for n in range(1, 80)][-1] == 5
    assert [run(5) for _ in range(200)][-1] == 0


def test_what_inline_functions_close_over_is_followed(xp):
    def run(limit, step):
        return while_loop(lambda x: xp.less(x, limit), lambda x: xp.add(x, step), 0.0)

    for limit, step in [(10, 1), (10, 1), (10, 3), (20, 3), (20, 3), (10, 1)]:
        expected = -(-limit // step) * step
        assert xp.asnumpy(run(limit, xp.asarray(float(step)))) == expected
        assert xp.asnumpy(run(xp.asarray(float(limit)), step)) == expected


LIMIT = 0


def test_a_global_number_is_followed(xp, monkeypatch):
    def below(x):
        return xp.less(x, LIMIT)

    def add(x):
        return xp.add(x, 1)

    for limit in (5, 5, 5, 9, 9, 3):
        monkeypatch.setitem(globals(), "LIMIT", limit)
        assert xp.asnumpy(while_loop(below, add, 0)) == limit


def test_the_state_may_be_nested_swapped_and_updated_in_place(xp):
    State = namedtuple("State", "pair more")

    def body(state):
        (a, b), more = state
        xp.add(more["n"], 1, out=more["n"])
        return State([b, xp.add(a, b)], {"n": more["n"], "flipped": more["flipped"][::-1], 0: None})

    for steps in (10, 7, 0, 12):
        n, flipped = xp.asarray(0), xp.asarray(np.arange(3))
        init = State([0, 1], {"n": n, "flipped": flipped, 0: None})
        last = while_loop(lambda s, m=steps: xp.less(s.more["n"], m), body, init)
        fibonacci = [0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144]
        expected = fibonacci[steps], np.arange(3)[:: (-1) ** steps], 0
        assert_same(xp, (last.pair[0], last.more["flipped"], n), expected)


def collatz(xp, n):
    def body(state):
        n, steps = state
        is_even = xp.equal(xp.remainder(n, 2), 0)
        n = cond(
            is_even, lambda n: xp.floor_divide(n, 2), lambda n: xp.add(xp.multiply(n, 3), 1), n
        )
        return n, xp.add(steps, 1)

    return while_loop(lambda state: xp.greater(state[0], 1), body, (n, 0))[1]


def summed_collatz(xp, last):
    def body(state):
        return xp.add(state[0], 1), xp.add(state[1], collatz(xp, state[0]))

    return while_loop(lambda state: xp.less_equal(state[0], last), body, (1, 0))[1]


STEPS = [0, 1, 7, 2, 5, 8, 16, 3, 19, 6]


@pytest.mark.parametrize("wrap", [lambda f: f, graphed], ids=["alone", "graphed"])
@pytest.mark.growth("chunks", "virtual")
def test_loops_and_branches_nest(xp, wrap):
    run = wrap(partial(summed_collatz, xp))
    for last in (0, 1, 10, 3, 0, 7):
        assert xp.asnumpy(run(xp.asarray(last))) == sum(STEPS[:last])


def test_they_may_sit_in_a_scan_and_hold_one(xp):
    def total(row):
        return scan(lambda carry, x: (xp.add(carry, x), None), 0, row)[0]

    for _ in range(3):
        numbers = xp.asarray(np.arange(1, 11))
        assert_array_equal(xp.asnumpy(scan(lambda c, n: (c, collatz(xp, n)), 0, numbers)[1]), STEPS)
        step = partial(lambda x, row: xp.add(x, total(row)), row=numbers)
        assert xp.asnumpy(while_loop(lambda x: xp.less(x, 200), step, 0)) == 220


@pytest.mark.growth("chunks", "virtual")
def test_they_may_sit_in_a_bare_capture_which_freezes_exactly_what_they_use(rig, xp):
    pool, n = rig.pools[0], xp.asarray(1)
    used, unused = (xp.asarray(np.full(MiB, 3)) for _ in "ab")
    collatz(xp, n), xp.sum(used)
    with allocator.capture() as graph:
        steps = collatz(xp, n)
        total = cond(xp.greater(n, 5), lambda x: xp.sum(x), lambda x: xp.add(n, 0), used)
    before = pool.stats().frozen_bytes
    del unused
    assert pool.stats().frozen_bytes == before
    del used
    assert pool.stats().frozen_bytes == before + 8 * MiB
    others = rig.bystanders(pool, MiB)
    for start in range(1, 11):
        xp.add(xp.asarray(start), 0, out=n)
        graph.launch()
        assert_same(xp, (steps, total), (STEPS[start - 1], 3 * MiB if start > 5 else start))
    assert rig.all_hold(others, MiB, 7)


@pytest.mark.parametrize("wrap", [lambda f: f, graphed], ids=["alone", "graphed"])
@pytest.mark.parametrize("has_nodes", [True, False], ids=["device", "older driver"])
@pytest.mark.growth("chunks", "virtual")
def test_a_branch_that_is_not_taken_has_no_effect(rig, xp, wrap, has_nodes, monkeypatch):
    if not has_nodes:
        without_nodes(rig, monkeypatch)
    ups, downs = xp.asarray(0), xp.asarray(0)

    def up(x):
        xp.add(ups, 1, out=ups)
        return {"x": xp.add(x, 1), "sign": 1.0}

    def down(x):
        xp.add(downs, 1, out=downs)
        return {"sign": -1.0, "x": x} if has_nodes else {"x": x, "sign": -1.0}

    run, signs = wrap(lambda x: cond(xp.greater(xp.sum(x), 0), up, down, x)), [1, 1, -1, 1, -1, -1]
    for count, sign in enumerate(signs, 1):
        result, taken = run(xp.asarray(data := np.full(3, sign * count))), signs[:count].count(1)
        expected = data + (sign > 0), sign, taken, count - taken
        assert_same(xp, (result["x"], result["sign"], ups, downs), expected)


def test_a_branch_may_write_to_the_predicate(xp):
    def clear(flag):
        xp.logical_not(flag, out=flag)
        return 1

    run = graphed(lambda flag: cond(flag, clear, lambda _: 2, flag))
    assert [xp.asnumpy(run(xp.asarray(True))) for _ in range(4)] == [1] * 4


def test_a_python_predicate_just_picks_a_branch(xp):
    run, x = graphed(lambda x, on: cond(on, xp.negative, xp.positive, x)), xp.asarray(2)
    assert [xp.asnumpy(run(x, n % 2)) for n in range(8)] == [2, -2] * 4


@pytest.mark.parametrize("wrap", [lambda f: f, graphed], ids=["alone", "graphed"])
def test_with_an_eager_call_the_host_tests_the_condition(xp, wrap):
    seen = []
    log = eager(lambda x: seen.append(int(xp.asnumpy(x))))

    def body(x):
        cond(xp.equal(xp.remainder(x, 2), 0), log, lambda _: None, x)
        return xp.add(x, 1)

    run = wrap(lambda x: xp.negative(while_loop(lambda x: xp.less(x, 7), body, xp.add(x, 1))))
    for start in (0, 2, 9, -3, 0):
        assert xp.asnumpy(run(xp.asarray(start))) == -max(start + 1, 7)
        assert seen == [n for n in range(start + 1, 7) if n % 2 == 0]
        seen.clear()


def test_a_bare_capture_cannot_leave_the_test_to_the_host(xp):
    x = xp.asarray(0)
    with pytest.raises(RuntimeError, match=r"allocator\.graphed"), allocator.capture():
        while_loop(lambda x: xp.less(x, 3), eager(lambda x: xp.add(x, 1)), x)


def test_a_body_that_assigns_an_outer_array_is_left_to_the_host(xp):
    def run(x):
        total = xp.multiply(x, 0)

        def body(x):
            nonlocal total
            total = xp.add(total, x)
            return xp.add(x, 1)

        while_loop(lambda x: xp.less(x, 5), body, x)
        return total

    fast = graphed(run)
    with pytest.warns(RuntimeWarning, match="runs eagerly, because a body changes total"):
        results = [xp.asnumpy(fast(xp.asarray(start))) for start in (0, 3, 9, 1, 2)]
    assert results == [10, 7, 0, 10, 9]


@pytest.mark.growth("chunks", "virtual")
def test_a_host_read_in_a_body_names_its_line_and_loses_nothing(rig, xp):
    def body(x):
        return xp.add(x, int(xp.asnumpy(x)))

    with pytest.raises(RuntimeError, match=r"\.py:\d+ in .* cannot be .*allocator\.eager"):
        while_loop(lambda x: xp.less(x, 100), body, 1)
    gc.collect()
    assert rig.pools[0].stats().frozen_bytes == 0
    assert_same(xp, doubling(xp, xp.asarray(np.ones(1)), 100), [[128], 7])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: while_loop(None, abs, x), TypeError, "function as cond"),
        (lambda x: while_loop(bool, abs, x, max_steps=-1), ValueError, "negative"),
        (lambda x: while_loop(bool, abs, x, max_steps=1.5), TypeError, "max_steps"),
        (lambda x: while_loop(bool, abs, x, invariants=x), TypeError, "invariants"),
        (lambda x: while_loop(bool, abs, "x"), TypeError, "init must hold"),
        (lambda x: while_loop(lambda x: x, abs, x), ValueError, "one element"),
        (lambda x: while_loop(lambda x: None, abs, x), TypeError, "cond's result"),
        (lambda x: while_loop(lambda x: True, lambda x: x[1:], x), TypeError, "must not change"),
        (lambda x: while_loop(lambda x: True, lambda x: (x,), x), TypeError, "tuple|structure"),
        (lambda x: cond(x, abs, abs, 1), ValueError, "one element"),
        (lambda x: cond("yes", abs, abs, 1), TypeError, "pred"),
    ],
)
def test_bad_input_is_named(xp, make, error, message):
    with pytest.raises(error, match=message):
        make(xp.asarray(np.ones(3)))


def test_branches_must_agree(xp):
    fast = graphed(lambda x, flag: cond(flag, lambda: x, lambda: x[1:]))
    x, flag = xp.asarray(np.ones(3)), xp.asarray(True)
    with pytest.raises(TypeError, match=r"one branch gives shape \(3,\).*other shape \(2,\)"):
        fast(x, flag), fast(x, flag)


@pytest.mark.growth("chunks", "virtual")
def test_a_step_does_not_overwrite_what_the_next_one_reads(xp):
    def run(x):
        holder = [xp.add(x, 1)]

        def body(state):
            y = xp.add(state[0], holder[0])
            return xp.add(xp.multiply(xp.negative(y), 0), y), xp.add(state[1], 1)

        result = while_loop(lambda state: xp.less(state[1], 4), body, (x, 0))[0]
        holder.clear()
        return xp.add(xp.negative(result), 0)

    fast = graphed(run)
    for n in range(4):
        assert (xp.asnumpy(fast(xp.asarray(np.full(MiB, n, "f")))) == -(5 * n + 4)).all()
    assert fast.stats().replays == 2


@pytest.mark.growth("chunks", "virtual")
def test_memory_does_not_grow_with_the_steps(rig, xp):
    x, reserved = xp.asarray(np.full(MiB, 1e-30, "f")), []
    for limit in (1e-20, 1e-20, 1e-20, 1e10, 1e30):
        doubling(xp, x, xp.asarray(limit))
        reserved.append(rig.pools[0].total_bytes())
    assert reserved[-1] <= reserved[2]


def test_a_dynamic_argument_may_be_the_predicate_or_the_most_steps(xp):
    def run(x, n):
        x = cond(n % 2 == 0, xp.negative, xp.positive, x)
        return while_loop(lambda _: True, lambda x: xp.add(x, n), x, max_steps=n)

    fast, x = graphed(run, dynamic="n"), xp.asarray(1)
    for n in (3, 4, 0, 7, 1, 2):
        assert xp.asnumpy(fast(x, n)) == n * n - (-1) ** n
    assert fast.stats().replays == 4


_STATEMENTS = st.recursive(
    st.sampled_from(["add", "halve", "flip"]),
    lambda inner: (
        st.tuples(st.just("then"), inner, inner)
        | st.tuples(st.just("if"), inner, inner)
        | st.tuples(st.just("while"), inner)
    ),
    max_leaves=5,
)


def interpret(xp, loop, branch, statement, x):
    def part(number):
        return lambda x: interpret(xp, loop, branch, statement[number], x)

    match statement[0] if isinstance(statement, tuple) else statement:
        case "add":
            return xp.add(xp.negative(xp.negative(x)), 3)
        case "halve":
            return xp.floor_divide(x, 2)
        case "flip":
            return xp.subtract(x[::-1], 1)
        case "then":
            return part(2)(part(1)(x))
        case "if":
            return branch(xp.equal(xp.remainder(x[0], 2), 0), part(1), part(2), x)
    return loop(lambda x: xp.not_equal(xp.remainder(x[1], 4), 0), part(1), x, max_steps=3)


def python_loop(test, body, x, max_steps):
    for _ in range(max_steps):
        x = body(x) if test(x) else x
    return x


@settings(max_examples=25)
@given(_STATEMENTS)
def test_any_nesting_gives_what_python_does(xp, statement):
    fast = graphed(lambda x: interpret(xp, while_loop, cond, statement, x))
    for data in np.random.default_rng(0).integers(0, 99, (6, 3)):
        expected = interpret(np, python_loop, lambda p, a, b, x: (b, a)[int(p)](x), statement, data)
        assert_array_equal(xp.asnumpy(fast(xp.asarray(data))), expected)
    assert (fast.stats().replays, fast.stats().cuts) == (4, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda f: f, graphed], ids=["alone", "graphed"])
@pytest.mark.parametrize(
    "source",
    [
        "a @ x",
        "(a.astype('e') @ a.astype('e'))[0] + x",
        "cp.linalg.solve(a + 64 * cp.eye(64, dtype='f'), x)",
        "cp.linalg.inv(cp.stack([a + 64 * cp.eye(64, dtype='f')] * 2))[1] @ x",
        "csr @ x + csr.T @ x + coo @ x",
        "cp.fft.irfft(cp.fft.rfft(x) * 0.5)",
        "cp.sort(x) + cp.cumsum(x)",
        "ndimage.gaussian_filter(x, 2) * cp.array([2.0], 'f')",
        "cp.zeros(64, 'f') + x.copy()",
        "cp.linalg.eigvalsh(a + a.T) + x",
    ],
)
def test_a_body_may_call_the_libraries(cp, wrap, source):
    from cupyx.scipy import ndimage, sparse

    allocator.install()
    a = cp.asarray(np.random.default_rng(0).random((64, 64), "f"))
    names = {"cp": cp, "ndimage": ndimage, "csr": sparse.csr_matrix(a), "coo": sparse.coo_matrix(a)}
    step = eval(f"lambda x, a: cp.tanh(({source}) / 9)", names)

    def body(state, a):
        return cond(state[1] % 3 == 2, step, lambda x, _: x + 1, state[0], a), state[1] + 1

    run = wrap(lambda x, a, n: while_loop(lambda s, _: s[1] < n, body, (x, 0), invariants=[a])[0])
    for steps in (3, 7, 0, 9, 4):
        x = expected = cp.linspace(0, steps, 64, dtype="f")
        for n in range(steps):
            expected = step(expected, a) if n % 3 == 2 else expected + 1
        assert_allclose(run(x, a.copy(), cp.asarray(steps)).get(), expected.get(), rtol=1e-4)


@pytest.mark.parametrize("where", ["a loop's init", "a branch's result", "init", "xs", "y"])
def test_an_object_among_a_functions_arguments_may_be_the_state(xp, where):
    def doubled(state):
        return SimpleNamespace(parts={"x": xp.add(state.parts["x"], state.parts["x"])})

    def plain(state):
        never = xp.asarray(False)
        if where == "a loop's init":
            return while_loop(lambda _: never, lambda state: state, state).parts["x"]
        if where == "a branch's result":
            return cond(never, doubled, lambda state: state, state).parts["x"]
        if where == "init":
            return scan(lambda state, _: (state, None), state, length=2)[0].parts["x"]
        if where == "xs":
            return scan(lambda c, each: (c, each.parts["x"]), 0, state)[1]
        return scan(lambda c, _: (c, state), 0, length=1, output="last")[1].parts["x"]

    fast, states = graphed(plain), []
    for n in range(5):
        states.append(SimpleNamespace(parts={"x": xp.asarray(np.full(2, n))}))
        assert xp.asnumpy(fast(states[-1])).tolist() == [n, n]
    assert fast.stats().replays == 3
