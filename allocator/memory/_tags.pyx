# cython: binding=False
"""The tag of the current thread or task, in a form that costs a hit nothing while there is none."""

from cpython.contextvars cimport get_value

from contextvars import ContextVar

cdef object variable = ContextVar("tags", default=())  # The open blocks' tags, outermost first.


cdef class Tag:
    """It outlives its `with` block if a task was started there, with a copy of the context."""

    cdef object name
    cdef bint is_abandoned  # Its block was left in another context, as a generator's can be.

    def __cinit__(self, name):
        global tags_alive
        tags_alive += 1
        self.name = name

    def __dealloc__(self):
        global tags_alive
        tags_alive -= 1


cpdef object current_tag():
    """Its name, or None."""
    if tags_alive:
        for tag in reversed(<tuple>get_value(variable)):
            if not (<Tag>tag).is_abandoned:
                return (<Tag>tag).name
    return None


def enter_tag(name):
    """Returns what to pass to `leave_tag`. A name of None hides the outer tags."""
    tag = Tag(name)
    variable.set((*variable.get(), tag))
    return tag


def leave_tag(Tag tag not None):
    """Generators can leave their blocks in any order."""
    tags = variable.get()
    tag.is_abandoned = tag not in tags
    variable.set(tuple([each for each in tags if each is not tag]))
