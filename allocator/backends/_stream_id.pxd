from libc.stdint cimport uint64_t, uintptr_t

# The driver's cuStreamIsCapturing and cuStreamGetId.
ctypedef int (*IsCapturing)(uintptr_t, int*) noexcept nogil
ctypedef int (*GetStreamId)(uintptr_t, uint64_t*) noexcept nogil


cdef inline int find_stream_id(IsCapturing is_capturing, GetStreamId get_id, uintptr_t handle,
                               uint64_t* stream_id) noexcept nogil:
    """Find a number that no other stream ever has: 1 if done, 0 in a capture, -1 on an error."""
    cdef int status = 0
    stream_id[0] = 0
    if handle <= 1:
        return 1
    # Asking a capturing stream for its id invalidates the capture.
    if is_capturing(handle, &status):
        return -1
    if status:
        return 0
    if get_id(handle, stream_id):
        return -1
    stream_id[0] += 1
    return 1
