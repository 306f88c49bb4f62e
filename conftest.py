"""What the tests and the benchmarks share, such as skipping `gpu` marks where there is no GPU."""

import gc

import pytest

from allocator.device.select import why_no_gpu


def pytest_collection_modifyitems(items):
    reason = why_no_gpu()
    for item in items:
        if reason and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {reason.split('. ')[0]}"))


def pytest_collection_finish():
    """Keep the many garbage collections of a run from walking pytest's and PyTorch's objects.

    This must follow `why_no_gpu`, which finds CuPy's `stream_storage` through the collector.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_limit_from_the_environment(monkeypatch):
    monkeypatch.delenv("CUPY_GPU_MEMORY_LIMIT", raising=False)
