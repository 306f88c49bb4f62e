# cython: binding=False
"""The tag of the current thread or task, in a form that costs a hit nothing while there is none."""

from cpython.contextvars cimport get_value

from contextvars import ContextVar

cdef object variable = ContextVar("tag", default=None)


cdef class Tag:
    """It outlives its `with` block if a task was started there, with a copy of the context."""

    cdef object name

    def __cinit__(self, name):
        global tags_alive
        tags_alive += 1
        self.name = name

    def __dealloc__(self):
        global tags_alive
        tags_alive -= 1


cpdef object current_tag():
    """Its name, or None."""
    tag = get_value(variable) if tags_alive else None
    return None if tag is None else (<Tag>tag).name


def enter_tag(name):
    """Returns the token for `leave_tag`."""
    return variable.set(Tag(name))


def leave_tag(token):
    variable.reset(token)
