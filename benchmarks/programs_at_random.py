"""Made-up array programs, on which the policy's constants are chosen."""

import math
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


def _log_uniform(rng, low, high):
    return int(math.exp(rng.uniform(math.log(low), math.log(high))))


def random_pass(malloc, seed):
    """One pass of a short loop, which is the same for the same seed. It returns its last array."""
    rng, live = random.Random(seed), []
    width, largest = rng.choice([2, 4, 10, 40]), rng.choice([16, 64, 512]) * MiB
    for _ in range(rng.choice([5, 30, 100])):
        while live and (len(live) >= width or rng.random() < 0.35):
            live.pop(rng.randrange(len(live)))
        live.append(malloc(_log_uniform(rng, MiB / 16, largest)))
    return live[-1]


def random_loop(malloc, seed):
    """Twelve passes of a short loop. For odd seeds, each pass carries an array into the next."""
    carried = []
    for _ in range(12):
        carried[:] = [random_pass(malloc, seed)][: seed % 2]


def random_stages(malloc, seed):
    """A few stages, each of which fills about the same memory with arrays of its own size."""
    rng, kept = random.Random(seed), []
    total = _log_uniform(rng, 100 * MiB, 6144 * MiB)
    for _ in range(rng.randint(2, 5)):
        arrays = _random_stage(malloc, rng, total)
        if rng.random() < 0.5:
            kept += arrays[:: rng.choice([4, 10])]
        del arrays


def _random_stage(malloc, rng, total):
    count, spread = _log_uniform(rng, 2, 150), rng.choice([0, 0.1, 0.5])
    usual = max(total // count, 2 * MiB)

    def size():
        return int(usual * (1 - spread * rng.random()))

    arrays = [malloc(size()) for _ in range(count)]
    match rng.choice(["keep", "thin out", "replace", "queue", "shrink"]):
        case "thin out":
            arrays = arrays[:: rng.choice([2, 3, 8])]
            malloc(usual * (count - len(arrays)))
        case "replace":
            for _ in range(4 * count):
                arrays[rng.randrange(count)] = malloc(size())
        case "queue":
            for _ in range(3 * count):
                arrays = [*arrays[1:], malloc(size())]
        case "shrink":
            for index in range(count):
                temporary = malloc(2 * size())
                arrays[index] = malloc(size() // 2)
                del temporary
    return arrays
