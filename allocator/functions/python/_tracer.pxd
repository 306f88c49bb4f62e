cdef class Site:
    cdef readonly object action, name, bytecode
    cdef readonly Py_ssize_t index
    cdef readonly bint is_call, is_attribute


cdef class Tracer:
    # The instruction that is running, if it is a site.
    cdef readonly Site site
    # The innermost frame of the watched thread, during a report.
    cdef readonly object frame
    # By the id of each code object whose instructions are reported, a site or None for each.
    cdef readonly dict traced
    # The ids of the code objects whose calls are no longer reported.
    cdef readonly set ignored
    # An instruction that loads one of these attributes is no longer reported.
    cdef readonly set names
    # Reads by untraced code are reported only if the object's id, or its class's, is a key.
    cdef public dict known
    # While this is empty, no call instruction is reported.
    cdef readonly dict callees
    # By the id of a value, what an attribute read gives in its place.
    cdef public dict substitutes
    # By the id of a holder and a name: the holder, the attribute's value, and what a read gives.
    cdef readonly dict shown
    # To traced code, `type` of such an object is its `__class__`.
    cdef public object proxy_class
    # How often any code has asked for one of `ADDRESS_ATTRIBUTES`.
    cdef readonly Py_ssize_t address_reads
    # Unless this is None, `on_next_instruction` is called before any other report.
    cdef object awaited
    cdef Tracer outer
    cdef dict hooked, codes
    cdef object latest_code
    cdef list latest_sites
    cdef bint has_stepped

    cpdef bint is_in_traced_code(self) except -1
    cdef inline list sites_of(self, code)
    cdef bint is_innermost(self) noexcept
