cimport cython
from cpython.object cimport PyObject

# How a guard fetches its value from its parent's, with the help of its key.
cpdef enum Fetch:
    ROOT  # The function or an argument, by position.
    CALL  # The key's result: a weak reference's target, or a library's setting.
    ATTRIBUTE
    DEFINITION  # A class's attribute, by the position of a base in the MRO and a name.
    KEY
    ITEMS
    INDEX
    CELL  # A function's cell, by position.
    CONTENTS  # What a cell holds.
    APPLY  # The key's result for the parent.

# What a guard requires of its value.
cpdef enum Test:
    ANY
    EQUAL
    SAME  # It is the value of the guard whose number is expected.
    IDENTICAL
    REFERENT  # It is the target of a weak reference.
    INSTANCE  # Its class is the target of a weak reference.
    CODE
    CLASS
    PATTERN
    COUNTER  # It is an integer, to which the run only adds.
    DATA  # It is a NumPy array with the expected layout and bytes.
    MOVING_ARRAY
    FIXED_ARRAY


@cython.final
cdef class Guard:
    cdef public Py_ssize_t parent
    cdef public int fetch, test
    cdef public object key, expected
    cdef public str label  # How the user would name the value, such as `self.layers[0]`.
    cdef public bint is_distinct  # No other guard that has this flag may find the same object.
    # How many eager calls came before the latest read. Contents can be read unseen at any time.
    cdef public int last_read
    cdef Py_ssize_t index  # The key, if that is a position.
    cdef unsigned int class_version, holder_version
    cdef int place
    cdef PyObject* definition  # What the holder's class has. It is borrowed for `holder_version`.

    cpdef value_in(self, list values)
    cdef inline attribute_of(self, holder)
    cdef find_place(self, kind)
    cdef inline bint accepts(self, value, list values) except -1
    cdef bint passes_other_test(self, value) except -1
    cdef bint has_same_members(self, kind) except -1
