"""A flag that the driver can raise from its own thread, where neither Python nor CUDA may run."""

from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free

cdef extern from * nogil:
    """
    #define atomic_add(counter, n) __atomic_add_fetch(counter, n, __ATOMIC_SEQ_CST)
    #define atomic_swap(place, value) __atomic_exchange_n(place, value, __ATOMIC_SEQ_CST)
    #define atomic_replace(place, old, value) \\
        __atomic_compare_exchange_n(place, old, value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)
    """
    long atomic_add(long*, long)
    void* atomic_swap(void**, void*)
    bint atomic_replace(void**, void**, void*)

cdef struct Flag:
    long owners
    long ended
    long label
    void* next_raised

cdef void* raised = NULL  # A stack of the flags that `take_raised` has yet to report.


cdef void raise_flag(Flag* flag) noexcept nogil:
    if atomic_add(&flag.ended, 1) == 1:
        atomic_add(&flag.owners, 1)
        while not atomic_replace(&raised, &flag.next_raised, flag):
            pass


cdef void disown(Flag* flag) noexcept nogil:
    if not atomic_add(&flag.owners, -1):
        free(flag)


cdef void on_destroyed(void* flag) noexcept nogil:
    raise_flag(<Flag*>flag)
    disown(<Flag*>flag)


def take_raised(dict news):
    """Add the label of each flag that was raised since the last call, under a key of its own.

    Returns whether there is any news.
    """
    cdef Flag* flag = <Flag*>atomic_swap(&raised, NULL)
    cdef Flag* taken
    while flag:
        taken, flag = flag, <Flag*>flag.next_raised
        label = taken.label
        disown(taken)
        news[object()] = label
    return bool(news)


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

    def set_label(self, long label):
        self.flag.label = label

    def set(self):
        raise_flag(self.flag)

    def callback(self):
        """The addresses of a C function that raises the flag, and of its argument. Call once."""
        atomic_add(&self.flag.owners, 1)
        return <uintptr_t>on_destroyed, <uintptr_t>self.flag
