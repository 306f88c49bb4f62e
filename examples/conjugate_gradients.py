"""Conjugate gradients for Poisson's equation. The device itself tests for convergence."""

import cupy as cp
from cupyx.scipy import sparse

import allocator


def poisson(n):
    line = sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (n, n))
    return (sparse.kron(line, sparse.eye(n)) + sparse.kron(sparse.eye(n), line)).tocsr()


def solve(matrix, b, rtol=1e-5):
    goal = rtol**2 * (b @ b)

    def is_unconverged(state):
        return state[3] > goal

    def iterate(state):
        x, r, p, rr = state
        q = matrix @ p
        alpha = rr / (p @ q)
        x, r = x + alpha * p, r - alpha * q
        following = r @ r
        return x, r, r + following / rr * p, following

    init = cp.zeros_like(b), b, b, b @ b
    return allocator.while_loop(is_unconverged, iterate, init, max_steps=10 * len(b))[0]


if __name__ == "__main__":
    allocator.install()
    matrix, b = poisson(256), cp.random.default_rng(0).random(256 * 256)
    residual = cp.linalg.norm(matrix @ solve(matrix, b) - b) / cp.linalg.norm(b)
    assert residual < 2e-5
    print(f"relative residual {float(residual):.1e}")
