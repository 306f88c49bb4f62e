# Stops the process's other threads, and makes the driver calls of a move while they stay stopped.
#
# A page that changes its backing is copied, unmapped and mapped again. A kernel that runs meanwhile
# loses its writes, or faults and ends the context. CUDA has no way to hold back other threads'
# calls, but Python has one: no method here lets go of the GIL, so no thread can begin a new call.
#
# A call that is already under way runs without the GIL, and may launch many more kernels, as a sort
# or PyTorch's backward pass does. So `pause_others` also waits until Linux shows every other
# thread asleep while the devices are idle. Each is then waiting for the GIL, or for another
# sleeper.
#
# The GIL is therefore the lock here. The caller, `move_pages`, is compiled too, and runs no Python
# code from `pause_others` until its last page is mapped again.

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

cdef enum:
    ON_DEVICE = 1  # CUmemLocationType
    READ_WRITE = 3
    # One thread can wake another between the checks of the two, and the device wakes a thread a
    # little after it falls idle. So everything must be found still this many times in a row.
    ROUNDS = 3
    PAUSE = 100  # microseconds


cdef double now() noexcept:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9


cpdef str running_threads():
    """Return the ids and names of this process's other threads that are not asleep, or None.

    All are named, since some may only have been caught in a brief moment of work.
    """
    cdef char[128] text
    cdef char* end_of_name
    cdef long thread, own = syscall(SYS_gettid)
    cdef Py_ssize_t length
    cdef int file
    cdef DIR* threads = opendir(b"/proc/self/task")
    if not threads:
        raise RuntimeError("the process's threads cannot be listed from /proc/self/task")
    running = []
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
                running.append(f"thread {thread} ({name})")
        return " or ".join(running) or None
    finally:
        closedir(threads)


cdef class PageMover:
    """Maps and copies pages while it holds the GIL. This is `Mover` for CUDA.

    The device's primary context must be current, in relaxed capture mode.
    """

    cdef Driver driver
    cdef list contexts
    cdef bytes grants  # A CUmemAccessDesc for each device that gets access.
    cdef size_t user_count

    def __init__(self, DriverTable table not None, list users, list contexts):
        """Take the devices that get access, and a (handle, event) for each context to wait for."""
        self.driver, self.contexts, self.user_count = table.functions, contexts, len(users)
        self.grants = b"".join([struct.pack("3i", ON_DEVICE, user, READ_WRITE) for user in users])

    def pause_others(self, double seconds):
        """Wait until other threads are asleep and the devices idle, or return what was not."""
        cdef double deadline = now() + seconds
        cdef int rounds = 0
        while rounds < ROUNDS:
            # A thread that is in the driver may hold its lock, so the threads are looked at first.
            obstacle = running_threads()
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
        """Map every (page, size), one after another from `address`, or map none."""
        cdef const char* grants = self.grants
        cdef uint64_t size, end = address
        mapped = []
        try:
            for page, size in pages:
                check(self.driver.cuMemMap(end, size, 0, page, 0), "cuMemMap", DeviceFull)
                mapped.append((end, size))
                end += size
            check(self.driver.cuMemSetAccess(address, end - address, grants, self.user_count),
                  "cuMemSetAccess", DeviceFull)
        except BaseException:
            for start, size in mapped:
                check(self.driver.cuMemUnmap(start, size), "cuMemUnmap", DeviceFull)
            raise

    def unmap(self, uint64_t address, uint64_t size):
        check(self.driver.cuMemUnmap(address, size), "cuMemUnmap", DeviceFull)

    def start_copies(self, list spans):
        for target, source, size in spans:
            check(self.driver.cuMemcpyAsync(target, source, size, PER_THREAD), "cuMemcpyAsync",
                  DeviceFull)

    def finish_copies(self):
        check(self.driver.cuStreamSynchronize(PER_THREAD), "cuStreamSynchronize", DeviceFull)

    cdef bint await_devices(self, double deadline) except -1:
        """Wait until every context is idle, or return False at the deadline.

        This polls, since queued work may be waiting for a thread that needs the GIL.
        """
        cdef uintptr_t popped
        cdef int status
        for context, event in self.contexts:
            if not self.driver.cuCtxRecordEvent:  # An older driver can only block.
                check(self.driver.cuCtxPushCurrent(context), "cuCtxPushCurrent", DeviceFull)
                try:
                    check(self.driver.cuCtxSynchronize(), "cuCtxSynchronize", DeviceFull)
                finally:
                    check(self.driver.cuCtxPopCurrent(&popped), "cuCtxPopCurrent", DeviceFull)
                continue
            check(self.driver.cuCtxRecordEvent(context, event), "cuCtxRecordEvent", DeviceFull)
            status = self.driver.cuEventQuery(event)
            while status == NOT_READY:
                if now() > deadline:
                    return False
                usleep(PAUSE)
                status = self.driver.cuEventQuery(event)
            check(status, "cuEventQuery", DeviceFull)
        return True
