"""Arrays that another library or process holds."""

import pytest

from tests.rigs import CudaRig, MiB, run_python

pytestmark = pytest.mark.gpu


class Exporter:
    """Stands for an array of a library that speaks only the CUDA array interface."""

    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


@pytest.mark.parametrize("how", ["dlpack", "array interface"])
def test_the_consumer_keeps_the_block_alive(cp, growth, how):
    rig = CudaRig()
    pool = rig.current_pool(growth=growth)
    view = cp.full(MiB, 5, "b")[8:]
    imported = cp.from_dlpack(view) if how == "dlpack" else cp.asarray(Exporter(view))
    assert imported.data.ptr == view.data.ptr
    del view
    pool.trim()
    bystanders = rig.bystanders(pool, MiB)
    assert set(imported.get().tolist()) == {5}
    del bystanders
    assert pool.used_bytes() == MiB
    del imported
    assert pool.used_bytes() == 0


def test_a_capsule_that_nobody_consumes_frees_its_block(cp, growth):
    pool = CudaRig().current_pool(growth=growth)
    capsule = cp.empty(MiB, "b").__dlpack__()
    assert pool.used_bytes() == MiB
    del capsule
    assert pool.used_bytes() == 0


def test_another_process_reads_an_array_in_the_middle_of_a_chunk(cp):
    from cuda.bindings import driver

    pool = CudaRig().current_pool()
    arrays = [cp.full(1000, value, "b") for value in range(3)]
    _, start, size = driver.cuMemGetAddressRange(arrays[1].data.ptr)
    offset = arrays[1].data.ptr - int(start)
    assert 0 < offset < size - 2000
    handle = cp.cuda.runtime.ipcGetMemHandle(int(start))
    cp.cuda.Device().synchronize()
    pool.trim()
    source = """
        import ctypes, sys
        import cupy as cp
        from cuda.bindings import driver

        cp.cuda.Device().synchronize()
        handle = driver.CUipcMemHandle()  # CuPy 14.3 cannot open one that has a byte over 127.
        ctypes.memmove(handle.getPtr(), bytes.fromhex(sys.argv[1]), 64)
        start = int(driver.cuIpcOpenMemHandle(handle, 1)[1])
        memory = cp.cuda.UnownedMemory(start + int(sys.argv[2]), 1000, None)
        print(*set(cp.ndarray(1000, "b", cp.cuda.MemoryPointer(memory, 0)).get().tolist()))
        cp.cuda.runtime.ipcCloseMemHandle(start)
    """
    assert run_python(source, handle.hex(), str(offset)) == "1\n"
