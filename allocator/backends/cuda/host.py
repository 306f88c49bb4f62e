"""Pinned memory on the host of a GPU."""

from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.backends.cuda.contexts import relaxed_in_primary
from allocator.backends.cuda.driver import call, checked
from allocator.support.host_memory import read_host_figures


class CudaHost:
    """`Host` for CUDA."""

    figures = staticmethod(read_host_figures)

    def allocate(self, size: int) -> int:
        with relaxed_in_primary(runtime.getDevice()):
            return int(call(driver.cuMemHostAlloc, size, driver.CU_MEMHOSTALLOC_PORTABLE))

    def release(self, address: int, size: int) -> None:
        with relaxed_in_primary(runtime.getDevice()):
            checked(driver.cuMemFreeHost, address)
