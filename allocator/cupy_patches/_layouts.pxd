# The C layouts of CuPy's two memory objects, BaseMemory and MemoryPointer.
#
# Every allocation returns one of each, and filling their fields directly halves the cost of a hit.
# CuPy ships no headers, so the structs below are this package's copy of something private.
#
# Nothing is written through them until `checked_methods` has compared them with real objects. If a
# version of CuPy differs, the fast path uses the public constructors, and is only slower.
#
# There is no state here, and so no lock. The caller holds the GIL.

from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport intptr_t

cdef struct MemoryLayout:
    PyObject head
    intptr_t ptr
    size_t size
    int device_id

cdef struct PointerLayout:
    PyObject head
    void* methods
    intptr_t ptr
    int device_id
    PyObject* mem


cdef inline void* checked_methods(Memory, MemoryPointer) except? NULL:
    """Return MemoryPointer's table of C methods, or NULL if a layout differs from the structs."""
    if (Memory.__base__.__basicsize__ != sizeof(MemoryLayout)
            or MemoryPointer.__basicsize__ != sizeof(PointerLayout)
            or not hasattr(MemoryPointer, "__pyx_vtable__")):
        return NULL
    memory = Memory()
    memory.ptr, memory.size, memory.device_id = 0x1234567800, 0x9ABCDEF000, 77
    pointer = MemoryPointer(memory, 512)
    cdef MemoryLayout* m = <MemoryLayout*><PyObject*>memory
    cdef PointerLayout* p = <PointerLayout*><PyObject*>pointer
    if ((m.ptr, m.size, m.device_id) == (memory.ptr, memory.size, memory.device_id)
            and (p.ptr, p.device_id) == (pointer.ptr, pointer.device_id)
            and p.mem == <PyObject*>memory
            and p.methods == PyCapsule_GetPointer(MemoryPointer.__pyx_vtable__, NULL)):
        return p.methods
    return NULL


cdef inline void fill(PyObject* memory, PyObject* pointer, void* methods, intptr_t address,
                      size_t size, int device) noexcept:
    """Fill in both objects. The pointer takes over the caller's reference to the memory."""
    cdef MemoryLayout* m = <MemoryLayout*>memory
    cdef PointerLayout* p = <PointerLayout*>pointer
    m.ptr = p.ptr = address
    m.device_id = p.device_id = device
    m.size = size
    p.methods = methods
    p.mem = memory
