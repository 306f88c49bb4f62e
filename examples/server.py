"""A small server that graphs a model at many batch sizes, in one ordered pool.

Each size has two graphs. The first uploads the requests and runs the encoder. The second runs the
classifier and downloads its answers. The features that pass between them are dropped once both are
captured, so every size uses the same memory for them.
"""

import bisect

import cupy as cp
import cupyx
import numpy as np

import allocator

INPUTS, WIDTH, CLASSES = 256, 4096, 10
BATCH_SIZES = range(512, 8193, 512)


def make_weights(seed=0):
    rng = np.random.default_rng(seed)
    shapes = (INPUTS, WIDTH), (WIDTH, WIDTH), (WIDTH, CLASSES)
    return [rng.standard_normal(shape, "f") / np.float32(shape[0] ** 0.5) for shape in shapes]


def encode(xp, weights, x):
    return xp.tanh(xp.tanh(x @ weights[0]) @ weights[1])


def classify(weights, features):
    return features @ weights[2]


class Server:
    """Answers a batch of any size with the graphs of the next size up."""

    def __init__(self, weights, batch_sizes=BATCH_SIZES):
        self.weights = [cp.asarray(each) for each in weights]
        self.sizes = sorted(batch_sizes)
        self.requests = cupyx.zeros_pinned((self.sizes[-1], INPUTS), "f")
        self.answers = cupyx.zeros_pinned((self.sizes[-1], CLASSES), "f")
        self.stream = cp.cuda.Stream(non_blocking=True)
        classify(
            self.weights, encode(cp, self.weights, cp.zeros((1, INPUTS), "f"))
        ).get()  # Warm up.
        pool_id = allocator.new_pool_id(ordered=True)
        self.graphs = {size: self.capture(size, pool_id) for size in batch_sizes}

    def capture(self, size, pool_id):
        with allocator.capture(pool_id) as encoder:
            x = cp.empty((size, INPUTS), "f")
            x.set(self.requests[:size])
            features = encode(cp, self.weights, x)
        with allocator.capture(pool_id) as classifier:
            classify(self.weights, features).get(out=self.answers[:size], blocking=False)
        return encoder, classifier

    def answer(self, batch):
        self.requests[: len(batch)] = batch
        for graph in self.graphs[self.sizes[bisect.bisect_left(self.sizes, len(batch))]]:
            graph.launch(self.stream)
        self.stream.synchronize()
        return self.answers[: len(batch)].copy()


if __name__ == "__main__":
    pool, weights, rng = allocator.install(), make_weights(), np.random.default_rng(1)
    server = Server(weights)
    for size in (100, 8000, 700, 3000):
        batch = rng.standard_normal((size, INPUTS), "f")
        expected = classify(weights, encode(np, weights, batch[-100:]))
        assert np.allclose(server.answer(batch)[-100:], expected, atol=1e-3)
    print(pool.stats())
