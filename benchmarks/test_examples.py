"""The programs in `examples/`, beside the same work done eagerly."""

from functools import partial

import pytest

import allocator
from benchmarks.misses import at_least, within
from benchmarks.peers import CUPY, OURS, with_peer
from benchmarks.test_functions import best, report

pytestmark = pytest.mark.gpu


def eagerly(make, calls=1):
    """The better time of this allocator and CuPy's pool, for the function that `make` returns."""
    return min(with_peer(name, lambda _: best([make()], calls, 3)[0]) for name in (OURS, CUPY))


def test_a_decoder(figures):
    from examples.decoder import LENGTH, generate, make_layers, step

    def measure(_):
        layers, fast = make_layers(), allocator.graphed(step, dynamic="pos")
        for batch in (1, 4):
            assert (generate(fast, layers, batch) == generate(step, layers, batch)).all()
        assert (fast.stats().captures, fast.stats().cuts) == (2, 0)
        run = [partial(generate, fast, layers, 4)]
        return [best(run, 1, 5, wait=wait)[0] / LENGTH for wait in (True, False)]

    graphed, on_host = with_peer(OURS, measure)
    eager = eagerly(lambda: partial(generate, step, make_layers(), 4)) / LENGTH
    report(figures, "a decoder's step, against eager", graphed, eager)
    report(figures, "the host's time for a decoder's step, against the whole", on_host, graphed)
    # The second figure shows that the step waits for its kernels, and not for the host.
    within(
        {
            "a decoder's step, over eager": (graphed / eager, 1 / 8),
            "the host's share of a decoder's step": (on_host / graphed, 0.5),
        }
    )


def test_conjugate_gradients(figures):
    import cupy
    from cupyx.scipy.sparse.linalg import cg

    from examples.conjugate_gradients import poisson, solve

    def problem():
        return poisson(256), cupy.random.default_rng(0).random(256 * 256)

    def measure(_):
        operands = problem()
        assert cupy.allclose(solve(*operands), cg(*operands, rtol=1e-5)[0], 1e-6)
        return best([partial(solve, *operands)], 1, 5)[0]

    times = with_peer(OURS, measure), eagerly(lambda: partial(cg, *problem(), rtol=1e-5))
    at_least(report(figures, "conjugate gradients, against CuPy's", *times), 4)


def test_a_spectral_stepper(figures):
    from examples.spectral import GraphedVorticity, Vorticity, simulate

    def measure(_):
        flow = GraphedVorticity()
        assert (simulate(flow) == simulate(Vorticity())).all()
        return best([partial(simulate, flow, 200)], 1, 5)[0]

    times = with_peer(OURS, measure), eagerly(lambda: partial(simulate, Vorticity(), 200))
    at_least(report(figures, "a spectral step, against eager", *(t / 200 for t in times)), 6)
