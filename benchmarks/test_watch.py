"""What it costs to prove that a replay is right, and to fall back where it is not."""

import time
from functools import partial

import pytest

import allocator
from benchmarks.misses import at_most, within
from benchmarks.peers import OURS, with_peer
from benchmarks.test_functions import best, report, small_kernels

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:.*(runs eagerly|host tests|thrashing)"),
]


class Layer:
    """Six reads and one kernel, as an operator of a solver has."""

    def __init__(self, number):
        self.scale, self.shift, self.name = 1.0, float(number), f"layer {number}"
        self.options = {"is_on": True}

    def apply(self, x):
        is_on = self.name and self.options["is_on"]
        return x + self.scale * self.shift if is_on else x


def network(layers):
    def run(x):
        for layer in layers:
            x = layer.apply(x)
        return x

    return run


def test_checking_600_reads(figures):
    import cupy

    def measure(_):
        layers, x = [*map(Layer, range(100))], cupy.zeros(1024, "f")
        shifts = [layer.shift for layer in layers]

        def without_reads(x):
            for shift in shifts:
                x = x + shift
            return x

        functions = [partial(allocator.graphed(f), x) for f in (network(layers), without_reads)]
        return best(functions, calls=20, rounds=30, wait=False)

    with_reads, without = with_peer(OURS, measure)
    report(figures, "host time with 700 reads, against none", with_reads, without)
    within({"checking 600 reads (us)": ((with_reads - without) * 600 / 700, 20)})


@pytest.mark.parametrize("layers", [4, 100])
def test_a_watched_call(figures, layers):
    import cupy

    def measure(_):
        run, x, times = network([*map(Layer, range(layers))]), cupy.zeros(1024, "f"), []
        for _ in range(20):
            fast, start = allocator.graphed(run), time.perf_counter()
            fast(x)
            times.append((time.perf_counter() - start) * 1e6)
        return min(times), *best([partial(run, x)], calls=5, wait=False)

    name = f"a watched call of {layers} kernels, against eager"
    within({name: (1 / report(figures, name, *with_peer(OURS, measure)), 10)})


@pytest.mark.parametrize("cause", ["a clock", "a counter", "a changing number"])
def test_a_function_that_has_fallen_back(figures, cause):
    import cupy

    def step(x, state, number):
        if cause == "a clock":
            time.time()
        state["count"] += cause == "a counter"
        return small_kernels(x, 4)

    def measure(_):
        x, state, numbers = cupy.zeros(1024, "f"), {"count": 0}, iter(range(10**9))
        changes = cause == "a changing number"
        functions = allocator.graphed(step), step
        return best([lambda f=f: f(x, state, changes * next(numbers)) for f in functions], 100, 100)

    name = f"4 kernels and {cause}, against plain Python"
    at_most(1 / report(figures, name, *with_peer(OURS, measure)), 1.05)


def loops(cupy, effect):
    """For each kind, a small call of ours and the same in plain Python."""
    x, xs, yes = cupy.ones(256, "f"), cupy.ones((50, 256), "f"), cupy.array(True)

    def body(h, x):
        effect()
        return (cupy.tanh(h * x + x),) * 2

    def python_scan(xs):
        h, ys = x, cupy.empty_like(xs)
        for t in range(len(xs)):
            h, ys[t] = body(h, xs[t])
        return h, ys

    def is_small(h):
        return h[0] < limit

    def grow(h):
        effect()
        return (h + 1) * 1

    def python_while():
        h = x
        while is_small(h):
            h = grow(h)
        return h

    limit, xs = (3, xs[:3]) if effect is tuple else (50, xs)
    return {
        "cond": (lambda: allocator.cond(yes, grow, abs, x), lambda: grow(x) if yes else abs(x)),
        "scan": (lambda: allocator.scan(body, x, xs), lambda: python_scan(xs)),
        "while_loop": (lambda: allocator.while_loop(is_small, grow, x), python_while),
    }


@pytest.mark.parametrize("kind", ["cond", "scan", "while_loop"])
def test_a_loop_that_has_fallen_back(figures, kind):
    import cupy

    def measure(_):
        allocator.teardown()
        return best(loops(cupy, time.time)[kind], 100 if kind == "cond" else 2, 100)

    name = f"a {kind} that reads a clock, against plain Python"
    within({name: (1 / report(figures, name, *with_peer(OURS, measure)), 1.15)})


@pytest.mark.parametrize("kind", ["cond", "scan", "while_loop"])
def test_a_small_loop(figures, kind):
    import cupy

    def measure(_):
        allocator.teardown()
        x = cupy.ones(256, "f")
        return best([loops(cupy, tuple)[kind][0], lambda: x + 1], calls=20, rounds=30, wait=False)

    name = f"host time for a small {kind}, against one eager operation"
    at_most(1 / report(figures, name, *with_peer(OURS, measure)), 4)


@pytest.mark.parametrize("package", ["sigpy", "pylops"])
def test_a_watched_step_of_someone_elses_solver(figures, package):
    import cupy

    def sigpys():
        mri = pytest.importorskip("sigpy.mri")
        maps, x = cupy.ones((8, 256, 256), "F"), cupy.ones((256, 256), "F")
        operator = mri.linop.Sense(maps, weights=cupy.ones((256, 256), "f"))
        return lambda: operator.H(operator(x))

    def pylopss():
        pylops, x = pytest.importorskip("pylops"), cupy.ones(512 * 512, "f")
        operator = pylops.Gradient((512, 512), dtype="f") @ pylops.Diagonal(x)
        return lambda: operator.rmatvec(operator.matvec(x))

    def measure(_):
        step, times = (sigpys if package == "sigpy" else pylopss)(), []
        for _ in range(10):
            fast, start = allocator.graphed(step), time.perf_counter()
            fast()
            times.append((time.perf_counter() - start) * 1e6)
        return min(times), *best([step], calls=5)

    name = f"a watched call of {package}'s operators, against eager"
    within({name: (1 / report(figures, name, *with_peer(OURS, measure)), 10)})
