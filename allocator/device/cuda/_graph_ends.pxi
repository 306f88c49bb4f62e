# Makes the driver calls by which `capture_api.py` learns that a graph can run no more.
#
# Every capture makes several of them, and through `cuda.bindings` each would cost more in Python
# than in the driver (`benchmarks/test_graphs.py`).
#
# A CUDA user object is a count of references with a destructor. A graph can own a reference, and
# then gives one to every copy and executable that is made of it. The caller can own one too.
#
# There is no lock here. The calls that change anything let go of the GIL, since they can block
# behind another thread's wait for the device.

cdef enum:
    NO_DESTRUCTOR_SYNC = 1  # CUuserObject_flags
    MOVE_REFERENCE = 1  # CUuserObjectRetain_flags


cdef class GraphEnds:
    """Counts the references to user objects, and queues work after an executable's launches."""

    cdef Driver driver

    def __init__(self, DriverTable table not None):
        self.driver = table.functions

    def create_user_object(self, uintptr_t destructor, uintptr_t argument):
        """Return a new user object, whose one reference is the caller's."""
        cdef uintptr_t user_object = 0
        cdef int status
        with nogil:
            status = self.driver.cuUserObjectCreate(
                &user_object, argument, destructor, 1, NO_DESTRUCTOR_SYNC)
        check(status, "cuUserObjectCreate")
        return user_object

    def give_reference(self, uintptr_t graph, uintptr_t user_object):
        """Move the caller's reference to a graph."""
        cdef int status
        with nogil:
            status = self.driver.cuGraphRetainUserObject(graph, user_object, 1, MOVE_REFERENCE)
        check(status, "cuGraphRetainUserObject")

    def take_reference(self, uintptr_t graph, uintptr_t user_object):
        """Move a graph's reference to the caller. If this raises, the graph still has it."""
        cdef int status
        with nogil:
            status = self.driver.cuUserObjectRetain(user_object, 1)
        check(status, "cuUserObjectRetain")
        with nogil:
            status = self.driver.cuGraphReleaseUserObject(graph, user_object, 1)
        if status:
            self.drop_reference(user_object)
        check(status, "cuGraphReleaseUserObject")

    def drop_reference(self, uintptr_t user_object):
        """Give up the caller's reference."""
        cdef int status
        with nogil:
            status = self.driver.cuUserObjectRelease(user_object, 1)
        check(status, "cuUserObjectRelease")

    def first_idle(self, list streams):
        """Return the first of these streams that has nothing queued, or None."""
        for stream in streams:
            if not self.driver.cuStreamQuery(stream):
                return stream
        return None

    def upload(self, uintptr_t executable, uintptr_t stream):
        """Queue an upload, which runs nothing but follows the executable's launches so far."""
        cdef int status
        with nogil:
            status = self.driver.cuGraphUpload(executable, stream)
        check(status, "cuGraphUpload")
