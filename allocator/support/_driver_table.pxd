# The signatures of the driver's functions. `_driver_table.pyx` looks them up at run time.

from libc.stdint cimport uint64_t, uintptr_t

# The driver's functions that compiled code calls. Each returns a CUresult. `nogil` only permits a
# call without the GIL: a caller keeps the GIL unless it says `with nogil`.
cdef struct Driver:
    # Streams and events
    int (*cuCtxGetId)(uintptr_t context, uint64_t* id) noexcept nogil
    int (*cuStreamIsCapturing)(uintptr_t stream, int* status) noexcept nogil
    int (*cuStreamGetId)(uintptr_t stream, uint64_t* id) noexcept nogil
    int (*cuStreamGetCtx)(uintptr_t stream, uintptr_t* context) noexcept nogil
    int (*cuStreamGetFlags)(uintptr_t stream, unsigned* flags) noexcept nogil
    int (*cuStreamCreate)(uintptr_t* stream, unsigned flags) noexcept nogil
    int (*cuStreamDestroy)(uintptr_t stream) noexcept nogil
    int (*cuStreamQuery)(uintptr_t stream) noexcept nogil
    int (*cuStreamSynchronize)(uintptr_t stream) noexcept nogil
    int (*cuEventCreate)(uintptr_t* event, unsigned flags) noexcept nogil
    int (*cuEventSynchronize)(uintptr_t event) noexcept nogil
    int (*cuEventRecord)(uintptr_t event, uintptr_t stream) noexcept nogil
    int (*cuEventQuery)(uintptr_t event) noexcept nogil
    int (*cuLaunchKernel)(uintptr_t kernel, unsigned, unsigned, unsigned, unsigned, unsigned,
                          unsigned, unsigned shared_bytes, uintptr_t stream, void** arguments,
                          void** extra) noexcept nogil

    # Contexts
    int (*cuDevicePrimaryCtxRetain)(uintptr_t* context, int device) noexcept nogil
    int (*cuDevicePrimaryCtxGetState)(int device, unsigned* flags, int* is_active) noexcept nogil
    int (*cuCtxGetDevice)(int* device) noexcept nogil
    int (*cuCtxGetCurrent)(uintptr_t* context) noexcept nogil
    int (*cuCtxPushCurrent)(uintptr_t context) noexcept nogil
    int (*cuCtxPopCurrent)(uintptr_t* context) noexcept nogil
    int (*cuCtxSynchronize)() noexcept nogil
    int (*cuThreadExchangeStreamCaptureMode)(int* mode) noexcept nogil

    # Pages
    int (*cuMemMap)(uint64_t address, size_t size, size_t offset, uint64_t page,
                    uint64_t flags) noexcept nogil
    int (*cuMemUnmap)(uint64_t address, size_t size) noexcept nogil
    int (*cuMemSetAccess)(uint64_t address, size_t size, const void* grants,
                          size_t count) noexcept nogil
    int (*cuMemcpyAsync)(uint64_t target, uint64_t source, size_t size,
                         uintptr_t stream) noexcept nogil

    # Captures and graphs
    int (*cuStreamGetCaptureInfo)(uintptr_t stream, int* status, uint64_t* id, uintptr_t* graph,
                                  uintptr_t** nodes, size_t* count) noexcept nogil
    int (*cuGraphGetNodes)(uintptr_t graph, uintptr_t* nodes, size_t* count) noexcept nogil
    int (*cuGraphNodeGetDependencies)(uintptr_t node, uintptr_t* nodes,
                                      size_t* count) noexcept nogil
    int (*cuGraphNodeGetType)(uintptr_t node, int* kind) noexcept nogil
    int (*cuGraphKernelNodeGetParams)(uintptr_t node, void* params) noexcept nogil
    int (*cuGraphMemcpyNodeGetParams)(uintptr_t node, void* params) noexcept nogil
    int (*cuGraphMemsetNodeGetParams)(uintptr_t node, void* params) noexcept nogil
    int (*cuGraphChildGraphNodeGetGraph)(uintptr_t node, uintptr_t* graph) noexcept nogil
    int (*cuGraphExecKernelNodeSetParams)(uintptr_t executable, uintptr_t node,
                                          void* params) noexcept nogil
    int (*cuTexObjectGetResourceDesc)(void* resource, uint64_t texture) noexcept nogil
    int (*cuSurfObjectGetResourceDesc)(void* resource, uint64_t surface) noexcept nogil
    int (*cuGraphUpload)(uintptr_t executable, uintptr_t stream) noexcept nogil
    int (*cuUserObjectCreate)(uintptr_t* user_object, uintptr_t argument, uintptr_t destructor,
                              unsigned count, unsigned flags) noexcept nogil
    int (*cuUserObjectRetain)(uintptr_t user_object, unsigned count) noexcept nogil
    int (*cuUserObjectRelease)(uintptr_t user_object, unsigned count) noexcept nogil
    int (*cuGraphRetainUserObject)(uintptr_t graph, uintptr_t user_object, unsigned count,
                                   unsigned flags) noexcept nogil
    int (*cuGraphReleaseUserObject)(uintptr_t graph, uintptr_t user_object,
                                    unsigned count) noexcept nogil

    # These functions are newer than CUDA 12.0, and are NULL if the driver lacks them.
    int (*cuFuncGetName)(const char** name, uintptr_t function) noexcept nogil
    int (*cuKernelGetName)(const char** name, uintptr_t kernel) noexcept nogil
    int (*cuFuncGetParamInfo)(uintptr_t function, size_t index, size_t* offset,
                              size_t* size) noexcept nogil
    int (*cuKernelGetParamInfo)(uintptr_t kernel, size_t index, size_t* offset,
                                size_t* size) noexcept nogil
    int (*cuCtxRecordEvent)(uintptr_t context, uintptr_t event) noexcept nogil

    # These two may be NULL as well. Their older forms fail on an edge with data, such as a
    # programmatic dependent launch makes.
    int (*cuStreamGetCaptureInfo_v3)(uintptr_t stream, int* status, uint64_t* id, uintptr_t* graph,
                                     uintptr_t** nodes, uint64_t** edges,
                                     size_t* count) noexcept nogil
    int (*cuGraphNodeGetDependencies_v2)(uintptr_t node, uintptr_t* nodes, uint64_t* edges,
                                         size_t* count) noexcept nogil

cdef enum:
    RELAXED = 2  # CUstreamCaptureMode


cdef class DriverTable:
    cdef Driver functions


cdef inline int find_stream_id(const Driver* driver, uintptr_t handle,
                               uint64_t* stream_id) noexcept nogil:
    """Find a stream's id, which unlike its handle no other stream ever has.

    The result is 1 if the id was stored, 0 if the stream is capturing, and -1 on an error.
    """
    cdef int status = 0
    cdef uint64_t context = 0
    if handle <= 1:
        # Each context has its own legacy stream, which the context's id stands for.
        if driver.cuCtxGetId(0, &context):
            return -1
        stream_id[0] = context | <uint64_t>1 << 62
        return 1
    # Asking a capturing stream for its id invalidates the capture.
    if driver.cuStreamIsCapturing(handle, &status):
        return -1
    if status:
        return 0
    if driver.cuStreamGetId(handle, stream_id):
        return -1
    stream_id[0] += 1
    return 1
