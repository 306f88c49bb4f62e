"""Real CuPy programs like those behind the traces. Each returns arrays that must not vary."""

import random
import sys
from unittest.mock import Mock

import cupy as cp

STEPS = {"decode": 300, "stencil": 300, "images": 600, "signals": 300, "tables": 700}
SHORT_STEPS = {"decode": 60, "stencil": 60, "images": 120, "signals": 60, "tables": 100}


def decode(steps):
    """Attention decoding, with a cache that grows by concatenation."""
    rng = cp.random.RandomState(0)
    layers, batch, heads, width = 6, 16, 12, 64
    weights = rng.standard_normal((layers, heads * width, 3 * heads * width), dtype="f") / 30
    caches = [
        [rng.standard_normal((batch, heads, 256, width), dtype="f") for _ in "kv"]
        for _ in range(layers)
    ]
    x = rng.standard_normal((batch, heads * width), dtype="f")
    for _ in range(steps):
        for weight, cache in zip(weights, caches, strict=True):
            q, k, v = (part.reshape(batch, heads, 1, width) for part in cp.split(x @ weight, 3, 1))
            cache[0] = cp.concatenate([cache[0], k], axis=2)
            cache[1] = cp.concatenate([cache[1], v], axis=2)
            scores = q @ cache[0].swapaxes(2, 3) / 8
            scores = cp.exp(scores - scores.max(axis=3, keepdims=True))
            mixed = (scores / scores.sum(axis=3, keepdims=True)) @ cache[1]
            x = cp.tanh(x + mixed.reshape(batch, -1))
    return [x]


def images(steps):
    """Filter, open and label images of random sizes."""
    from cupyx.scipy import ndimage

    sizes, rng, results = random.Random(1), cp.random.RandomState(1), []
    for _ in range(steps):
        image = rng.random_sample((sizes.randint(512, 4096), sizes.randint(512, 4096)), dtype="f")
        smooth = ndimage.gaussian_filter(image, 3)
        edges = cp.hypot(ndimage.sobel(smooth, 0), ndimage.sobel(smooth, 1))
        mask = ndimage.binary_opening(smooth > smooth.mean(), iterations=2, brute_force=True)
        labels, count = ndimage.label(mask)
        areas = cp.bincount(labels.ravel(), minlength=count + 1)
        results += [cp.sort(areas)[-5:].copy(), edges.max()]
    return results


def signals(steps):
    """FFT convolution and spectrograms of random lengths."""
    from cupyx.scipy import signal

    sizes, rng, results = random.Random(2), cp.random.RandomState(2), []
    for _ in range(steps):
        samples = rng.standard_normal(sizes.randint(1 << 18, 1 << 24), dtype="f")
        taps = cp.hanning(sizes.randint(64, 2048)).astype("f")
        filtered = signal.fftconvolve(samples, taps / taps.sum(), mode="same")
        power = signal.spectrogram(filtered, nperseg=1024)[2]
        results.append(cp.log1p(power).max(axis=1))
    return results


def tables(steps):
    """Filter, group and sort columns of random lengths."""
    sizes, rng, results = random.Random(3), cp.random.RandomState(3), []
    for _ in range(steps):
        rows = sizes.randint(500_000, 30_000_000)
        keys = (rng.random_sample(rows, dtype="f") * 100_000).astype("i")
        values = (rng.random_sample(rows) * 1000).astype("l")
        kept = values > sizes.randint(100, 800)
        keys, values = keys[kept], values[kept]
        order = cp.argsort(keys)
        keys, running = keys[order], cp.cumsum(values[order])
        last = cp.flatnonzero(cp.diff(keys, append=-1))
        results.append(cp.sort(cp.diff(running[last], prepend=0))[-10:].copy())
    return results


def stencil(steps):
    """A heat equation with fixed shapes."""
    u = cp.random.RandomState(4).random_sample((256,) * 3, dtype="f")
    for _ in range(steps):
        around = sum(cp.roll(u, step, axis) for step in (1, -1) for axis in range(3))
        u = u + 0.1 * (around - 6 * u)
    return [u[::16, ::16, ::16].copy()]


def tomography(steps):
    """httomolibgpu's pipeline, on blocks of projections. It trims the pool as it goes."""
    sys.modules.setdefault("httomolibgpu.recon.algorithm", Mock())  # It needs the ASTRA toolbox.
    from httomolibgpu.prep import normalize, phase, stripe
    from httomolibgpu.recon.rotation import find_center_vo

    rng, results = cp.random.RandomState(5), []
    for step in range(steps):
        shape = 900, 24 + 4 * (step % 3), 1280
        raw = (rng.random_sample(shape, dtype="f") * 20_000 + 10_000).astype("H")
        flats, darks = (cp.full((10, *shape[1:]), level, "H") for level in (40_000, 100))
        data = normalize.dark_flat_field_correction(raw, flats, darks)
        data = stripe.remove_stripe_fw(normalize.minus_log(data))
        data = phase.paganin_filter(cp.abs(data) + 1)
        results += [cp.asarray(find_center_vo(data)), data.max(axis=(0, 2))]
        cp.get_default_memory_pool().free_all_blocks()
    return results
