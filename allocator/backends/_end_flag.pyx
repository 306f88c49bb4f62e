"""A flag that the driver can raise from its own thread, where neither Python nor CUDA may run."""

from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free

cdef extern from * nogil:
    """
    #define atomic_add(counter, n) __atomic_add_fetch(counter, n, __ATOMIC_SEQ_CST)
    """
    long atomic_add(long*, long)

cdef struct Flag:
    long owners
    long ended

cdef long endings = 0


cdef void raise_flag(Flag* flag) noexcept nogil:
    if atomic_add(&flag.ended, 1) == 1:
        atomic_add(&endings, 1)


cdef void disown(Flag* flag) noexcept nogil:
    if not atomic_add(&flag.owners, -1):
        free(flag)


cdef void on_destroyed(void* flag) noexcept nogil:
    raise_flag(<Flag*>flag)
    disown(<Flag*>flag)


def raised_so_far():
    """Counts up whenever a flag is raised, so that pollers need not look at each."""
    return atomic_add(&endings, 0)


cdef class EndFlag:
    """Says that a graph can run no more."""

    cdef Flag* flag

    def __cinit__(self):
        self.flag = <Flag*>calloc(1, sizeof(Flag))
        if not self.flag:
            raise MemoryError
        self.flag.owners = 1

    def __dealloc__(self):
        if self.flag:
            disown(self.flag)

    @property
    def is_set(self):
        return atomic_add(&self.flag.ended, 0) > 0

    def set(self):
        raise_flag(self.flag)

    def callback(self):
        """The addresses of a C function that raises the flag, and of its argument. Call once."""
        atomic_add(&self.flag.owners, 1)
        return <uintptr_t>on_destroyed, <uintptr_t>self.flag
