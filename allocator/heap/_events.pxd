# What happened in a heap, kept as plain C data so that recording costs an allocation very little.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport realloc
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec

cdef extern from * nogil:
    """
    #include <sys/syscall.h>
    #include <unistd.h>
    static inline unsigned allocator_thread(void) {
        static __thread unsigned id;
        return id ? id : (id = syscall(SYS_gettid));
    }
    """
    uint32_t native_thread "allocator_thread"()

# `events.Action` and `events.EVENT` mirror these two.
cdef enum:
    ALLOCATE
    DEALLOCATE
    DEFER
    SETTLE
    FAIL
    ADD_CHUNK
    REMOVE_CHUNK

cdef struct Event:
    int64_t time
    uint64_t address
    uint64_t size
    int64_t stream
    uint32_t thread
    uint32_t site
    uint64_t action

cdef struct Log:
    Event* ring  # The latest events. NULL while nothing is recorded.
    uint64_t ring_slots
    uint64_t next
    uint64_t total
    Event* spool  # Every event that the writer has yet to take. NULL if there is no writer.
    uint64_t spool_slots
    uint64_t spooled
    uint64_t lost  # because the host had no memory for them


cdef inline Event new_event(int action, uint64_t address, uint64_t size, int64_t stream,
                            uint32_t site) noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_REALTIME, &now)
    return Event(now.tv_sec * 1000000 + now.tv_nsec // 1000, address, size, stream,
                 native_thread(), site, action)


cdef inline void log_spool(Log* log, Event event) noexcept nogil:
    cdef Event* wider
    if log.spooled == log.spool_slots:
        wider = <Event*>realloc(log.spool, 2 * log.spool_slots * sizeof(Event))
        if not wider:
            log.lost += 1
            return
        log.spool = wider
        log.spool_slots *= 2
    log.spool[log.spooled] = event
    log.spooled += 1


cdef inline void log_add(Log* log, Event event) noexcept nogil:
    log.ring[log.next] = event
    log.next = log.next + 1 if log.next + 1 < log.ring_slots else 0
    log.total += 1
    if log.spool:
        log_spool(log, event)
