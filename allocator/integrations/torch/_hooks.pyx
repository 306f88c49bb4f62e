# distutils: language = c++
"""The C functions that PyTorch calls, on any of its threads and usually without the GIL.

Hits, frees and most calls of `record_stream` are served by `_external.pyx`, with no GIL. Everything
else takes the GIL, and goes with signals deferred to the `TorchClient` that `connect` was given.
Once Python is exiting no thread may take the GIL, so those calls then fail.

PyTorch expects an error as a C++ exception, which Cython cannot throw. So a function here writes
its error to a `HookFailure`, and its wrapper in `_hooks.h` throws it. An exception is thus thrown
only once the GIL and every lock have been released.

Nothing is built against PyTorch. The few functions and types of its own that are needed are looked
up by name at run time, and are passed in as addresses.

This module has no lock. Its globals are set once, before PyTorch calls any hook.
"""

from cpython.exc cimport PyErr_SetInterrupt
from libc.stdint cimport int64_t, uint64_t, uintptr_t

from allocator.heap._heap cimport ALLOCATED, Core, rounded
from allocator.integrations._external cimport ExternalAllocator, ExternalRequest, core_of, free
from allocator.support._runtime cimport (
    enter, enter_finalizer, leave_finalizer, leave_without_raising,
)

cdef extern from "Python.h":
    """
    #if PY_VERSION_HEX < 0x030D0000
    #define Py_IsFinalizing _Py_IsFinalizing
    #endif
    """
    bint Py_IsFinalizing() nogil

cdef extern from "_hooks.h" nogil:
    cppclass HookFailure:
        void set(const char*, bint)

    uintptr_t error_constructor, out_of_memory_type, is_profiling, report_usage, raw_delete
    uintptr_t plain_copy, peer_copy
    bint profiler_listens()
    void tell_profiler(void*, int64_t, size_t, size_t, int)
    void* (*try_alloc)(size_t, int, uintptr_t, HookFailure*) noexcept nogil
    void (*try_record_stream)(uintptr_t, uintptr_t, HookFailure*) noexcept nogil
    void (*try_set_fraction)(double, int, HookFailure*) noexcept nogil
    size_t (*try_largest_block)(int, HookFailure*) noexcept nogil
    void* alloc_hook(size_t, int, void*)
    void record_stream_hook(void*, void*)
    void set_fraction_hook(double, int)
    void cache_info_method(void*, signed char, size_t*)
    void raw_delete_method(void*, void*)
    int copy_between_devices(void*, void*, int, const void*, int, size_t, void*, bint)
    void refuse_ipc()
    void refuse_checkpoints()
    void refuse_inspection()

cdef ExternalAllocator torch = None
cdef object set_tracer = None


cdef void* alloc(size_t size, int device, uintptr_t handle, HookFailure* failure) noexcept nogil:
    cdef ExternalRequest request = ExternalRequest(size, device, handle, False, 0, 0)
    if not size:
        return NULL
    cdef uint64_t address = torch.hit(&request)
    if not address and python_runs(failure):
        address = miss(&request, failure)
    if address and profiler_listens():
        profile(core_of(address), address, size, 1, device)
    return <void*>address


cdef void free_hook(void* address, size_t size, int device, void* handle) noexcept nogil:
    cdef const Core* core = core_of(<uint64_t>address) if profiler_listens() else NULL
    free(<uint64_t>address)
    profile(core, <uint64_t>address, size, -1, device)


cdef inline void profile(const Core* core, uint64_t address, size_t size, int64_t sign,
                         int device) noexcept nogil:
    """Report an allocation (sign 1) or a free (sign -1) to PyTorch's profiler."""
    if core:
        tell_profiler(<void*>address, sign * rounded(core, size),
                      core.counters.bytes[<int>ALLOCATED], core.counters.reserved, device)


cdef uint64_t miss(ExternalRequest* request, HookFailure* failure) noexcept with gil:
    cdef bint entered = enter()
    try:
        tracer = set_tracer(None)
        try:
            return torch.miss(request)
        finally:
            set_tracer(tracer)
    except BaseException as error:
        report(error, failure)
    finally:
        leave_without_raising(entered)
    return 0


cdef void record_stream(uintptr_t address, uintptr_t handle, HookFailure* failure) noexcept nogil:
    if address and not torch.record_stream(address, handle) and python_runs(failure):
        with gil:
            call_client("record_stream", (address, handle), failure)


cdef void set_fraction(double fraction, int device, HookFailure* failure) noexcept nogil:
    if python_runs(failure):
        with gil:
            call_client("set_fraction", (fraction, device), failure)


cdef size_t largest_block(int device, HookFailure* failure) noexcept nogil:
    if not python_runs(failure):
        return 0
    with gil:
        return call_client("largest_block", (device,), failure)


cdef void reset_hook() noexcept nogil:
    if not Py_IsFinalizing():
        with gil:
            call_client("trim", (), NULL)


cdef size_t call_client(str name, tuple arguments, HookFailure* failure) noexcept:
    """Call one of the client's methods, and return its result or 0.

    With no `failure`, as when a destructor is the caller, an error is only printed.
    """
    cdef bint entered = enter_finalizer()
    try:
        tracer = set_tracer(None)
        try:
            return getattr(torch.client, name)(*arguments) or 0
        finally:
            set_tracer(tracer)
    except BaseException as error:
        if not failure:
            raise
        report(error, failure)
    finally:
        leave_finalizer(entered)
    return 0


cdef bint python_runs(HookFailure* failure) noexcept nogil:
    if Py_IsFinalizing():
        failure.set("the allocator cannot be used while Python exits", False)
        return False
    return True


cdef void report(error, HookFailure* failure) noexcept:
    """Turn a Python error into the failure that the hook will throw."""
    cdef bint out_of_memory = isinstance(error, MemoryError)
    failure.set("the allocator failed", out_of_memory)
    # Libraries that retry with a smaller batch look for PyTorch's own first words.
    first = "CUDA out of memory.\n" if out_of_memory else f"{type(error).__name__}: "
    text = f"{first}{error}".encode(errors="backslashreplace")
    failure.set(text, out_of_memory)
    if isinstance(error, KeyboardInterrupt):
        PyErr_SetInterrupt()


def connect(ExternalAllocator external not None, error_symbols, profiler_symbols, set_eval_frame):
    """Serve the hooks' calls through `external` from now on, and return their addresses by name.

    Args:
        error_symbols: The addresses of c10::Error's constructor and of c10::OutOfMemoryError's
            type, or 0.
        profiler_symbols: The addresses of c10::memoryProfilingEnabled and
            c10::reportMemoryUsageToProfiler, or 0.
        set_eval_frame: Exchanges the callback by which torch.compile traces this thread's frames.
            Left on, it would trace the slow path of an allocation between two of its graphs.
    """
    global torch, set_tracer, error_constructor, out_of_memory_type, is_profiling, report_usage
    torch, set_tracer = external, set_eval_frame
    error_constructor, out_of_memory_type = error_symbols
    is_profiling, report_usage = profiler_symbols
    return {
        "alloc": <uintptr_t>alloc_hook,
        "free": <uintptr_t>free_hook,
        "record_stream": <uintptr_t>record_stream_hook,
        "set_fraction": <uintptr_t>set_fraction_hook,
        "reset": <uintptr_t>reset_hook,
    }


def methods(uintptr_t original_raw_delete):
    """Return the addresses of the functions that go into the allocator's vtable, by name."""
    global raw_delete
    raw_delete = original_raw_delete
    return {
        "cache_info": <uintptr_t>cache_info_method,
        "raw_delete": <uintptr_t>raw_delete_method,
        "refuse_ipc": <uintptr_t>refuse_ipc,
        "refuse_checkpoints": <uintptr_t>refuse_checkpoints,
        "refuse_inspection": <uintptr_t>refuse_inspection,
    }


def current_handle(uintptr_t get_stream, int device):
    """Return the handle of PyTorch's current stream, from the function of its C interface."""
    cdef uintptr_t handle = 0
    if (<int (*)(int, uintptr_t*) noexcept>get_stream)(device, &handle):
        raise RuntimeError(f"PyTorch has no current stream on device {device}")
    return handle


def copy_method(uintptr_t original, uintptr_t memcpy_peer_async):
    """Return the address of the function that replaces memcpyAsync in the allocator's vtable."""
    global plain_copy, peer_copy
    plain_copy, peer_copy = original, memcpy_peer_async
    return <uintptr_t>copy_between_devices


try_alloc, try_record_stream, try_set_fraction = alloc, record_stream, set_fraction
try_largest_block = largest_block
