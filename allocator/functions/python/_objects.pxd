cpdef native_base(kind)
cpdef bint is_plain(value) except -1
cpdef bint is_container(value) except -1
cpdef bint is_tuple(value) except -1
cpdef bint is_constant(value) except -1
cpdef bint are_equal(constant, other) except -1
cpdef instance_dict(owner)
cpdef defined_by(kind, name)
cpdef stored(owner, name)
cpdef dict attributes_of(owner)


cdef inline object address_of(value):
    """The same as `id`, which is slower, and would run audit hooks from inside the tracer's own."""
    return <size_t><void*>value
