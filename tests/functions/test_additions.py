"""A replay adds to counters and logs, and takes dynamic attributes, as an eager call does."""

import copy
import threading
import types

import numpy as np
import pytest

from allocator import cond, eager, graphed, scan
from tests.arrays import unwatched

pytestmark = pytest.mark.growth("chunks")


class Operator:
    def __init__(self, xp):
        self.xp, self.calls, self.samples, self.history = xp, 0, 0, []

    def apply(self, x):
        self.calls += 1
        self.samples += x.shape[0]
        return self.xp.add(x, 1)

    def logged(self, x):
        y = self.apply(x)
        self.history.append(y)
        return self.xp.multiply(y, 2)


def values(xp, arrays):
    return [xp.asnumpy(each).item() for each in arrays]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda op: graphed(op.apply),
        lambda op: graphed(lambda x: op.apply(x)),
        lambda op: graphed(op.apply, dynamic="self.calls"),
    ],
)
def test_counters(xp, wrap):
    fast, x = wrap(op := Operator(xp)), xp.asarray(np.zeros(3))
    for n in range(1, 11):
        fast(x)
        assert (op.calls, op.samples, type(op.calls)) == (n, 3 * n, int)
    op.calls = 1000
    fast(x)
    assert (op.calls, fast.stats().replays) == (1001, 9)


def test_a_counter_that_stops_being_an_integer(xp):
    fast, x = graphed((op := Operator(xp)).apply), xp.asarray([0])
    [fast(x) for _ in range(4)]
    op.calls = 0.5
    fast(x)
    assert op.calls == 1.5
    op.calls = None
    with pytest.raises(TypeError, match="unsupported operand"):
        fast(x)


def test_a_counter_beside_setattr_of_other_names(xp):
    def adjoint(x):
        other = Operator(xp)
        for name in ("xp", "history"):
            setattr(other, name, getattr(op, name))
        return other.apply(op.apply(x))

    fast, op, x = graphed(adjoint), Operator(xp), xp.asarray([0])
    assert values(xp, [fast(x) for _ in range(6)]) == [2] * 6
    assert (op.calls, fast.stats().replays) == (6, 4)


def test_a_counter_that_is_also_read_has_a_graph_for_each_value(xp):
    def step(op, x):
        op.calls += 1
        op.calls %= 2
        return xp.add(x, op.calls)

    fast, op, x = graphed(step), Operator(xp), xp.asarray([0])
    assert values(xp, [fast(op, x) for _ in range(12)]) == [1, 0] * 6
    assert fast.stats().replays >= 6


def test_an_eager_call_sees_the_count_so_far(xp):
    def step(x):
        x = op.apply(x)
        eager(lambda: seen.append(op.calls))()
        return op.apply(x)

    fast, op, seen = graphed(step), Operator(xp), []
    [fast(xp.asarray([0])) for _ in range(5)]
    assert (seen, op.calls, fast.stats().replays) == ([1, 3, 5, 7, 9], 10, 3)


@pytest.mark.parametrize("is_before", [False, True])
@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_a_counter_that_is_handed_to_an_eager_call(xp, is_before):
    def step():
        if is_before:
            eager(note)(op.calls, 0)
        op.calls += 1
        if not is_before:
            eager(note)(op.calls, 1)

    def note(*values):
        seen.append(values)

    fast, op, seen = graphed(step), Operator(xp), []
    for op.calls in (1, 1, 5, 6):
        fast()
    assert seen == [(n, 0) if is_before else (n + 1, 1) for n in (1, 1, 5, 6)]
    assert fast.stats().replays == 2 * is_before


def test_a_capture_that_fails_adds_nothing(xp):
    fast, op = graphed(lambda x: xp.asnumpy(op.logged(x))), Operator(xp)
    fast(x := xp.asarray([0]))
    with pytest.raises(RuntimeError, match="cannot be captured"):
        fast(x)
    assert (op.calls, len(op.history)) == (1, 1)


def test_threads_lose_no_count(xp):
    def work():
        for _ in range(300):
            fast(x)

    fast, x = graphed((op := Operator(xp)).apply), xp.asarray([0])
    [fast(x) for _ in range(3)]
    threads = [threading.Thread(target=work) for _ in range(4)]
    [each.start() for each in threads]
    [each.join() for each in threads]
    assert op.calls == fast.stats().calls == 1203


def test_a_scan_counts_and_logs_each_step(xp):
    op = Operator(xp)
    for n in range(1, 4):
        scan(lambda x, _: (op.logged(x), None), xp.asarray([0]), length=5)
        assert (op.calls, values(xp, op.history)) == (5 * n, [1, 3, 7, 15, 31] * n)


@pytest.mark.filterwarnings("ignore:.*the host tests")
def test_a_branch_that_is_not_taken_adds_nothing(xp):
    op = Operator(xp)
    fast = graphed(lambda x: cond(xp.greater(x, 4), op.logged, lambda x: xp.add(x, 0), x))
    assert values(xp, [fast(xp.asarray([n])) for n in range(8)]) == [0, 1, 2, 3, 4, 12, 14, 16]
    assert (op.calls, values(xp, op.history)) == (3, [6, 7, 8])


def log_kinds(xp):
    op, plain, table = Operator(xp), [], {"loss": [], "other": object}

    def to_argument(x, log):
        log.append(xp.add(x, 1))

    return {
        "attribute": (graphed(op.logged), (), op.history),
        "closure": (graphed(lambda x: plain.append(xp.add(x, 1))), (), plain),
        "item": (graphed(lambda x: table["loss"].append(xp.add(x, 1))), (), table["loss"]),
        "argument": (graphed(to_argument), (plain,), plain),
    }


@pytest.mark.parametrize("kind", ["attribute", "closure", "item", "argument"])
def test_each_item_of_a_log_is_its_own_array(xp, kind):
    fast, args, log = log_kinds(xp)[kind]
    log += [None] * 100_000
    for n in range(10):
        fast(xp.asarray([n]), *args)
    assert values(xp, log[100_000:]) == [*range(1, 11)]
    assert fast.stats().replays == 8


def test_the_items_of_a_log_keep_their_order_and_identity(xp):
    def step(x, t):
        log.append(x)
        log.append({"t": t, "y": (y := xp.add(x, t))})
        return y

    fast, log = graphed(step, dynamic="t", copy_results=False), []
    for n in range(6):
        y = fast(x := xp.asarray([1.0]), float(n))
        assert (log[-2] is x, log[-1]["y"] is y, type(log[-1]["t"])) == (True, True, float)
    assert values(xp, [each["y"] for each in log[1::2]]) == [1, 2, 3, 4, 5, 6]
    assert fast.stats().replays == 4


def test_a_log_never_holds_an_array_without_data(xp):
    fast, log, lengths = graphed(lambda x: (log.append(xp.add(x, 1)), note())), [], []
    note = unwatched(lambda: probe.lengths.append(len(probe.log)))
    probe = types.SimpleNamespace(log=log, lengths=lengths)
    [fast(xp.asarray([0])) for _ in range(2)]
    assert (lengths, len(log)) == ([1, 1], 2)


def test_a_list_that_is_also_read_is_compared(xp):
    def step(x, op):
        op.history.append(xp.add(x, 1))
        return op.history.pop()

    fast, op = graphed(step), Operator(xp)
    assert values(xp, [fast(xp.asarray([n]), op) for n in range(6)]) == [1, 2, 3, 4, 5, 6]
    assert (op.history, fast.stats().replays) == ([], 3)


def test_an_eager_call_after_an_append_sees_the_item(xp):
    def step(x):
        log.append(xp.add(x, 1))
        eager(lambda: seen.append(values(xp, log)[-1]))()

    fast, log, seen = graphed(step), [], []
    with pytest.warns(RuntimeWarning, match="it changes log"):
        [fast(xp.asarray([n])) for n in range(6)]
    assert seen == [1, 2, 3, 4, 5, 6]


class Sim:
    def __init__(self, xp, t=0.0):
        self.xp, self.t, self.dt, self.u = xp, t, 0.25, xp.asarray([0.0])
        self.clock = types.SimpleNamespace(t=t)

    def step(self):
        self.t += self.dt
        self.u = self.xp.add(self.u, self.t)

    @property
    def later(self):
        return self.t + 1


@pytest.mark.parametrize("is_bound", [False, True])
@pytest.mark.parametrize("start", [0.0, np.float32(0)])
def test_a_dynamic_attribute(xp, is_bound, start):
    sim, plain = Sim(xp, start), Sim(xp, start)
    fast = graphed(sim.step if is_bound else Sim.step, dynamic="self.t")
    for n in range(12):
        if n == 8:
            sim.t = plain.t = start + 100
        fast() if is_bound else fast(sim)
        plain.step()
        assert (sim.t, type(sim.t)) == (plain.t, type(plain.t))
    assert values(xp, [sim.u]) == values(xp, [plain.u])
    assert (fast.stats().captures, fast.stats().replays) == (1, 10)


def test_a_nested_dynamic_attribute_that_is_only_read(xp):
    fast, sim = graphed(lambda x, s: xp.add(x, s.clock.t * 2), dynamic="s.clock.t"), Sim(xp)
    for sim.clock.t in map(float, range(6)):
        assert values(xp, [fast(xp.asarray([1.0]), s=sim)]) == [1 + 2 * sim.clock.t]
        assert type(sim.clock.t) is float
    assert fast.stats().replays == 4


def test_other_threads_share_a_dynamic_attribute_that_is_only_read(xp):
    peek, seen = unwatched(lambda: seen.append(type(vars(sim)["t"]))), []
    fast, sim = graphed(lambda s: (xp.add(s.u, s.t), peek())[0], dynamic="s.t"), Sim(xp)
    assert values(xp, [fast(sim) for sim.t in (1.0, 2.0, 3.0)]) == [1, 2, 3]
    assert seen == [float, float]


@pytest.mark.parametrize(
    "source",
    [
        "add(s.u, copy.copy(s).t)",
        "add(s.u, vars(s)['t'])",
        "add(s.u, s.later)",
        "(y := add(s.u, s.t), setattr(s, 't', 1), add(y, s.t))[2]",
        "(y := add(s.u, s.t), setattr(s, 'tt'[1:], 1), add(y, s.t))[2]",
        "(y := add(s.u, s.t), eager(setattr)(s, 't', 7), add(y, s.t))[2]",
        "cond(greater(s.u, -1), lambda: add(s.u, s.t), lambda: s.u)",
        "cond(greater(s.u, -1), lambda: (s.step(), s.u)[1], lambda: s.u)",
        "scan(lambda u, _: (s.step() or add(u, s.t), None), s.u, length=2)[0]",
    ],
)
@pytest.mark.filterwarnings("ignore:.*(runs eagerly|thrashing|host tests)")
def test_other_ways_to_a_dynamic_attribute(xp, source):
    def outcomes(step):
        sim = Sim(xp)
        return [(values(xp, [step(sim)]), sim.t, type(sim.t)) for sim.t in (1, 1, 1, 2, 3, 1, 4, 5)]

    names = {
        "add": xp.add,
        "greater": xp.greater,
        "copy": copy,
        "eager": eager,
        "cond": cond,
        "scan": scan,
    }
    step = eval(f"lambda s: {source}", names)
    assert outcomes(graphed(step, dynamic="s.t")) == outcomes(step)


def test_an_eager_call_gets_a_dynamic_attribute_as_a_number(xp):
    def step(sim):
        eager(lambda: times.append(sim.t))()
        sim.step()
        eager(lambda: times.append(sim.t))()

    fast, sim, times = graphed(step, dynamic="sim.t"), Sim(xp), []
    [fast(sim) for _ in range(4)]
    assert times == [0, 0.25, 0.25, 0.5, 0.5, 0.75, 0.75, 1]
    assert ({*map(type, times)}, fast.stats().replays) == ({float}, 2)


def test_a_capture_that_fails_leaves_a_number(xp):
    fast, sim = graphed(lambda s: (s.step(), s.t > 1 or None), dynamic="s.t"), Sim(xp)
    fast(sim)
    with pytest.raises(RuntimeError, match="test_additions"):
        fast(sim)
    assert (sim.t, type(sim.t)) == (0.25, float)


def test_a_dynamic_attribute_that_begins_as_its_classs_default(xp):
    sim = type("Late", (Sim,), {"t": 1.0})(xp)
    del sim.t
    fast = graphed(sim.step, dynamic="self.t")
    [fast() for _ in range(6)]
    assert (sim.t, type(sim).t, fast.stats().replays) == (2.5, 1.0, 3)


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ("self.tt", ValueError, "'self.tt', but Sim has no attribute 'tt'"),
        ("self.clock.x.t", ValueError, "SimpleNamespace has no attribute 'x'"),
        ("sim.t", ValueError, "'sim', but Sim.step has no such argument"),
        ("self.", ValueError, "not a path"),
        ("self.clock", TypeError, "self.clock must be a number, got SimpleNamespace"),
        ("self.later", TypeError, "as a property is"),
    ],
)
def test_a_bad_path(xp, path, error, message):
    with pytest.raises(error, match=message):
        graphed(Sim(xp).step, dynamic=path)()


def test_a_pytorch_module_has_counters_logs_and_dynamic_attributes(xp):
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.calls, self.t, self.log = torch.nn.Identity(), 0, 0.0, []

        def step(self, x):
            self.calls += 1
            self.t += 0.5
            self.log.append(xp.add(x, self.t if self.inner.training else -self.t))

    model, x = Model(), xp.asarray([0.0])
    fast = graphed(model.step, dynamic="self.t")
    for n in range(8):
        if n == 4:
            model.inner = torch.nn.Identity().eval()
        fast(x)
    assert values(xp, model.log) == [0.5, 1, 1.5, 2, -2.5, -3, -3.5, -4]
    assert (model.calls, model.t, fast.stats().replays) == (8, 4, 4)
