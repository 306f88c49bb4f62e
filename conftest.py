"""Skips what is marked `gpu` where there is none, in the tests and the benchmarks alike."""

import pytest

from allocator.device.select import why_no_gpu


def pytest_collection_modifyitems(items):
    reason = why_no_gpu()
    for item in items:
        if reason and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {reason.split('. ')[0]}"))


@pytest.fixture(autouse=True)
def _no_limit_from_the_environment(monkeypatch):
    monkeypatch.delenv("CUPY_GPU_MEMORY_LIMIT", raising=False)
