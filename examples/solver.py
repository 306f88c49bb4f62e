"""Speeds up a solver from another package, with no change to its code. It needs pylops.

`explain` shows that the solver's step reads the device, and that its operator could be graphed.
"""

import time

import cupy as cp
import pylops
from pylops.optimization.cls_basic import CGLS

import allocator

SHAPE, STEPS = (256, 256), 100


def make_problem():
    """An image is recovered from some of its pixels, with penalties on its derivatives."""
    rng = cp.random.default_rng(0)
    image = rng.random(SHAPE, "f")
    mask = pylops.Diagonal((rng.random(SHAPE) < 0.3).astype("f"), dtype="f")
    smooth = pylops.Gradient(SHAPE, dtype="f"), pylops.Laplacian(SHAPE, dtype="f")
    operator = pylops.VStack([mask, *smooth])
    return operator, operator.matvec(image.ravel())


def solve(operator, data):
    start = time.perf_counter()
    image = CGLS(operator).solve(data, niter=STEPS, tol=0)[0]
    return image, time.perf_counter() - start


def main():
    allocator.install()
    operator, data = make_problem()
    solver = CGLS(operator)
    print(allocator.explain(solver.step, solver.setup(data, niter=STEPS)))

    expected, eager_time = solve(operator, data)
    operator.matvec = allocator.graphed(operator.matvec)
    operator.rmatvec = allocator.graphed(operator.rmatvec)
    image, graphed_time = solve(operator, data)
    assert (image == expected).all()
    print(f"\n{STEPS} steps took {eager_time:.3f} s eagerly, and {graphed_time:.3f} s with graphs.")


if __name__ == "__main__":
    main()
