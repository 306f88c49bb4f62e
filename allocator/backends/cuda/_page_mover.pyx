"""Stops the process's other threads, and makes the driver calls of a move while they stay stopped.

A page that changes its backing is copied, unmapped and mapped again. A kernel that runs meanwhile
loses its writes, or faults and ends the context. CUDA has no way to hold back other threads' calls,
but Python has one: no method here lets go of the GIL, so no thread can begin a new call.

A call that is already under way runs without the GIL, and may launch many more kernels, as a sort
or PyTorch's backward pass does. So `pause_others` also waits until the kernel shows every other
thread asleep while the devices are idle. Each is then waiting for the GIL, or for another sleeper.
"""

from libc.stdint cimport uint64_t, uintptr_t
from libc.stdio cimport snprintf
from libc.stdlib cimport atol
from libc.string cimport strchr, strrchr
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport close, read, usleep

from array import array

from allocator.backends.base import DeviceFull

cdef extern from "<dirent.h>":
    ctypedef struct DIR:
        pass
    struct dirent:
        char* d_name
    DIR* opendir(const char*)
    dirent* readdir(DIR*)
    int closedir(DIR*)

cdef extern from "<sys/syscall.h>":
    long SYS_gettid
    long syscall(long, ...)

# Every function that is called here takes only integers and pointers, and ignores any surplus.
ctypedef int (*Function)(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t) noexcept

cdef enum:
    PER_THREAD = 2  # The stream of the copies.
    ON_DEVICE = 1  # CUmemLocationType
    READ_WRITE = 3
    OUT_OF_MEMORY = 2
    NOT_READY = 600
    # One thread can wake another between the looks at the two, and the device wakes a thread a
    # little after it falls idle. So all must be still this many times running.
    ROUNDS = 3
    PAUSE = 100  # microseconds

# With the version of CUDA whose signature is used.
FUNCTIONS = [(name, 12000) for name in (
    "cuMemMap", "cuMemUnmap", "cuMemSetAccess", "cuMemcpyAsync", "cuStreamSynchronize",
    "cuEventQuery", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuCtxSynchronize",
)]
FUNCTIONS += [("cuCtxRecordEvent", 12050)]


cdef double now() noexcept:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9


cpdef str running_thread():
    """The name and id of another thread of this process that is not asleep, or None."""
    cdef char[128] text
    cdef char* end_of_name
    cdef long thread, own = syscall(SYS_gettid)
    cdef Py_ssize_t length
    cdef int file
    cdef DIR* threads = opendir(b"/proc/self/task")
    if not threads:
        raise RuntimeError("the process's threads cannot be listed from /proc/self/task")
    try:
        while entry := readdir(threads):
            thread = atol(entry.d_name)
            if not thread or thread == own:
                continue
            snprintf(text, sizeof(text), b"/proc/self/task/%ld/stat", thread)
            file = open(text, O_RDONLY | O_CLOEXEC)
            if file < 0:  # The thread has just ended.
                continue
            length = read(file, text, sizeof(text) - 2)
            close(file)
            text[max(length, 0)] = 0
            end_of_name = strrchr(text, b")")  # The file begins "id (name) state".
            if end_of_name and end_of_name[2] in b"RD":
                end_of_name[0] = 0
                name = (strchr(text, b"(") + 1).decode("ascii", "replace")
                return f"thread {thread} ({name})"
        return None
    finally:
        closedir(threads)


cdef class PageMover:
    """`Mover` for CUDA. The device's primary context is current, in relaxed capture mode."""

    cdef dict functions
    cdef list contexts
    cdef int[::1] grants

    def __init__(self, address_of, list users, list contexts):
        """`users` are the devices that get access. Each context's handle comes with an event."""
        self.functions = {name: address_of(name, version) for name, version in FUNCTIONS}
        self.contexts = contexts
        self.grants = array("i", [n for user in users for n in (ON_DEVICE, user, READ_WRITE)])

    def pause_others(self, double seconds):
        cdef double deadline = now() + seconds
        cdef int rounds = 0
        while rounds < ROUNDS:
            # A thread that is in the driver may hold its lock, so the threads are looked at first.
            obstacle = running_thread()
            if obstacle is not None:
                rounds = 0
            elif self.await_devices(deadline):
                rounds += 1
            else:
                return "the device"
            if obstacle is not None and now() > deadline:
                return obstacle
            usleep(PAUSE)
        return None

    def map(self, uint64_t address, list pages):
        cdef uint64_t size, end = address
        mapped = []
        try:
            for page, size in pages:
                self.call("cuMemMap", end, size, 0, page)
                mapped.append((end, size))
                end += size
            self.call("cuMemSetAccess", address, end - address, <uintptr_t>&self.grants[0],
                      len(self.grants) // 3)
        except BaseException:
            for start, size in mapped:
                self.call("cuMemUnmap", start, size)
            raise

    def unmap(self, uint64_t address, uint64_t size):
        self.call("cuMemUnmap", address, size)

    def start_copies(self, list spans):
        for target, source, size in spans:
            self.call("cuMemcpyAsync", target, source, size, PER_THREAD)

    def finish_copies(self):
        self.call("cuStreamSynchronize", PER_THREAD)

    cdef bint await_devices(self, double deadline) except -1:
        """This polls, since queued work may be waiting for a thread that needs the GIL."""
        cdef uintptr_t popped
        for context, event in self.contexts:
            if not self.functions["cuCtxRecordEvent"]:  # An older driver can only block.
                self.call("cuCtxPushCurrent", context)
                try:
                    self.call("cuCtxSynchronize")
                finally:
                    self.call("cuCtxPopCurrent", <uintptr_t>&popped)
                continue
            self.call("cuCtxRecordEvent", context, event)
            while self.call("cuEventQuery", event) == NOT_READY:
                if now() > deadline:
                    return False
                usleep(PAUSE)
        return True

    cdef int call(self, str name, uint64_t a=0, uint64_t b=0, uint64_t c=0,
                  uint64_t d=0) except -1:
        cdef int status = (<Function><uintptr_t>self.functions[name])(a, b, c, d, 0)
        if status and status != NOT_READY:
            error = DeviceFull if status == OUT_OF_MEMORY else RuntimeError
            raise error(f"{name} failed with CUDA error {status}")
        return status
