"""Threads, the garbage collector, fork, exit and import, each in a process of its own."""

import os
import re

import pytest

import allocator
from tests.rigs import run_python


def test_threads_make_cyclic_garbage_while_trimming(rig):
    source = """
        import gc, random, sys, threading
        from concurrent.futures import ThreadPoolExecutor
        from tests.rigs import CudaRig, HostRig, MiB

        rig = HostRig() if sys.argv[1] == "host" else CudaRig()
        rig.growth = sys.argv[2]
        pool = rig.pool()

        class Cycle:
            def __init__(self, block):
                self.block, self.cycle = block, self

            def __del__(self):
                pool.malloc(3 * MiB)

        def work(seed):
            rng, other = random.Random(seed), rig.new_stream()
            with rig.new_stream():
                for step in range(400):
                    size = rng.choice([100, 5000, 70000, 2 * MiB])
                    block = Cycle(rig.filled(pool, size, seed)).block
                    if step % 7 == 0:
                        pool.record_stream(block, other)
                    if step % 10 == 0:
                        pool.trim()
                    rig.expect(block.ptr, size, seed)

        gc.collect()
        gc.freeze()
        gc.set_threshold(1, 1, 1)
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(work, range(8)))
        gc.collect()
        mismatches = rig.mismatches()
        pool.check()
        pool.trim()
        stats = pool.stats()
        print(mismatches, stats.requested_bytes, stats.reserved_bytes, stats.allocs - stats.frees)
    """
    assert run_python(source, rig.name, rig.growth).split() == ["0"] * 4


def test_exit_and_fork_with_live_arrays(rig):
    source = """
        import gc, os, sys, threading, time, warnings
        from tests.rigs import CudaRig, HostRig, MiB

        warnings.filterwarnings("ignore", ".*fork")
        rig = HostRig() if sys.argv[1] == "host" else CudaRig()
        rig.growth = sys.argv[2]
        pools = [rig.pool(), rig.pool(release="after_free")]
        blocks = [rig.filled(pool, size, 9) for pool in pools for size in (100, 4 * MiB)]
        stream = rig.current_stream()
        pools[0].record_stream(blocks[0], stream)
        rig.synchronize()
        if not (child := os.fork()):
            del blocks, pools, rig.pools
            gc.collect()
            os._exit(0)
        print(os.waitpid(child, 0)[1], rig.holds(blocks[1], 4 * MiB, 9))

        def churn():
            while True:
                pools[0].malloc(100)
                time.sleep(0)

        threading.Thread(target=churn, daemon=True).start()
        blocks.append(blocks)
    """
    assert run_python(source, rig.name, rig.growth).split() == ["0", "True"]


def test_importing_makes_no_cuda_call(cp):
    source = """
        import ctypes
        import allocator

        try:
            driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            print("untouched")  # With no driver, a call would have raised.
        else:
            not_initialized = 3
            status = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
            print("untouched" if status == not_initialized else status)
    """
    assert run_python(source) == "untouched\n"


def test_an_integration_is_imported_only_when_used_and_names_its_extra():
    source = """
        import sys
        import allocator
        from allocator import *

        print(*{"torch", "numba", "distributed", "pytest"} & set(sys.modules))
        sys.modules.update(torch=None, numba=None, distributed=None)
        for name in ("install_torch", "install_numba", "DaskPlugin"):
            try:
                getattr(allocator, name)()
            except ImportError as error:
                print(str(error).split()[-1])
    """
    assert run_python(source).split() == ["[torch].", "[numba].", "[dask]."]


def test_without_cupy_the_host_backend_works_and_errors_say_what_to_install():
    source = """
        import sys
        sys.modules["cupy"] = None
        import allocator

        pool = allocator.Allocator(backend="host", limit="4MiB")
        block = pool.malloc(1000)
        print(block.ptr % 512, block.mem.size, pool.used_bytes())
        del block
        print(pool.used_bytes())
        for fails in (allocator.Allocator, allocator.install, lambda: pool.malloc(1 << 30)):
            try:
                fails()
            except (ImportError, MemoryError) as error:
                print(str(error).splitlines()[0])
    """
    block, used, built, installed, full = run_python(source).splitlines()
    assert (block, used) == ("0 1024 1024", "0")
    for message in (built, installed):
        assert "[cuda13]" in message
        assert 'backend="host"' in message
    assert full.startswith("Out of memory allocating 1,073,741,824 bytes")


def test_a_rocm_build_is_told_that_it_is_unsupported(cp, monkeypatch):
    monkeypatch.setattr(cp.cuda.runtime, "is_hip", True)
    with pytest.raises(RuntimeError, match="ROCm, which is not supported") as caught:
        allocator.Allocator()
    assert "nstall" not in str(caught.value)


@pytest.mark.growth("chunks")
def test_the_demo_runs_and_says_where(rig, cp):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if rig.name == "host" else {}
    source = "import runpy; runpy.run_module('allocator', run_name='__main__')"
    output = run_python(source, "demo", env={**os.environ, "COLUMNS": "200", **hidden})
    assert ("No GPU" in output) == (rig.name == "host") != ("CuPy's pool" in output)
    results = [line.split("│")[5] for line in output.splitlines() if " ms " in line]
    assert len(results) == 2
    assert results[0] == results[1]
    assert re.search(r"this allocator +│ 0 of 4", output)
    assert re.search(r"one pool id +│ [^│]+│ 0 of 8", output)
