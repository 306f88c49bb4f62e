"""The manual's table of what can be captured, which covers 64 everyday operations."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import allocator
from tests.commands import ROOT

EVERYDAY = (Path(__file__).parent / "operations.txt").read_text().splitlines()[1:]
ROWS = re.findall(
    r"^\| [^|]+ \| (Captured|Cut|Eager|Raises) \| (.*) \|$",
    (ROOT / "docs/operations.md").read_text(),
    re.M,
)
OUTCOMES = {source: outcome for outcome, cell in ROWS for source in re.findall("`(.*?)`", cell)}


def test_the_table_has_every_everyday_operation():
    assert len(EVERYDAY) == 64
    assert sum(OUTCOMES[source] in ("Captured", "Cut") for source in EVERYDAY) >= 58


@pytest.mark.gpu
@pytest.mark.parametrize("source", OUTCOMES)
def test_an_operation_does_what_the_table_says(cp, source):
    from cupyx.scipy import linalg, ndimage, signal, sparse, special

    def operands():
        arrays = [rng.random(shape, "f") for shape in [(256, 256), 256, (8, 32, 32)]]
        return [cp.asarray(each) for each in (*arrays, rng.integers(0, 256, 99))]

    allocator.install()
    rng = np.random.default_rng(0)
    names = {"cp": cp, "np": np, "la": linalg, "ni": ndimage, "sg": signal, "sp": special}
    names |= {name: sparse.random(256, 256, 0.05, name, "f") for name in ("csr", "coo")}
    names["spd"] = lambda a: a + a.T + 600 * cp.eye(256, dtype="f")
    plain = eval(compile(f"lambda a, v, t, idx: {source}", "user.py", "eval"), names)
    fast = allocator.graphed(plain)
    fast(*operands())
    if OUTCOMES[source] == "Raises":
        with pytest.raises(RuntimeError, match=r"user\.py:1 .* cannot be captured.*\.eager"):
            fast(*operands()), fast(*operands())
        return
    if OUTCOMES[source] == "Eager":
        with pytest.warns(RuntimeWarning, match=r"runs eagerly.*user\.py:1 .*\.eager"):
            assert len({fast(*operands()).get().tobytes() for _ in range(4)}) == 4
        return
    if "csr" in source:  # The first product has changed the matrix, by noting that it is sorted.
        fast = allocator.graphed(plain)
        fast(*operands())
    for arguments in [operands() for _ in range(3)]:
        # From CuPy 14.3 an eager FFT is nvmath's, which rounds otherwise.
        assert_allclose(fast(*arguments).get(), plain(*arguments).get(), 1e-5, 2e-6, strict=True)
    assert (fast.stats().replays, fast.stats().cuts) == (2, OUTCOMES[source] == "Cut")
