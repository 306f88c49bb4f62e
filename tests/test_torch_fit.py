"""The patches against the installed PyTorch. Its CUDA build imports without a GPU."""

import importlib.util

import pytest

from tests.rigs import run_python

SOURCE = """
    import warnings
    from types import SimpleNamespace
    from unittest import mock
    import pytest, torch, allocator
    from allocator.integrations import torch as integration

    if not torch.version.cuda:
        raise SystemExit(print("no CUDA"))
    warnings.simplefilter("error", RuntimeWarning)
    pool = allocator.Allocator(backend="host")
    handles = SimpleNamespace(functions=lambda: (0, 0, 0))
    integration._patch(torch, pool, integration._connect(torch, pool, handles))
    import torch._dynamo.backends.cudagraphs, torch._inductor.output_code

    assert hasattr(torch._inductor.output_code.CompiledFxGraph.post_compile, "__wrapped__")
    kept = pool.malloc(4 << 20)
    with mock.patch("torch.cuda.memory.is_initialized", lambda: True):
        assert "4096 KiB" in torch.cuda.memory_summary(0)
    assert torch._C._accelerator_getDeviceStats(0)["allocated_bytes"]["all"]["current"] == 4 << 20
    torch.cuda.memory._record_memory_history(max_entries=100)
    pool.malloc(100)
    assert torch.cuda.memory._snapshot()["device_traces"][0][-1]["action"] == "free_completed"
    torch.cuda.memory._record_memory_history(False)
    assert torch.cuda.MemPool().snapshot() == []
    with pytest.raises(RuntimeError, match="cupy-allocator: a memory pool's state"):
        torch._C._cuda_getCheckpointState(0, (0, 1))
    torch.cuda.caching_allocator_delete(0)
    print("fits")
"""


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_every_patch_fits():
    if (output := run_python(SOURCE)) == "no CUDA\n":
        pytest.skip("needs a CUDA build of PyTorch")
    assert output == "fits\n"
