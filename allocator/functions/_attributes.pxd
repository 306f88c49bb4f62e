cpdef class_of(value)
cpdef bint is_plain(value) except -1
cpdef bint is_container(value) except -1
cpdef bint is_tuple(value) except -1
cpdef instance_dict(owner)
cdef inherited(owner, name)
cpdef stored(owner, name)
cpdef dict attributes_of(owner)
