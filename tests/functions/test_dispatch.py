"""When a graphed function or a scan captures, and what `stats()` says of that."""

import threading
import weakref

import numpy as np
import pytest

from allocator import eager, graphed, scan
from allocator.functions import dispatch
from tests.rigs import MiB

pytestmark = pytest.mark.growth("chunks")
SCALE = 1


@pytest.fixture
def captures(monkeypatch):
    """Grows by one at each capture."""
    seen, original = [], dispatch.first_runs.capture
    monkeypatch.setattr(
        dispatch.first_runs, "capture", lambda *a: (seen.append(1), original(*a))[1]
    )
    return seen


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_changing_position_stops_the_captures_and_is_named(xp, repeats):
    fast, x = graphed(lambda x, pos: xp.add(x, pos)), xp.asarray([0])
    positions = [pos for _ in range(3) for pos in range(60) for _ in range(repeats)]
    with pytest.warns(RuntimeWarning, match="pos keeps changing") as caught:
        results = [fast(x, pos) for pos in positions[: 35 * repeats]]
    results += [fast(x, pos) for pos in positions[35 * repeats :]]
    assert ([xp.asnumpy(y).item() for y in results], len(caught)) == (positions, 1)
    assert fast.stats().captures <= (9 if repeats > 1 else 0)
    before = fast.stats().replays
    for _ in range(200):
        fast(x, 1000)
    assert fast.stats().replays - before > 120


def test_as_many_values_as_it_has_graphs_may_take_turns(xp):
    fast, x = graphed(lambda x, layer: xp.add(x, layer)), xp.asarray([0])
    for layer in [*range(32)] * 4:
        fast(x, layer)
    assert (fast.stats().captures, fast.stats().replays) == (32, 32 + 9)


def test_signatures_that_pay_for_themselves_may_go_on_changing(xp):
    def step(x, rate):
        for _ in range(30):
            x = xp.add(x, rate)
        return x

    fast, x = graphed(step, max_graphs=2), xp.asarray([0])
    for rate in range(12):
        assert [xp.asnumpy(fast(x, rate)).item() for _ in range(12)] == [30 * rate] * 12
    assert fast.stats().captures == 12


def test_a_small_capture_leaves_a_large_cache_alone(rig, xp):
    pool, x = rig.pools[0], xp.asarray(np.ones(MiB // 2, "f"))
    pool.malloc(256 * MiB)
    fast = graphed(lambda x: xp.add(xp.add(x, 1), 1))
    for size in (8, 8, MiB // 2, MiB // 2):
        fast(x[:size])
    assert (fast.stats().captures, pool.free_bytes() > 200 * MiB) == (2, True)


def test_a_thread_with_a_recycled_id_warms_up(xp, monkeypatch):
    fast, x = graphed(lambda x: xp.add(x, 1)), xp.asarray([0])
    for _ in range(3):
        (thread := threading.Thread(target=fast, args=(x,))).start()
        thread.join()
    assert (fast.stats().eager_calls, fast.stats().captures) == (3, 0)


def test_an_evicted_graph_leaves_no_addresses_behind(rig, xp):
    bias = [xp.asarray(np.ones(4, "f"))]
    fast = graphed(lambda x, k: xp.add(x, bias[0]), max_graphs=1)
    x = xp.asarray(np.ones(4, "f"))
    for k in [0] * 200 + [1] * 200:
        fast(x, k)
    old, bias[0] = bias[0], xp.asarray(np.full(4, 5, "f"))
    assert [xp.asnumpy(fast(each, 0)).max() for each in (old, x, old)] == [6] * 3
    assert fast.stats().captures == 3


def test_stats(xp):
    def step(x, k):
        return xp.add(eager(xp.add)(xp.add(x, 1), bias), k)[:1]

    fast, x, bias = graphed(step), *(xp.asarray(np.ones(MiB, "f")) for _ in "ab")
    for k in (1, 1, 1, 2, 2, 1, 3):
        fast(x, k)
    stats = fast.stats()
    assert (stats.calls, stats.replays, stats.captures, stats.eager_calls) == (7, 2, 2, 3)
    assert stats.capture_reasons == {"the first signature": 1, "k changed": 1}
    assert stats.eager_reasons == {"warm-up: the first signature": 1, "warm-up: k changed": 2}
    assert (stats.graphs, stats.cuts, stats.shared_bytes >= 8 * MiB) == (2, 1, True)
    rows = [line.split() for line in str(stats).splitlines()]
    assert ["Replays", "2"] in rows
    assert ["Graphs", "2"] in rows
    assert ["warm-up:", "k", "changed", "2"] in rows
    assert "&lt;locals&gt;" in stats._repr_html_()


def test_an_inline_body_is_not_captured_at_each_scan(xp, captures, monkeypatch):
    def run(w, k):
        return xp.asnumpy(
            scan(lambda c, _: (xp.add(xp.add(c, w), k * SCALE), None), zero, length=5)[0]
        )

    zero = xp.asarray(0)
    assert [run(xp.asarray(n), 1) for n in range(8)] == [5 * n + 5 for n in range(8)]
    assert len(captures) == 1
    assert run(zero, 2) == 10
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert run(zero, 2) == 30


def test_an_inline_body_sees_what_its_closure_reaches(xp, captures):
    class Model:
        def cell(self, c):
            return xp.add(xp.add(c, self.w), self.options["k"]), None

        def run(self):
            return xp.asnumpy(scan(lambda c, _: self.cell(c), zero, length=4)[0])

    model, zero = Model(), np.int64(0)
    zero = xp.asarray(zero)
    model.w, model.options = xp.asarray(1), {"k": 1}
    assert [model.run() for _ in range(5)] == [8] * 5
    assert len(captures) <= 2
    model.options["k"] = 2
    assert model.run() == 12
    model.w = xp.asarray(2)
    assert model.run() == 16
    alive = weakref.ref(model)
    del model
    assert alive() is None


def test_the_eager_calls_of_an_inline_body_log_to_its_own_list(xp):
    def run():
        log = []
        scan(lambda c, _: (xp.add(c, 1), eager(log.append)(1)), xp.asarray(0), length=4)
        return log

    assert [run() for _ in range(5)] == [[1] * 4] * 5


def test_bodies_of_one_code_share_a_graph_whatever_arrays_they_close_over(xp, captures):
    def make():
        def body(c, _):
            return xp.add(c, weights[0]), None

        weights = [xp.asarray(1)]
        return body, weights

    for body, weights in (make(), make()):
        assert [xp.asnumpy(scan(body, xp.asarray(0), length=4)[0]) for _ in range(3)] == [4] * 3
        weights[0] = xp.asarray(2)
        assert xp.asnumpy(scan(body, xp.asarray(0), length=4)[0]) == 8
    assert len(captures) == 1


def test_the_graph_of_a_large_inline_body_dies_with_it(rig, xp):
    def run():
        scan(lambda c, _: (xp.add(xp.add(c, 1), 1), None), u, length=3)

    u = xp.asarray(np.zeros(10 * MiB, "f"))
    run(), run(), run()
    rig.synchronize()
    assert rig.eventually(lambda: not rig.pools[0].stats().frozen_bytes)
