"""A sweep of `cupyx.scipy` and its neighbours: in a graph each call is right, cut or refused."""

import importlib
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import allocator

SOURCES = (Path(__file__).parent / "scipy_operations.txt").read_text().splitlines()[1:]
MODULES = {
    "cusparse": "cupyx.cusparse",
    "cusolver": "cupyx.cusolver",
    "lapack": "cupyx.lapack",
    **{name: f"cupyx.scipy.{name}" for name in ("sparse", "fft", "fftpack", "spatial", "stats")},
    "sla": "cupyx.scipy.sparse.linalg",
    "la": "cupyx.scipy.linalg",
    "ni": "cupyx.scipy.ndimage",
    "sg": "cupyx.scipy.signal",
    "ip": "cupyx.scipy.interpolate",
    "sp": "cupyx.scipy.special",
}
CONSTANTS = {
    "m": "sparse.random(32, 32, 0.2, 'csr', random_state=0)",
    "p": "sparse.csr_matrix(cp.eye(32) * 4 + cp.eye(32, k=1) + cp.eye(32, k=-1))",
    "lower": "sparse.csr_matrix(cp.eye(32) * 4 + cp.eye(32, k=-1))",
    "factors": "sla.splu(sparse.csc_matrix(cp.eye(32) * 4 + cp.eye(32, k=-1)))",
    "sos": "sg.butter(3, 0.2, output='sos')",
    "grid": "cp.linspace(0, 1, 32)",
    "spline": "ip.CubicSpline(cp.linspace(0, 1, 32), cp.arange(32.0) ** 2)",
}


def operands(cp, seed):
    rng = np.random.default_rng(seed)
    a, t, v = rng.random((32, 32)), rng.random((3, 8, 8)), rng.random(32)
    arrays = a, a + a.T + 40 * np.eye(32), t, v, a > 0.3, rng.integers(0, 5, 32)
    return [*map(cp.asarray, arrays)]


@pytest.mark.gpu
@pytest.mark.parametrize("source", SOURCES)
def test_a_call_is_right_cut_or_refused(cp, record_property, source):
    """The inputs are computed in the graph, so that a call which escapes it reads none of them."""
    allocator.install()
    warnings.simplefilter("ignore")
    used = compile(source, "user.py", "eval").co_names
    names = {"cp": cp} | {key: importlib.import_module(name) for key, name in MODULES.items()}
    importlib.import_module("cupy.cublas")
    names |= {name: eval(text, names) for name, text in CONSTANTS.items() if name in used}
    call = eval(compile(f"lambda a, s, t, v, b, i: {source}", "user.py", "eval"), names)

    def plain(*arrays):
        return call(*(each.copy() for each in arrays)).copy()

    fast = allocator.graphed(plain)
    for seed in range(5):
        for matrix in {"m", "p", "lower"}.intersection(used):
            names[matrix].data *= 1.1
        expected = plain(*operands(cp, seed))
        try:
            found = fast(*operands(cp, seed))
        except RuntimeError as error:
            refusal = str(error)
            break
        assert_allclose(cp.asnumpy(found), cp.asnumpy(expected), 1e-5, 1e-8)
    else:
        stats = fast.stats()
        record_property("outcome", f"{stats.replays} replays, {stats.cuts} cuts")
        return
    assert "cannot be captured" in refusal
    assert "user.py:1" in refusal
    assert_allclose(cp.asnumpy(plain(*operands(cp, seed))), cp.asnumpy(expected), 1e-5, 1e-8)
    record_property("outcome", "refused")
