"""Two-dimensional turbulence with a force that varies in time, by a pseudo-spectral method."""

import cupy as cp

import allocator


class Vorticity:
    """The state is the vorticity's Fourier transform."""

    def __init__(self, n=256, viscosity=1e-3, dt=1e-3):
        self.dt = dt
        kx = cp.fft.fftfreq(n, 1 / n).astype("f")[:, None]
        ky = cp.fft.rfftfreq(n, 1 / n).astype("f")[None]
        squared = kx**2 + ky**2
        self.dx, self.dy, self.damping = 1j * kx, 1j * ky, viscosity * squared
        self.to_stream, self.is_kept = 1 / cp.maximum(squared, 1), squared < (n / 3) ** 2
        self.y = cp.linspace(0, 2 * cp.pi, n, endpoint=False, dtype="f")
        noise = cp.random.default_rng(0).standard_normal((n, n), "f")
        self.w = cp.fft.rfft2(noise) * self.is_kept

    def rate(self, w, t):
        psi = w * self.to_stream
        u, v = cp.fft.irfft2(self.dy * psi), cp.fft.irfft2(-self.dx * psi)
        advection = u * cp.fft.irfft2(self.dx * w) + v * cp.fft.irfft2(self.dy * w)
        force = cp.sin(4 * self.y - 2 * t)
        return cp.fft.rfft2(force - advection) * self.is_kept - self.damping * w

    def step(self, t):
        middle = self.w + self.dt / 2 * self.rate(self.w, t)
        self.w = self.w + self.dt * self.rate(middle, t + self.dt / 2)


class GraphedVorticity(Vorticity):
    """The same, with one launch for each step."""

    step = allocator.graphed(Vorticity.step, dynamic="t")


def simulate(flow, steps=200):
    for n in range(steps):
        flow.step(n * flow.dt)
    return flow.w


if __name__ == "__main__":
    allocator.install()
    flow = GraphedVorticity()
    assert cp.allclose(simulate(flow), simulate(Vorticity()))
    print(flow.step.stats())
