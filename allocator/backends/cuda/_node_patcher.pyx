# cython: binding=False
"""Points an executable's kernels at other memory. Every replay of a graphed function does this."""

from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcmp, memcpy

ctypedef int (*SetParams)(uintptr_t, uintptr_t, void*) noexcept nogil

# An address in a kernel's arguments. Those of one node are adjacent.
cdef struct Slot:
    int64_t node
    int64_t params  # The node's CUDA_KERNEL_NODE_PARAMS, which leads to the slot.
    int64_t place
    int64_t target
    int64_t distance


cdef class NodePatcher:
    """`Patchable` for CUDA."""

    cdef readonly object executable
    cdef object kept, launch_executable
    cdef bytes slots
    cdef SetParams set_params
    cdef uintptr_t handle
    cdef bint in_doubt

    def __init__(self, executable, bytes slots, kept, uintptr_t set_params):
        """`kept` owns what the slots point to. `set_params` is cuGraphExecKernelNodeSetParams."""
        self.executable, self.slots, self.kept = executable, slots, kept
        self.launch_executable, self.handle = executable.launch, executable.graphExec
        self.set_params = <SetParams>set_params

    def launch(self, list addresses, stream):
        cdef const Slot* slots = <const Slot*><const char*>self.slots
        cdef size_t i, count = len(self.slots) // sizeof(Slot)
        cdef bint changed = False, patch_all = self.in_doubt
        cdef int64_t address
        cdef int status
        self.in_doubt = True  # A failure leaves slots that the driver has not been given.
        for i in range(count):
            address = <int64_t>addresses[slots[i].target] + slots[i].distance
            if patch_all or memcmp(<void*>slots[i].place, &address, 8):
                memcpy(<void*>slots[i].place, &address, 8)
                changed = True
            if changed and (i + 1 == count or slots[i + 1].node != slots[i].node):
                changed = False
                with nogil:
                    status = self.set_params(self.handle, slots[i].node, <void*>slots[i].params)
                if status:
                    raise RuntimeError(
                        f"cuGraphExecKernelNodeSetParams failed with CUDA error {status}")
        self.in_doubt = False
        self.launch_executable(stream)
