from libc.stdint cimport uint64_t, uintptr_t

# The driver's cuCtxGetId, cuStreamIsCapturing and cuStreamGetId.
ctypedef int (*GetContext)(uintptr_t, uint64_t*) noexcept nogil
ctypedef int (*IsCapturing)(uintptr_t, int*) noexcept nogil
ctypedef int (*GetStreamId)(uintptr_t, uint64_t*) noexcept nogil

cdef struct StreamFunctions:
    GetContext get_context
    IsCapturing is_capturing
    GetStreamId get_id


cdef inline StreamFunctions stream_functions(uintptr_t get_context, uintptr_t is_capturing,
                                             uintptr_t get_id) noexcept nogil:
    return StreamFunctions(<GetContext>get_context, <IsCapturing>is_capturing, <GetStreamId>get_id)


cdef inline int find_stream_id(const StreamFunctions* driver, uintptr_t handle,
                               uint64_t* stream_id) noexcept nogil:
    """Find a number that no other stream ever has: 1 if done, 0 in a capture, -1 on an error."""
    cdef int status = 0
    cdef uint64_t context = 0
    if handle <= 1:
        # Each context has its own legacy stream, which the context's id stands for.
        if driver.get_context(0, &context):
            return -1
        stream_id[0] = context | <uint64_t>1 << 62
        return 1
    # Asking a capturing stream for its id invalidates the capture.
    if driver.is_capturing(handle, &status):
        return -1
    if status:
        return 0
    if driver.get_id(handle, stream_id):
        return -1
    stream_id[0] += 1
    return 1
