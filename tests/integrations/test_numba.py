"""Numba's memory manager: over the host backend, and in Numba's own context on a GPU."""

import os
import textwrap
from types import SimpleNamespace

import pytest

import allocator
from tests.rigs import KiB, MiB, run_python

driver = pytest.importorskip("numba.cuda.cudadrv.driver")
from allocator.integrations import numba as integration  # noqa: E402

SIZE = 4 * MiB


class Context:
    device = SimpleNamespace(id=0)


@pytest.fixture
def connect(host, monkeypatch):
    def manager(**options):
        monkeypatch.setattr(integration, "_pool", host.pool(**options))
        made = integration.MemoryManager(context=Context())
        made.initialize()
        return made, host.pools[-1]

    return manager


def test_a_block_lives_as_long_as_any_view(connect):
    manager, pool = connect()
    memory = manager.memalloc(1000)
    view = memory.view(100, 200)
    assert (memory.size, view.device_pointer_value - memory.device_pointer_value) == (1000, 100)
    del memory
    assert pool.stats().requested_bytes == 1000
    del view
    assert (pool.stats().requested_bytes, len(manager.allocations)) == (0, 0)
    assert manager.memalloc(0).device_pointer_value is None


def test_a_block_is_safe_on_any_stream(host, connect):
    manager, pool = connect()

    for value in range(1, 30):
        # Each is dropped with a read still queued, on a stream of its own.
        block = host.filled(pool, SIZE, 99)
        host.expect(block.ptr, SIZE, 99)
        del block
        memory = manager.memalloc(SIZE)
        with host.new_stream() as stream:
            host.fill(memory.device_pointer_value, SIZE, value)
            stream.synchronize()
            host.expect(memory.device_pointer_value, SIZE, value)
        del memory
        host.current_stream().synchronize()
    assert host.mismatches() == 0
    assert pool.stats().peak_reserved_bytes <= 80 * MiB


def test_each_library_gets_what_the_other_freed(connect):
    manager, pool = connect(limit="8MiB")
    for _ in range(2):
        pool.malloc(6 * MiB)
        memory = manager.memalloc(6 * MiB)
        with pytest.raises(allocator.OutOfMemoryError):
            manager.memalloc(6 * MiB)
        del memory
    assert pool.stats().failures == 2


def test_memory_info_counts_the_cache_as_free(connect):
    manager, pool = connect(limit="64MiB")
    pool.malloc(16 * MiB)
    memory = manager.memalloc(SIZE)
    assert manager.get_memory_info() == (64 * MiB - memory.size, 64 * MiB)


@pytest.mark.growth("chunks")
def test_cleanup_can_be_deferred(connect):
    manager, pool = connect()
    with manager.defer_cleanup():
        with manager.defer_cleanup():
            manager.memalloc(KiB)
        assert pool.stats().allocated_bytes == KiB
    assert pool.stats().allocated_bytes == 0


@pytest.mark.parametrize("release", ["adaptive", "never"])
def test_reset_frees_everything_and_can_come_first(connect, release):
    integration.MemoryManager(context=Context()).reset()
    manager, pool = connect(release=release)
    memory = manager.memalloc(SIZE)
    manager.reset()
    assert pool.total_bytes() == 0
    again = manager.memalloc(SIZE)
    del memory
    assert pool.stats().requested_bytes == again.size


@pytest.mark.growth("virtual")
def test_ipc_from_pages_is_refused_clearly(connect):
    manager, _ = connect()
    with pytest.raises(RuntimeError, match='needs growth="chunks"'):
        manager.get_ipc_handle(manager.memalloc(KiB))


def test_ipc_from_a_tag_is_refused_clearly(connect):
    manager, _ = connect()
    with allocator.tagged("a"), pytest.raises(RuntimeError, match="CUDA IPC needs"):
        manager.get_ipc_handle(manager.memalloc(KiB))


def test_numba_accepts_it_and_finds_it_by_name(monkeypatch):
    monkeypatch.setattr(driver, "_memory_manager", None)
    monkeypatch.setattr(driver.config, "CUDA_MEMORY_MANAGER", "allocator")
    assert type(driver.Context(None, None).memory_manager) is integration.MemoryManager


def test_a_mistake_is_named(monkeypatch):
    with pytest.raises(ValueError, match="host memory, which Numba"):
        allocator.install_numba(allocator.Allocator(backend="host"))
    monkeypatch.setattr(driver.driver, "devices", {0: SimpleNamespace(primary_context=Context())})
    with pytest.raises(RuntimeError, match="already used the GPU"):
        allocator.install_numba()


ON_A_GPU = """
import sys, warnings
warnings.filterwarnings("ignore", ".*(Grid size|under-utilization)")
import cupy as cp, numpy as np
from numba import cuda
import allocator

vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs it, and NumPy 2.5 has none.
MiB = 1 << 20
pool = allocator.install(growth=sys.argv[1], limit="1GiB")
"""


@pytest.mark.gpu
@pytest.mark.parametrize("by_name", [False, True])
def test_kernels_share_the_memory_with_cupy(growth, by_name):
    source = f"""
        if not {by_name}:
            allocator.install_numba()

        @cuda.jit
        def double(x):
            x[cuda.grid(1)] *= 2

        for _ in range(2):
            cp.ones(800 * MiB, "b")
            cuda.device_array(800 * MiB, "b")
        stream = cuda.stream()
        x = cuda.to_device(np.ones(MiB, "f"), stream)
        double[MiB // 256, 256, stream](x)
        stream.synchronize()
        print(pool.stats().requested_bytes // MiB)
        view, imported = cp.asarray(x[8:]), cuda.as_cuda_array(cp.full(MiB, 3, "f"))
        del x
        pool.trim()
        bystanders = [cp.full(MiB, 7, "f") for _ in range(8)]
        print(int(view.max()), int(imported.copy_to_host().max()))
    """
    env = {**os.environ, "NUMBA_CUDA_MEMORY_MANAGER": "allocator" if by_name else "default"}
    output = run_python(ON_A_GPU + textwrap.dedent(source), growth, env=env)
    assert output.split() == ["4", "2", "3"]


@pytest.mark.gpu
def test_another_process_opens_an_array_in_the_middle_of_a_chunk():
    source = """
        import pickle, subprocess
        allocator.install_numba()
        arrays = [cuda.to_device(np.full(1000, value)) for value in range(3)]
        handle = arrays[1].get_ipc_handle()
        reader = '''if True:
            import pickle, sys
            from numba import cuda
            cuda.current_context()
            with pickle.load(sys.stdin.buffer) as array:
                print(*set(array.copy_to_host().tolist()))
        '''
        subprocess.run([sys.executable, "-c", reader], input=pickle.dumps(handle), check=True)
    """
    assert run_python(ON_A_GPU + textwrap.dedent(source), "chunks") == "1\n"
