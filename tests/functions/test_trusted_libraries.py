"""What a graphed function does with CuPy's, PyTorch's and other packages' state, on a GPU."""

import warnings

import numpy as np
import pytest

import allocator
from allocator import eager, graphed, pure
from tests.rigs import run_python

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _installed(cp):
    allocator.install()


def test_a_global_changes_in_a_function_with_a_cut(cp):
    fast, a = graphed(lambda a: cp.linalg.svd(a)[1] * rate), cp.eye(4)
    for rate in (1, 1, 1, 3, 3, 3):
        assert fast(a).tolist() == [rate] * 4
    assert (fast.stats().replays, fast.stats().cuts) == (2, 1)


def test_a_cut_that_raises_past_a_handler(cp):
    def step(a):
        try:
            return cp.linalg.eigvalsh(a)
        finally:
            a += 1

    fast = graphed(step)
    assert [fast(cp.eye(2)).tolist() for _ in range(4)] == [[1, 1]] * 4
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cupy.linalg._eigenvalue._syevd", lambda *_: 1 / 0)
        with pytest.raises(RuntimeError, match=r"cannot run the `try`.*test_trusted_libraries"):
            fast(cp.eye(2))


def test_errstate_that_is_set_later(cp):
    import cupyx

    fast = graphed(lambda a: cp.linalg.cholesky(a))
    assert [fast(cp.eye(3))[0, 0] for _ in range(4)] == [1] * 4
    with cupyx.errstate(linalg="raise"), pytest.raises(np.linalg.LinAlgError):
        fast(-cp.eye(3))
    assert (fast(cp.eye(3))[0, 0], fast.stats().replays) == (1, 3)


@pytest.mark.parametrize("how", ["raw", "marked pure", "the legacy stream", "synchronous"])
def test_work_on_a_bare_stream_handle(cp, how):
    def step(x, y):
        if how == "synchronous":
            cp.cuda.runtime.memcpy(y.data.ptr, x.data.ptr, x.nbytes, 3)
        else:
            copy(y.data.ptr, x.data.ptr, x.nbytes, 3, handle)
        return y + 1

    stream, fast = cp.cuda.Stream(), graphed(step)
    copy = cp.cuda.runtime.memcpyAsync if how == "raw" else pure(cp.cuda.runtime.memcpyAsync)
    handle = 0 if how == "the legacy stream" else stream.ptr
    expected = pytest.warns(RuntimeWarning) if handle else pytest.raises(RuntimeError)
    with stream, expected:
        assert [fast(cp.full(4, n), cp.zeros(4, int))[0] for n in range(6)] == [*range(1, 7)]


def test_a_launcher_on_the_current_stream_replays_on_new_arrays(cp):
    def step(x):
        y = cp.empty_like(x)
        copy(y.data.ptr, x.data.ptr, x.nbytes, 3, cp.cuda.get_current_stream().ptr)
        return y + 1

    fast, copy = graphed(step), pure(cp.cuda.runtime.memcpyAsync)
    inputs = [cp.full(4, n) for n in range(9)]
    assert ([fast(x)[0] for x in inputs], fast.stats().replays) == ([*range(1, 10)], 7)


def test_an_eager_call_hands_out_rows_of_a_table(cp):
    def step(x):
        row = eager(next)(rows)
        row += x
        return row[::-1] * 2, row

    table, fast = cp.zeros((9, 1001), "f"), graphed(step)
    rows = iter(table)
    for n in range(9):
        doubled, row = fast(cp.full(1001, n, "f"))
        assert (doubled.max(), row.data.ptr) == (2 * n, table[n].data.ptr)
    assert (table[:, 0].tolist(), fast.stats().replays) == ([*range(9)], 7)


def test_an_eager_upload_is_a_new_array_in_every_replay(cp):
    rng = np.random.default_rng(0)
    for size in (1, 1000, 1 << 20):
        fast = graphed(lambda size: eager(lambda: cp.asarray(rng.random(size)))() + 1)
        assert len({float(fast(size)[0]) for _ in range(30)}) == 30
        assert fast.stats().replays == 28


def test_a_generator_that_is_made_in_the_function(cp):
    fast = graphed(lambda: cp.random.default_rng().random(4))
    with pytest.warns(RuntimeWarning, match="default_rng"):
        assert len({fast().get().tobytes() for _ in range(6)}) == 6


_TORCH = """
import warnings, cupy as cp, torch, allocator
allocator.install()
warnings.simplefilter("ignore")

class Scaled(torch.nn.Module):
    def forward(self, x):
        return x * (2 if self.training else 3)

def through(function, x, *others):
    y = cp.empty_like(x)
    with torch.cuda.stream(torch.cuda.ExternalStream(cp.cuda.get_current_stream().ptr)):
        result = function(torch.as_tensor(x, device="cuda"), *others)
        torch.from_dlpack(y).copy_(result)
    return y

def compare(name, function, change, *others):
    outcomes = []
    for run in (fast := allocator.graphed(through), through):
        torch.manual_seed(0)
        outcomes.append([])
        for n in range(12):
            given = change(n) or ()
            outcomes[-1].append(run(function, cp.full(8, n, "f"), *given).tolist())
    print(name, outcomes[0] == outcomes[1], fast.stats().replays)

with cp.cuda.Stream(), torch.no_grad():
    compare("first", torch.neg, lambda n: None)  # PyTorch starts CUDA in its first call.
    model = torch.nn.Sequential(Scaled(), torch.nn.ReLU())
    compare("mode", model, lambda n: model.train(n < 6) and None)
    dropout = torch.nn.Dropout()
    compare("dropout", dropout, lambda n: dropout.train(n >= 6) and None)
    compare("host draw", lambda x: x + torch.rand(1).item(), lambda n: None)
    tensors = [torch.full((8,), n, device="cuda") for n in range(2)]
    compare("tensors", lambda x, t: torch.add(x, t), lambda n: [tensors[n // 6]])
    number = torch.zeros(())
    compare("host tensor", lambda x: x + number.item(), lambda n: [number.fill_(n // 6)][:0])
    norm = torch.nn.LayerNorm(8).cuda()
    compare("weights", norm, lambda n: [norm.bias.fill_(n)][:0])
"""


def test_pytorchs_modules_tensors_and_generators():
    pytest.importorskip("torch")
    assert run_python(_TORCH).splitlines() == [
        *("first True 9", "mode True 8", "dropout True 4", "host draw True 0", "tensors True 8"),
        *("host tensor True 8", "weights True 10"),
    ]


def test_a_setting_of_sigpys_is_changed(cp):
    prox = pytest.importorskip("sigpy").prox.L1Reg([64], 0.1)
    fast, x = graphed(lambda x: prox(1.0, x)), cp.linspace(-1, 1, 64)
    for prox.lamda in [0.1] * 5 + [0.5] * 5:
        assert (fast(x) == prox(1.0, x)).all()
    assert fast.stats().replays >= 5


def test_a_step_of_pyproximals(cp):
    pylops, pyproximal = map(pytest.importorskip, ("pylops", "pyproximal"))

    def solve(wrap):
        solver = pyproximal.optimization.cls_primal.LinearizedADMM()
        data, operator = cp.linspace(0, 1, 64) ** 2, pylops.FirstDerivative(64)
        proxes = pyproximal.L2(b=data), pyproximal.L1(sigma=0.1)
        x, z = solver.setup(*proxes, operator, cp.zeros(64), tau=1.0, mu=0.2, niter=20)
        step = wrap(solver.step)
        for _ in range(20):
            x, z = step(x, z)
        return x.tolist(), solver.iiter, operator.matvec_count

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        assert solve(graphed) == solve(lambda f: f)
