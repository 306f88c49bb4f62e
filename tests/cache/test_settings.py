"""Every option, the scenarios of Paddle's allocator, and bad input."""

import numpy as np
import pytest

import allocator
from allocator.device.simulator.backend import SimulatedBackend
from tests.rigs import GiB, HostRig, KiB, MiB, cache_of


@pytest.mark.parametrize(
    ("release", "reserved"),
    [("after_free", 0), ("on_demand", 8192), ("before_growth", 8192), ("never", 8192)],
)
@pytest.mark.growth("chunks")
def test_reserved_after_a_free(rig, release, reserved):
    pool = rig.pool(release=release, chunk_size=0)
    pool.malloc(8192)
    assert cache_of(pool).heap.reserved == pool.total_bytes() == reserved


@pytest.mark.parametrize(
    ("release", "expected"),
    [("on_demand", [4096, 8704, 5120]), ("before_growth", [4096, 4608, 5120])],
)
@pytest.mark.growth("chunks")
def test_growth_under_a_limit(rig, release, expected):
    pool = rig.pool(release=release, chunk_size=0, limit=11264)
    for size, reserved in zip((4096, 4608, 5120), expected, strict=True):
        pool.malloc(size)
        assert pool.total_bytes() == reserved


def test_never_releases_even_when_asked(rig):
    pool = rig.pool(release="never", chunk_size=0, limit=8192)
    pool.malloc(4096)
    assert pool.trim() == 0
    with pytest.raises(allocator.OutOfMemoryError, match='other than "never"'):
        pool.malloc(8192)


@pytest.mark.growth("chunks")
def test_only_a_wholly_free_chunk_is_released(rig):
    pool = rig.pool(chunk_size=1024)
    block = pool.malloc(512)
    assert (pool.stats().stranded_bytes, pool.trim()) == (512, 0)
    del block
    assert (pool.stats().stranded_bytes, pool.trim()) == (0, 1024)


@pytest.mark.growth("chunks")
def test_each_kind_has_its_chunk_size_and_preallocation(rig):
    pool = rig.pool(
        small_threshold="1MiB",
        small_chunk_size="2MiB",
        chunk_size="16MiB",
        small_preallocate="2MiB",
        preallocate="20MiB",
    )
    assert pool.total_bytes() == 22 * MiB
    blocks = [pool.malloc(MiB // 2) for _ in range(7)]
    assert pool.total_bytes() == 24 * MiB
    blocks += [pool.malloc(12 * MiB) for _ in range(2)]
    assert pool.total_bytes() == 40 * MiB


def test_preallocated_memory_is_used_whole_and_kept(rig):
    pool = rig.pool(preallocate="256MiB")
    for size in (2, 100, 30, 256, 7):
        pool.malloc(size * MiB)
    assert (pool.stats().cache_misses, pool.stats().device_waits) == (0, 0)
    pool.malloc(300 * MiB)
    assert pool.total_bytes() == pool.trim() == (556 if rig.growth == "chunks" else 300) * MiB


def test_a_preallocation_over_the_limit_is_refused(rig):
    with pytest.raises(allocator.OutOfMemoryError, match=r"limit 1\.00 MiB"):
        rig.pool(preallocate="2MiB", limit="1MiB")


@pytest.mark.parametrize("alignment", [64, 512, 4096])
@pytest.mark.parametrize("padding", [0, 32])
def test_alignment_and_padding(rig, alignment, padding):
    pool = rig.pool(alignment=alignment, padding=padding)
    for size, block in [(size, pool.malloc(size)) for size in (1, 64, 500, 4096, 3 * MiB + 1)]:
        assert block.ptr % alignment == block.mem.size % alignment == 0
        assert size + padding <= block.mem.size < size + padding + alignment


@pytest.mark.parametrize(
    ("given", "size"),
    [
        (4096, 4096),
        (np.int64(4096), 4096),
        ("4096", 4096),
        ("512MiB", 512 * MiB),
        (" 2 GB ", 2 * 10**9),
        ("1.5gib", 3 * GiB // 2),
        ("3kB", 3000),
        ("25%", 2 * GiB),
        ("12.5 %", GiB),
        (0, 0),
    ],
)
def test_sizes(given, size):
    assert HostRig(SimulatedBackend(capacity=8 * GiB)).pool(limit=given).get_limit() == size


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("limit", 0.8, TypeError),
        ("limit", 1e9, TypeError),
        ("limit", True, TypeError),
        ("limit", -1, ValueError),
        ("limit", 1 << 70, ValueError),
        ("limit", "", ValueError),
        ("limit", "0.8", ValueError),
        ("limit", "120%", ValueError),
        ("limit", "512M", ValueError),
        ("limit", "1,5 GB", ValueError),
        ("chunk_size", "big", ValueError),
        ("small_threshold", None, TypeError),
        ("preallocate", [1], TypeError),
        ("padding", "-1", ValueError),
        ("page_size", 2.0, TypeError),
        ("alignment", 100, ValueError),
        ("alignment", "50%", ValueError),
        ("release", "sometimes", ValueError),
        ("growth", "linear", ValueError),
        ("backend", "cpu", ValueError),
        ("wait", -1, ValueError),
        ("wait", float("nan"), ValueError),
        ("wait", "1s", TypeError),
        ("on_out_of_memory", 3, TypeError),
    ],
)
def test_a_bad_option_is_named_with_its_value(name, value, error):
    with pytest.raises(error, match=name) as caught:
        allocator.Allocator(**{"backend": "host", name: value})
    assert repr(value) in str(caught.value)


@pytest.mark.growth("chunks")
def test_the_limit_comes_from_the_environment(rig, monkeypatch):
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", "1048576")
    assert [rig.pool(limit=x).get_limit() for x in (None, 0, "4KiB")] == [MiB, 0, 4 * KiB]
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", "50%")
    assert rig.pool().get_limit() == rig.pool(limit="100%").get_limit() // 2
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", "half")
    with pytest.raises(ValueError, match=r"CUPY_GPU_MEMORY_LIMIT.*'half'"):
        rig.pool()


@pytest.mark.parametrize(
    ("size", "error"),
    [
        (-1, ValueError),
        (-(1 << 80), ValueError),
        (1.0, TypeError),
        ("1", TypeError),
        (None, TypeError),
        (1 << 50, allocator.OutOfMemoryError),
        ((1 << 63) - 1, allocator.OutOfMemoryError),
        (1 << 80, allocator.OutOfMemoryError),
    ],
)
def test_a_bad_request_loses_nothing(rig, size, error):
    pool = rig.pool()
    block = rig.filled(pool, 100, 7)
    with pytest.raises(error, match=r"size|bytes"):
        pool.malloc(size)
    assert pool.used_bytes() == 512
    assert rig.holds(block, 100, 7)


@pytest.mark.parametrize(
    ("device", "error"), [(99, ValueError), (-1, ValueError), ("0", TypeError)]
)
@pytest.mark.growth("chunks")
def test_a_bad_device_is_named(rig, device, error):
    with pytest.raises(error, match="device"):
        rig.pool().stats(device)
