"""A six-layer transformer decodes with a key-value cache. One graph serves every position."""

import cupy as cp

import allocator

LAYERS, HEADS, WIDTH, LENGTH = 6, 8, 512, 128


def make_layers():
    rng = cp.random.default_rng(0)
    shapes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
    return [[rng.standard_normal(s, "f") / s[0] ** 0.5 for s in shapes] for _ in range(LAYERS)]


def make_cache(batch):
    return cp.zeros((LAYERS, 2, batch, HEADS, LENGTH, WIDTH // HEADS), "f")


def normalized(x):
    x = x - x.mean(axis=-1, keepdims=True)
    return x / cp.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5)


def step(layers, cache, x, pos):
    is_visible = cp.arange(LENGTH) <= pos
    for (project, merge, expand, shrink), (keys, values) in zip(layers, cache, strict=True):
        q, k, v = (normalized(x) @ project).reshape(len(x), 3, HEADS, -1).swapaxes(0, 1)
        keys[:, :, pos] = k
        values[:, :, pos] = v
        scores = cp.where(is_visible, q[:, :, None] @ keys.swapaxes(2, 3) / 8, -1e30)
        weights = cp.exp(scores - scores.max(axis=-1, keepdims=True))
        attended = (weights / weights.sum(axis=-1, keepdims=True)) @ values
        x = x + attended.reshape(x.shape) @ merge
        x = x + cp.maximum(normalized(x) @ expand, 0) @ shrink
    return normalized(x)


def generate(step, layers, batch):
    cache, x = make_cache(batch), cp.sin(cp.arange(batch * WIDTH, dtype="f")).reshape(batch, -1)
    for pos in range(LENGTH):
        x = step(layers, cache, x, pos)
    return x


if __name__ == "__main__":
    allocator.install()
    layers, fast = make_layers(), allocator.graphed(step, dynamic="pos")
    for batch in (1, 4):
        assert cp.allclose(generate(fast, layers, batch), generate(step, layers, batch))
    print(fast.stats())
