"""PyTorch itself, on a GPU. Its allocator is set once, so each test has a process of its own."""

import importlib.util
import textwrap

import pytest

from tests.rigs import run_python

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch"),
]

PRELUDE = """
import gc, sys
import cupy as cp, pytest, torch
import allocator

MiB = 1 << 20
pool = allocator.install(growth=sys.argv[1], limit="1GiB")
assert allocator.install_torch() is pool is allocator.install_torch(pool)

def full(value, size=4 * MiB):
    return torch.full((size // 4,), float(value), device="cuda")

def stall():
    torch.cuda._sleep(400_000_000)

# Loading a kernel waits for the device, which would hide a race.
torch.cuda._sleep(1), (full(1) * 2 + 1).clone()
torch.cuda.synchronize()
"""


@pytest.fixture
def run(growth):
    return lambda source: run_python(PRELUDE + textwrap.dedent(source), growth).split()


def test_what_one_library_frees_the_other_uses(run):
    source = """
        for _ in range(2):
            array = cp.ones(800 * MiB, "b")
            del array
            tensor = full(2, 800 * MiB)
            print(int(tensor[-1]), pool.stats().requested_bytes // MiB)
            del tensor
        torch.cuda.empty_cache()
        print(pool.total_bytes())
    """
    assert run(source) == ["2", "800", "2", "800", "0"]


def test_running_out_of_memory_raises_on_any_thread(run):
    source = """
        kept = full(3, 600 * MiB)
        with pytest.raises(torch.OutOfMemoryError, match="(?s)CUDA out of memory.*Try"):
            full(0, 600 * MiB)
        x = torch.ones(1, device="cuda", requires_grad=True)
        with pytest.raises(torch.OutOfMemoryError):
            x.expand(200 * MiB)[:1].sum().backward()
        pool.check()
        print(int(kept.min()), int(full(4).max()))
    """
    assert run(source) == ["3", "4"]


def test_a_real_device_refusal_raises_too(run):
    source = """
        kept = full(3)
        taken = cp.cuda.Memory(cp.cuda.Device().mem_info[0] - 256 * MiB)
        with pytest.raises(torch.OutOfMemoryError, match="(?s)CUDA out of memory.*Try"):
            full(0, 600 * MiB)
        del taken
        pool.check()
        print(int(kept.min()), int(full(4, 600 * MiB).max()))
    """
    assert run(source) == ["3", "4"]


@pytest.mark.parametrize("stream", ["torch.cuda.Stream()", "external()"])
def test_record_stream(run, stream):
    source = f"""
        def external():
            global owner
            owner = cp.cuda.Stream(non_blocking=True)
            return torch.cuda.ExternalStream(owner.ptr)

        other, x, seen = {stream}, full(1), full(0)
        torch.cuda.synchronize()
        with torch.cuda.stream(other):
            stall()
            seen.copy_(x)
        x.record_stream(other)
        del x
        print(pool.stats().pending_bytes // MiB)
        bystander = full(7)
        torch.cuda.synchronize()
        print(int(seen.max()))
    """
    assert run(source) == ["4", "1"]


def test_a_graph_freezes_what_it_uses_until_it_is_gone(run):
    source = """
        x, graph = full(1), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x * 2 + 1
        del x
        torch.cuda.empty_cache()
        bystanders = [full(7) for _ in range(8)] + [cp.full(MiB, 7, "f") for _ in range(8)]
        graph.replay()
        print(int(y.min()), int(y.max()), all(bool((each == 7).all()) for each in bystanders))
        print(pool.stats().frozen_bytes >= 8 * MiB)
        torch.cuda.synchronize()
        del graph
        pool.trim()
        print(pool.stats().frozen_bytes)
    """
    assert run(source) == ["3", "3", "True", "True", "0"]


def test_graphed_callables_train_as_eager_ones_do(run):
    source = """
        import copy, warnings
        warnings.simplefilter("ignore", UserWarning)
        eager = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh()).cuda()
        batch = torch.randn(64, 256, device="cuda")
        fast = torch.cuda.make_graphed_callables(copy.deepcopy(eager), (batch.clone(),))
        torch.cuda.empty_cache()
        bystanders = [full(7, size) for size in [256 * 256, 4 * 256 * 256] * 32]
        for model in (eager, fast):
            model(batch).square().sum().backward()
        print(torch.allclose(eager[0].weight.grad, fast[0].weight.grad, atol=1e-4))
        print(all(bool((each == 7).all()) for each in bystanders))
    """
    assert run(source) == ["True", "True"]


def test_a_failed_capture_leaks_nothing(run):
    source = """
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            with pytest.raises(RuntimeError):
                full(1).sum().item()
            with pytest.raises(RuntimeError):
                graph.capture_end()
        gc.collect()
        pool.trim()
        pool.check()
        print(pool.stats().frozen_bytes, pool.stats().pending_bytes)
    """
    assert run(source) == ["0", "0"]


def test_dlpack_keeps_memory_alive_both_ways(run):
    source = """
        tensor = torch.from_dlpack(cp.full(MiB, 1, "f")[8:])
        array = cp.from_dlpack(full(2)[8:])
        pool.trim()
        bystanders = [full(7) for _ in range(8)]
        print(int(tensor.max()), int(array.max()))
        del tensor, array, bystanders
        print(pool.used_bytes())
    """
    assert run(source) == ["1", "2", "0"]


def test_it_is_too_late_once_pytorch_has_used_the_gpu():
    source = """
        import allocator, pytest, torch
        kept = torch.ones(1, device="cuda")
        with pytest.raises(RuntimeError, match="already used the GPU"):
            allocator.install_torch()
        print(int(kept + 1))
    """
    assert run_python(source) == "2\n"
