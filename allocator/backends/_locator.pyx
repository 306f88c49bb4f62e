"""Finds the calling thread's device and stream, once for every allocation."""

from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport intptr_t, uint64_t, uintptr_t

from allocator.backends._stream_id cimport StreamFunctions, find_stream_id, stream_functions
from allocator.support._signals cimport enter, leave_without_raising

from gc import get_referents

cdef extern from "Python.h":
    """
    #define thread_number() (PyThreadState_Get()->id)
    """
    uint64_t thread_number()
    Py_ssize_t PyList_GET_SIZE(PyObject*)
    PyObject* PyList_GET_ITEM(PyObject*, Py_ssize_t)

ctypedef intptr_t (*GetStream)(int) except? -1
ctypedef int (*GetDevice)(int*) noexcept nogil


cdef class Locator:
    """Asks a Python function for (device, stream id). The id is None during a capture."""

    def __init__(self, ask):
        self.ask = ask

    cpdef size_t context(self) noexcept:
        """A number for the thread's current context, or 0 if that is not known."""
        return 0

    cdef int locate(self, Place* place) except -1:
        """Fill in the place. Zero means that the stream is capturing, and has no id."""
        cdef bint entered = enter()
        try:
            place.device, stream = self.ask()
        finally:
            leave_without_raising(entered)
        if stream is None:
            return 0
        place.stream = stream
        return 1

    def __call__(self):
        cdef Place place
        cdef bint eager = self.locate(&place)
        return place.device, (place.stream if eager else None)


cdef class CudaLocator(Locator):
    """Calls CuPy and the driver directly, and the Python function whenever they report an error."""

    cdef GetStream get_stream
    cdef GetDevice get_device
    cdef StreamFunctions driver
    # CuPy takes 30 ns to find a thread's stream. So the last thread's list of handles is kept, and
    # CuPy is asked again only when the entry in it is another object.
    cdef object thread_local
    cdef uint64_t thread
    cdef list handles
    cdef object entry
    cdef intptr_t handle

    def __init__(self, ask, functions):
        """Until `connect`, every call goes to the Python function."""
        self.ask = ask
        self.driver = stream_functions(functions[0], functions[1], functions[2])

    def connect(self, get_stream, thread_local, uintptr_t get_device):
        """The first two are CuPy's, or None. `get_device` is 0 where there is one device."""
        self.thread_local, self.get_device = thread_local, <GetDevice>get_device
        if get_stream is not None:
            self.get_stream = <GetStream>PyCapsule_GetPointer(get_stream, "intptr_t (int)")

    cpdef size_t context(self) noexcept:
        cdef uint64_t number = 0
        return 0 if self.driver.get_context(0, &number) else number + 1

    cdef int locate(self, Place* place) except -1:
        place.device = 0
        if not self.get_stream or (self.get_device and self.get_device(&place.device)):
            return Locator.locate(self, place)
        cdef intptr_t handle = current_handle(self, place.device)
        cdef int found = find_stream_id(&self.driver, handle, &place.stream)
        return found if found >= 0 else Locator.locate(self, place)


cdef inline intptr_t current_handle(CudaLocator self, int device) except? -1:
    cdef PyObject* handles = <PyObject*>self.handles
    # CuPy lets go of the list as its thread ends, and would make another for a finalizer.
    if self.thread == thread_number() and handles.ob_refcnt > 1:
        if device < PyList_GET_SIZE(handles):
            if PyList_GET_ITEM(handles, device) == <PyObject*>self.entry:
                return self.handle
    elif self.thread_local is None:
        return self.get_stream(device)
    else:
        self.get_stream(device)  # This makes the thread's list.
        self.handles = get_referents(self.thread_local.tls)[-1]
        self.thread = thread_number()
    # No Python code can run from here on, so the two agree.
    self.handle = self.get_stream(device)
    self.entry = self.handles[device]
    return self.handle
