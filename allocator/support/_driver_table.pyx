"""The one table of the CUDA driver's functions that compiled code calls.

The package is not linked to CUDA, so that it imports without a driver and one build serves CUDA 12
and 13. The functions are looked up at run time instead, each as of the version of CUDA whose
signature `_driver_table.pxd` declares. A function that the driver lacks is NULL, so a caller
checks before it uses one that is newer than CUDA 12.0.

This module is compiled because its users call through C pointers, some of them without the GIL.
Every compiled class that calls the driver is given a `DriverTable`, and a test can fill one with
functions of its own. A table never changes once it is made, so it needs no lock.
"""

from libc.stdint cimport uintptr_t


cdef int find(void* slot, address_of, str name, int since=12000) except -1:
    """Store a function's address in `slot`, which points to a field of `Driver`."""
    (<void**>slot)[0] = <void*><uintptr_t>address_of(name, since)
    return 0


cdef class DriverTable:
    """Carries a `Driver` struct through Python code, to the compiled classes that need one."""

    def __init__(self, address_of):
        """Fill the table from `address_of(name, version)`, which gives 0 for a missing function."""
        cdef Driver* driver = &self.functions
        find(&driver.cuCtxGetId, address_of, "cuCtxGetId")
        find(&driver.cuStreamIsCapturing, address_of, "cuStreamIsCapturing")
        find(&driver.cuStreamGetId, address_of, "cuStreamGetId")
        find(&driver.cuStreamGetCtx, address_of, "cuStreamGetCtx")
        find(&driver.cuStreamGetFlags, address_of, "cuStreamGetFlags")
        find(&driver.cuStreamCreate, address_of, "cuStreamCreate")
        find(&driver.cuStreamDestroy, address_of, "cuStreamDestroy")
        find(&driver.cuStreamQuery, address_of, "cuStreamQuery")
        find(&driver.cuStreamSynchronize, address_of, "cuStreamSynchronize")
        find(&driver.cuEventCreate, address_of, "cuEventCreate")
        find(&driver.cuEventSynchronize, address_of, "cuEventSynchronize")
        find(&driver.cuEventRecord, address_of, "cuEventRecord")
        find(&driver.cuEventQuery, address_of, "cuEventQuery")
        find(&driver.cuLaunchKernel, address_of, "cuLaunchKernel")
        find(&driver.cuDevicePrimaryCtxRetain, address_of, "cuDevicePrimaryCtxRetain")
        find(&driver.cuDevicePrimaryCtxGetState, address_of, "cuDevicePrimaryCtxGetState")
        find(&driver.cuCtxGetDevice, address_of, "cuCtxGetDevice")
        find(&driver.cuCtxGetCurrent, address_of, "cuCtxGetCurrent")
        find(&driver.cuCtxPushCurrent, address_of, "cuCtxPushCurrent")
        find(&driver.cuCtxPopCurrent, address_of, "cuCtxPopCurrent")
        find(&driver.cuCtxSynchronize, address_of, "cuCtxSynchronize")
        find(&driver.cuThreadExchangeStreamCaptureMode, address_of,
             "cuThreadExchangeStreamCaptureMode")
        find(&driver.cuMemMap, address_of, "cuMemMap")
        find(&driver.cuMemUnmap, address_of, "cuMemUnmap")
        find(&driver.cuMemSetAccess, address_of, "cuMemSetAccess")
        find(&driver.cuMemcpyAsync, address_of, "cuMemcpyAsync")
        find(&driver.cuStreamGetCaptureInfo, address_of, "cuStreamGetCaptureInfo")
        find(&driver.cuGraphGetNodes, address_of, "cuGraphGetNodes")
        find(&driver.cuGraphNodeGetDependencies, address_of, "cuGraphNodeGetDependencies")
        find(&driver.cuGraphNodeGetType, address_of, "cuGraphNodeGetType")
        find(&driver.cuGraphKernelNodeGetParams, address_of, "cuGraphKernelNodeGetParams")
        find(&driver.cuGraphMemcpyNodeGetParams, address_of, "cuGraphMemcpyNodeGetParams")
        find(&driver.cuGraphMemsetNodeGetParams, address_of, "cuGraphMemsetNodeGetParams")
        find(&driver.cuGraphChildGraphNodeGetGraph, address_of, "cuGraphChildGraphNodeGetGraph")
        find(&driver.cuGraphExecKernelNodeSetParams, address_of, "cuGraphExecKernelNodeSetParams")
        find(&driver.cuTexObjectGetResourceDesc, address_of, "cuTexObjectGetResourceDesc")
        find(&driver.cuSurfObjectGetResourceDesc, address_of, "cuSurfObjectGetResourceDesc")
        find(&driver.cuGraphUpload, address_of, "cuGraphUpload")
        find(&driver.cuUserObjectCreate, address_of, "cuUserObjectCreate")
        find(&driver.cuUserObjectRetain, address_of, "cuUserObjectRetain")
        find(&driver.cuUserObjectRelease, address_of, "cuUserObjectRelease")
        find(&driver.cuGraphRetainUserObject, address_of, "cuGraphRetainUserObject")
        find(&driver.cuGraphReleaseUserObject, address_of, "cuGraphReleaseUserObject")
        find(&driver.cuFuncGetName, address_of, "cuFuncGetName", 12030)
        find(&driver.cuKernelGetName, address_of, "cuKernelGetName", 12030)
        find(&driver.cuFuncGetParamInfo, address_of, "cuFuncGetParamInfo", 12040)
        find(&driver.cuKernelGetParamInfo, address_of, "cuKernelGetParamInfo", 12040)
        find(&driver.cuCtxRecordEvent, address_of, "cuCtxRecordEvent", 12050)
        find(&driver.cuStreamGetCaptureInfo_v3, address_of, "cuStreamGetCaptureInfo", 12030)
        find(&driver.cuGraphNodeGetDependencies_v2, address_of, "cuGraphNodeGetDependencies", 12030)
