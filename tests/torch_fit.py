"""Applies every patch to the installed PyTorch, and fails at a misfit.

PyTorch's CUDA build imports without a GPU. This needs a process of its own: `make fit-torch` runs
it on the newest PyTorch.
"""

import contextlib
import contextvars
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import allocator
from allocator.diagnostics import holders
from allocator.heap._fast_path import current_tag
from allocator.integrations import torch as integration
from allocator.integrations.torch.patches import Patch
from allocator.support._driver_table import DriverTable


def check_statistics_and_history(pool):
    kept = pool.malloc(4 << 20)
    with mock.patch("torch.cuda.memory.is_initialized", return_value=True):
        assert "4096 KiB" in torch.cuda.memory_summary(0)
    allocated = torch._C._accelerator_getDeviceStats(0)["allocated_bytes"]
    assert allocated["all"]["current"] == kept.mem.size
    torch.cuda.memory._record_memory_history(max_entries=100)
    pool.malloc(100)
    assert torch.cuda.memory._snapshot()["device_traces"][0][-1]["action"] == "free_completed"
    torch.cuda.memory._record_memory_history(False)
    with pytest.raises(RuntimeError, match="cupy-allocator: a memory pool's state"):
        torch._C._cuda_getCheckpointState(0, (0, 1))
    torch.cuda.caching_allocator_delete(0)


def check_mem_pool():
    pool = torch.cuda.MemPool()
    assert isinstance(pool, torch.cuda.MemPool)
    for name, member in vars(torch.cuda.MemPool).items():
        assert name[0] == "_" or isinstance(member, classmethod) or hasattr(pool, name), name
    assert pool.snapshot() == []
    graphs = torch.cuda.graphs
    if hasattr(graphs, "_get_pool_id"):  # A graph takes the pool itself from 2.14.
        assert graphs._get_pool_id(pool) == pool.id
    for is_capturing in (False, True):
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                mock.patch("torch.cuda.is_current_stream_capturing", return_value=is_capturing)
            )
            if hasattr(kind := torch.cuda.CUDAGraph, "get_currently_capturing_graph"):
                graph = SimpleNamespace(_retain_pool=lambda pool: kind._retain_pool(None, pool))
                stack.enter_context(
                    mock.patch.object(kind, "get_currently_capturing_graph", return_value=graph)
                )
            stack.enter_context(torch.cuda.use_mem_pool(pool, 0))


def check_symmetric_memory():
    import torch.distributed._symmetric_memory as symmetric

    with mock.patch.object(symmetric, "_SymmetricMemory") as compiled:
        assert symmetric.empty(8, device="cuda:0") is compiled.empty_strided_p2p.return_value


def check_backward_tags():
    """A thread with no tag of its own stands for one of the device's."""
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(contextvars.Context().run(current_tag)))
    with allocator.tagged("a"):
        (x * 2).backward()
        torch.autograd.grad([x * 2, torch.autograd.graph.get_gradient_edge(x * 3)], x, [x, x])
        torch.func.grad(torch.sin)(torch.ones(()))
        contextvars.Context().run((x * 2).backward)
    assert seen == ["a", "a", None], seen


def check_views():
    """The search for holders may run inside an operator, where new tensors are never views."""
    base = torch.ones(9)
    views = [holders._FoundArray(view, 0, 0, None) for view in (base[:2], base[2:4])]
    with torch._C._AutoDispatchBelowADInplaceOrView():
        assert not holders._are_alone(views, is_complete=False)
        del base
        assert holders._are_alone(views, is_complete=False)


def main():
    assert torch.version.cuda, "this needs a CUDA build of PyTorch"
    warnings.simplefilter("error", RuntimeWarning)
    checked, report, symbols = set(), Patch.report, Patch.symbols
    Patch.report = lambda patch, verdict: checked.add(patch) or report(patch, verdict)
    Patch.symbols = lambda patch, *names: checked.add(patch) or symbols(patch, *names)
    pool = allocator.Allocator(backend="host")
    handles = SimpleNamespace(functions=lambda: DriverTable(lambda *_: 0))
    integration._patch(torch, pool, integration._connect(torch, pool, handles))
    from torch._dynamo.backends import cudagraphs  # noqa: F401
    from torch._inductor.output_code import CompiledFxGraph

    assert hasattr(CompiledFxGraph.post_compile, "__wrapped__")
    check_statistics_and_history(pool)
    check_backward_tags()
    check_views()
    check_mem_pool()
    check_symmetric_memory()
    assert checked == set(Patch), f"this program must apply these too: {set(Patch) - checked}"
    print(f"PyTorch {torch.__version__}: every patch fits")


if __name__ == "__main__":
    main()
