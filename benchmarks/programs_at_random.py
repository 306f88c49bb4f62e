"""Made-up array programs, on which the policy's constants are chosen."""

import random

MiB = 1 << 20
_SHARES = [1 / 64, 1 / 8, 1 / 4, 1 / 4, 1 / 2, 1, 1, 1, 1, 2, 2, 4]


def random_program(malloc, seed, steps=100):
    """A function over a few named arrays, called again and again on inputs of changing size."""
    rng = random.Random(seed)
    scale, names = rng.choice([16, 50, 150, 400]) * MiB, rng.randint(4, 14)
    body = [
        (rng.choice([None, *range(names)]), rng.choice(_SHARES), rng.randrange(2), rng.randrange(3))
        for _ in range(rng.randint(8, 50))
    ]
    kind = rng.choice(["uniform", "uniform", "area", "area", "growing", "wandering", "narrow"])
    kept = [malloc(int(scale * rng.random())) for _ in range(rng.choice([0, 0, 3, 20]))]
    keeps, clears, size, arrays = rng.random() < 0.3, rng.random() < 0.5, 0.5, {}
    for step in range(steps):
        size = {
            "uniform": rng.uniform(0.02, 1),
            "area": rng.uniform(0.12, 1) * rng.uniform(0.12, 1),
            "growing": 0.3 + 0.7 * (step % 400 + 1) / min(steps, 400),
            "wandering": min(max(size * rng.uniform(0.9, 1.11), 0.1), 1),
            "narrow": rng.uniform(0.7, 1),
        }[kind]
        sizes = scale * size, scale * size * rng.uniform(0.2, 1)
        for name, share, which, temporaries in body:
            length = int(sizes[which] * share) + 1
            _temporaries = [malloc(length) for _ in range(temporaries)]
            arrays[name] = malloc(length)
            del _temporaries
        kept += [malloc(int(sizes[0] / 100) + 1)] if keeps else []
        arrays = {} if clears else arrays
