"""Solvers from sigpy, pylops and pyproximal, on square images, with their operators wrapped.

Each function takes `wrap`, which is `graphed` or does nothing. It returns a function for one step,
and one that gives the solver's arrays, counters and logs.
"""

import cupy as cp
import numpy as np

STEPS = 10_000
"""More than any benchmark takes."""


def _mri(size):
    import sigpy.mri

    rng = cp.random.default_rng(0)
    maps = (rng.random((8, size, size)) + 1j * rng.random((8, size, size))).astype("F") / 4
    mask = (rng.random((size, size)) < 0.4).astype("f")
    sense = sigpy.mri.linop.Sense(maps, weights=mask)
    return sigpy, sense, sense(rng.random((size, size)).astype("F")), cp.zeros((size, size), "F")


def sigpy_conjugate_gradients(wrap, size):
    sigpy, sense, data, x = _mri(size)
    normal = sense.H * sense + 1e-3 * sigpy.linop.Identity(x.shape)
    solver = sigpy.alg.ConjugateGradient(wrap(normal), sense.H(data), x, max_iter=STEPS)
    return solver.update, lambda: (x, solver.iter, solver.resid)


def sigpy_pdhg(wrap, size):
    sigpy, sense, data, x = _mri(size)
    gradient = sigpy.linop.FiniteDifference(x.shape)
    operator = sigpy.linop.Vstack([sense, gradient])
    fit, penalty = sigpy.prox.L2Reg(data.shape, 1, y=-data), sigpy.prox.L1Reg(gradient.oshape, 1e-2)
    dual = sigpy.prox.Stack([fit, sigpy.prox.Conj(penalty)])
    operators = wrap(dual), sigpy.prox.NoOp(x.shape), wrap(operator), wrap(operator.H)
    u = cp.zeros(operator.oshape, "F")
    solver = sigpy.alg.PrimalDualHybridGradient(*operators, x, u, 0.2, 0.2, max_iter=STEPS)
    return solver.update, lambda: (x, u, solver.iter, solver.resid)


def sigpy_gradient_method(wrap, size):
    sigpy, sense, data, x = _mri(size)
    gradient, prox = wrap(lambda x: sense.H(sense(x) - data)), sigpy.prox.L1Reg(x.shape, 1e-3)
    solver = sigpy.alg.GradientMethod(gradient, x, 0.5, prox, accelerate=True, max_iter=STEPS)
    return solver.update, lambda: (x, solver.iter, solver.resid)


def inpainting(wrap, size):
    import pylops

    rng, shape = cp.random.default_rng(0), (size, size)
    mask = pylops.Diagonal((rng.random(shape) < 0.3).astype("f"), dtype="f")
    smooth = pylops.Gradient(shape, dtype="f"), pylops.Laplacian(shape, dtype="f")
    operator = pylops.VStack([mask, *smooth])
    data = operator.matvec(rng.random(size * size, "f"))
    operator.matvec, operator.rmatvec = wrap(operator.matvec), wrap(operator.rmatvec)
    return operator, data


def _stepping(solver, operator, state):
    """These solvers' steps take their state, and return it first."""

    def step():
        result = solver.step(*state)
        state[:] = result[: len(state)] if isinstance(result, tuple) else [result]

    return step, lambda: (*state, operator.matvec_count, operator.rmatvec_count, *solver.cost)


def pylops_cgls(wrap, size):
    from pylops.optimization.cls_basic import CGLS

    operator, data = inpainting(wrap, size)
    return _stepping(solver := CGLS(operator), operator, [solver.setup(data, niter=STEPS)])


def pylops_fista(wrap, size):
    from pylops.optimization.cls_sparsity import FISTA

    operator, data = inpainting(wrap, size)
    x = (solver := FISTA(operator)).setup(data, eps=1e-3, alpha=1e-2)
    return _stepping(solver, operator, [x, x.copy()])


def pyproximal_primal_dual(wrap, size):
    import pylops
    import pyproximal
    from pyproximal.optimization.cls_primaldual import PrimalDual

    data = cp.random.default_rng(0).random(size * size, "f")
    operator, fit = pylops.Gradient((size, size), dtype="f"), pyproximal.L2(b=data)
    penalty, solver = pyproximal.L21(ndim=2, sigma=0.1), PrimalDual()
    operator.matvec, operator.rmatvec = wrap(operator.matvec), wrap(operator.rmatvec)
    fit.prox, penalty.proxdual = wrap(fit.prox), wrap(penalty.proxdual)
    state = solver.setup(fit, penalty, operator, cp.zeros_like(data), tau=0.3, mu=0.3)
    return _stepping(solver, operator, [*state])


SOLVERS = (
    *(sigpy_conjugate_gradients, sigpy_pdhg, sigpy_gradient_method),
    *(pylops_cgls, pylops_fista, pyproximal_primal_dual),
)


def are_equal(state, other):
    pairs = zip(state, other, strict=True)
    return all(np.array_equal(cp.asnumpy(x), cp.asnumpy(y), equal_nan=True) for x, y in pairs)
