"""What the package needs of the interpreter, and cannot do in Python.

That is deferring signals, a lock that pauses the garbage collector, walking the stack without
adding to it, and two types with CuPy's C layout.
"""

cimport cython
from cpython.exc cimport PyErr_Fetch, PyErr_Restore
from cpython.object cimport PyObject, PyTypeObject, visitproc
from cpython.version cimport PY_VERSION_HEX
from libc.stdint cimport intptr_t, uintptr_t

from allocator.support._driver_table cimport RELAXED, Driver, DriverTable

import contextlib
import functools
import inspect
import os
import sys
import threading
import warnings


# --- Signals --------------------------------------------------------------------------------------
#
# Critical sections, in which Python's signal handlers are put off.
#
# A handler can raise between any two bytecodes, as Ctrl-C's does, so no `try` in Python can keep
# the books straight. Each entry into the package is therefore a section, and the user's code inside
# one runs through `interruptibly`. This is compiled so that a section begins and ends between
# bytecodes.
#
# CPython runs handlers only on the thread whose id it has stored as the main thread's, and leaves a
# signal pending otherwise. A section blanks that id. Replacing the handlers in its place would take
# system calls for every section, and would undo what C libraries have installed over them. Masking
# the signals does nothing, since another thread then receives them.

cdef extern from "Python.h":
    """
    #if PY_VERSION_HEX < 0x030D0000
    #define Py_IsFinalizing _Py_IsFinalizing
    #endif
    """
    bint Py_IsFinalizing()
    unsigned long PyThread_get_thread_ident()
    int PyErr_CheckSignals()
    int Py_MakePendingCalls()
    int Py_AddPendingCall(int (*)(void*) noexcept, void*)

cdef extern from "<dlfcn.h>":
    void* RTLD_DEFAULT
    void* dlsym(void*, const char*)

ctypedef int (*IsMainThread)() noexcept

cdef enum:
    WORDS_SEARCHED = 256

cdef IsMainThread is_main_thread = <IsMainThread>dlsym(RTLD_DEFAULT, "_PyOS_IsMainThread")
cdef unsigned long* main_thread = NULL  # CPython's own record
cdef unsigned long holder = 0  # The main thread's id, while `depth` is not 0.
cdef long depth = 0
cdef long finalizers = 0  # How many of the open sections have nobody to raise to.


cdef void warn_of_misfit() noexcept:
    global is_main_thread
    is_main_thread = NULL
    warnings.warn(
        "allocator: signal handlers cannot be put off in this version of Python, so memory may be "
        "lost or corrupt after a KeyboardInterrupt. Do not go on after one.", RuntimeWarning)


cdef bint find_main_thread() noexcept:
    """Its place is private, so find the word that decides whether this is the main thread."""
    global main_thread
    cdef unsigned long* words = <unsigned long*>dlsym(RTLD_DEFAULT, "_PyRuntime")
    cdef unsigned long thread = PyThread_get_thread_ident()
    cdef int i
    for i in range(WORDS_SEARCHED if words else 0):
        if words[i] == thread:
            words[i] = 0
            main_thread = NULL if is_main_thread() else &words[i]
            words[i] = thread
            if main_thread:
                return True
    warn_of_misfit()
    return False


cdef inline bint in_section() noexcept:
    return depth and holder == PyThread_get_thread_ident()


cdef int run_pending_handlers(void* argument) noexcept:
    return PyErr_CheckSignals()


cdef inline void set_depth(long value) noexcept:
    global depth
    cdef bint opening = value and not depth
    depth = value
    main_thread[0] = 0 if value else holder
    # Under a tracer, 3.11 retries for ever while it thinks that this thread has a handler to run.
    # A pending call makes it think again.
    if opening and PY_VERSION_HEX < 0x030C0000:
        Py_AddPendingCall(run_pending_handlers, NULL)


cdef inline int run_handlers_now() except -1:
    """The first is slower, but also takes the call that `set_depth` queued."""
    return Py_MakePendingCalls() if PY_VERSION_HEX < 0x030C0000 else PyErr_CheckSignals()


cdef bint enter() noexcept:
    """Begin a section. The result is for `leave`, and is false on a thread that runs no handler."""
    global holder
    if not in_section():
        if not (is_main_thread and is_main_thread() and (main_thread or find_main_thread())):
            return False
        holder = main_thread[0]
    set_depth(depth + 1)
    return True


cdef int leave(bint entered) except -1:
    """End a section. The outermost one runs the handlers, and raises what they raise."""
    if entered:
        set_depth(depth - 1)
        if not depth:
            run_handlers_now()
    return 0


cdef void leave_without_raising(bint entered) noexcept:
    """The same, but the handlers run at the next bytecode."""
    if entered:
        set_depth(depth - 1)
        if not depth:
            Py_AddPendingCall(run_pending_handlers, NULL)  # If there is no room, one is queued.


cdef bint enter_finalizer() noexcept:
    """Begin a section in which even the user's code is not interrupted, as that would be lost."""
    global finalizers
    cdef bint entered = enter()
    finalizers += entered
    return entered


cdef void leave_finalizer(bint entered) noexcept:
    global finalizers
    finalizers -= entered
    leave_without_raising(entered)


def uninterrupted(function, undo=None):
    """Make each call of the function a section.

    If a handler raises as a call ends, its caller cannot know that it took effect. So `undo` is
    then called, with the result and the arguments.
    """
    def section(*args, **kwargs):
        cdef bint entered = enter()
        try:
            result = function(*args, **kwargs)
        except BaseException:
            leave(entered)
            raise
        try:
            leave(entered)
        except BaseException:
            if undo is not None:
                uninterrupted(undo)(result, *args)
            raise
        return result

    return functools.update_wrapper(section, function)


def finalizer(function):
    """The same for a `__del__` or a weak reference's callback. It is skipped as Python exits."""
    def section(*args):
        if Py_IsFinalizing():
            return
        cdef bint entered = enter_finalizer()
        try:
            function(*args)
        finally:
            leave_finalizer(entered)

    return functools.update_wrapper(section, function)


def interruptibly(function, /, *args, **kwargs):
    """Call the user's code, or wait, with the handlers running. Any that were put off run first."""
    cdef long outer = depth
    if not in_section() or finalizers:
        return function(*args, **kwargs)
    set_depth(0)
    try:
        run_handlers_now()
        return function(*args, **kwargs)
    finally:
        set_depth(outer)


def run_handlers():
    """Run those that were put off, at a point in a section where an exception does no harm."""
    interruptibly(tuple)


cdef class _Context:
    """A context manager whose entry and exit are sections, and whose block is not."""

    cdef object make, inner

    def __init__(self, make):
        self.make, self.inner = make, make()

    def __call__(self, function):
        """As a decorator, it makes a context for each call."""
        kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if any([is_kind(function) for is_kind in kinds]):
            raise TypeError(
                f"the body of {function.__name__} runs only after the call has returned, so use a "
                "`with` block inside it in place of this decorator")

        def decorated(*args, **kwargs):
            with _Context(self.make):
                result = function(*args, **kwargs)
            return result  # Cython 3.3 leaks a value that is being returned when an exit raises.

        return functools.update_wrapper(decorated, function)

    def __enter__(self):
        cdef bint entered = enter()
        try:
            value = self.inner.__enter__()
        except BaseException:
            leave(entered)
            raise
        try:
            leave(entered)
        except BaseException as error:  # The block will not begin, so nothing else would exit.
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return value

    def __exit__(self, kind, error, traceback):
        cdef bint entered = enter()
        try:
            handled = self.inner.__exit__(kind, error, traceback)
        finally:
            leave(entered)
        return handled


def uninterrupted_context(generator):
    """Like `contextlib.contextmanager`, but the code around the `yield` runs in sections."""
    make = contextlib.contextmanager(generator)

    def context(*args, **kwargs):
        return _Context(functools.partial(make, *args, **kwargs))

    return functools.update_wrapper(context, generator)


def _after_fork():
    """The forking thread is the child's main thread, and another's sections do not exist there."""
    global depth, finalizers
    if in_section():
        set_depth(depth)
    else:
        depth = finalizers = 0


os.register_at_fork(after_in_child=_after_fork)
if not is_main_thread:
    warn_of_misfit()


# --- The garbage collector ------------------------------------------------------------------------
#
# A reentrant lock under which the garbage collector does not start.
#
# A collection runs finalizers on the thread that triggers it, between any two steps. One that used
# the allocator would get through a reentrant lock and find its records half changed. This is
# compiled so that no collection can start between taking the lock and pausing the collector. Signal
# handlers can do the same harm, so a `with` block is also a section in which those are put off.

cdef extern from "Python.h":
    int PyGC_Disable()
    int PyGC_Enable()

# There is one collector, so every lock shares these. The GIL guards them.
cdef long holds = 0
cdef bint was_collecting = False


cdef void count_holds(long count) noexcept:
    global holds, was_collecting
    if count > 0 and not holds:
        was_collecting = PyGC_Disable()
    elif count <= 0 and holds and was_collecting:
        PyGC_Enable()
    holds = max(count, 0)


cdef class GcPausingLock:
    """The collector is paused, in every thread, for as long as any of these is held."""

    cdef object _acquire, _release
    cdef long depth
    cdef bint entered  # Its holder is the main thread.

    def __init__(self):
        lock = threading.RLock()
        self._acquire, self._release = lock.acquire, lock.release

    def __enter__(self):
        self._acquire()
        self.note(1)
        self.entered = enter()

    def __exit__(self, kind, value, traceback):
        cdef bint entered = self.entered
        self.release()
        leave(entered)

    def acquire_if_free(self):
        """False if any thread holds it, this one included."""
        if self.depth or not self._acquire(False):
            return False
        self.note(1)
        return True

    cpdef release(self):
        self._release()
        self.note(-1)

    cdef void note(self, long change) noexcept:
        self.depth += change
        count_holds(holds + change)


def _forget_holds():
    """The threads that held locks do not exist in a forked child."""
    count_holds(0)


os.register_at_fork(after_in_child=_forget_holds)


# --- Frames ---------------------------------------------------------------------------------------
#
# Walks the Python stack without adding a frame to it.

cdef extern from "Python.h":
    """
    #define CODE_OF_FRAME(frame) ((PyObject*)PyFrame_GetCode((PyFrameObject*)(frame)))
    """
    void* PyEval_GetFrame()
    object code_of "CODE_OF_FRAME"(object)  # Unlike `f_code`, this runs no audit hooks.

# Whose code a file has. A library is CuPy, NumPy or the like, or is compiled.
cpdef enum Origin:
    OURS
    LIBRARY
    PACKAGE
    USER


@cython.binding(False)
def innermost(is_wanted, str last_file):
    """The file, line and function of the first frame whose file is wanted, or None."""
    cdef void* first = PyEval_GetFrame()
    frame = <object>first if first else None
    while frame is not None and (filename := code_of(frame).co_filename) != last_file:
        if is_wanted(filename):
            return filename, frame.f_lineno or 0, code_of(frame).co_name
        frame = frame.f_back
    return None


@cython.binding(False)
def trail(origin_of):
    """The file, line and function of each frame that can matter to a message, innermost first.

    It ends with the first frame of the user's. Of other packages' frames it has only the first,
    since a line number takes long to find and their stacks can be deep.
    """
    cdef void* first = PyEval_GetFrame()
    cdef bint has_package = False
    cdef int origin = OURS
    frame, found = (<object>first if first else None), []
    while frame is not None and origin != USER:
        code = code_of(frame)
        origin = origin_of(code.co_filename)
        if origin != OURS and not (origin == PACKAGE and has_package):
            found.append((code.co_filename, frame.f_lineno or 0, code.co_name))
        has_package |= origin == PACKAGE
        frame = frame.f_back
    return found


# --- Stand-ins ------------------------------------------------------------------------------------
#
# CuPy's two memory types, for where CuPy is not installed.


cdef class BaseMemory:
    """It is compiled because the fast path extends it in C."""

    cdef public intptr_t ptr
    cdef public size_t size
    cdef public int device_id


cdef class MemoryPointer:
    """An address in a `BaseMemory`, which it keeps alive."""

    cdef readonly intptr_t ptr
    cdef readonly int device_id
    cdef readonly BaseMemory mem

    def __init__(self, BaseMemory mem not None, intptr_t offset):
        self.ptr = mem.ptr + offset
        self.device_id = mem.device_id
        self.mem = mem


# --- Deallocation ---------------------------------------------------------------------------------
#
# Steps in as one of CuPy's compiled objects dies. They take no weak reference and no `__del__`.
#
# Destroying a Graph invalidates a strict capture that is open, and ends the chance to wait for its
# launches, so its deallocator is wrapped. A texture may have to outlive its last reference, so its
# class is given a finalizer, which can keep it alive.

cdef extern from "Python.h":
    """
    #define finalizer_slot(type) (&((PyTypeObject *)(type))->tp_finalize)
    """
    void* finalizer_slot(object)
    bint PyObject_IS_GC(PyObject*)
    void PyObject_GC_UnTrack(void*)

ctypedef void (*Dealloc)(PyObject*) noexcept

cdef Dealloc original = NULL
cdef Driver driver
cdef dict callbacks = {}
cdef dict type_finalizers = {}  # by type
cdef object is_finalizing = sys.is_finalizing


cdef int add_referent(PyObject* referent, void* found) except -1:
    (<list>found).append(<object>referent)
    return 0


cdef void call_back(PyObject* instance) noexcept:
    callback = callbacks.pop(<uintptr_t>instance, None)
    if callback is None or is_finalizing():
        return
    referents = []
    if PyObject_IS_GC(instance):
        instance.ob_type.tp_traverse(instance, <visitproc>add_referent, <void*>referents)
    cdef bint entered = enter_finalizer()
    try:
        callback(referents)
    finally:
        leave_finalizer(entered)


cdef void wrapped(PyObject* instance) noexcept:
    cdef PyObject* kind
    cdef PyObject* error
    cdef PyObject* traceback
    cdef int mode = RELAXED
    # The callback can start a collection, which must not find an object that is already dead.
    if PyObject_IS_GC(instance):
        PyObject_GC_UnTrack(instance)
    PyErr_Fetch(&kind, &error, &traceback)
    call_back(instance)
    PyErr_Restore(kind, error, traceback)
    cdef bint exchanged = driver.cuThreadExchangeStreamCaptureMode(&mode) == 0
    original(instance)
    if exchanged:
        driver.cuThreadExchangeStreamCaptureMode(&mode)


def wrap_deallocator(type kind not None, DriverTable table not None):
    """Do so for one type."""
    global original, driver
    if original:
        raise RuntimeError("a deallocator is already wrapped")
    driver = table.functions
    cdef Dealloc* slot = <Dealloc*>&(<PyTypeObject*>kind).tp_dealloc
    original = slot[0]
    slot[0] = wrapped


def before_deallocation(instance, callback):
    """For an instance of the wrapped type, to which `callback` must not refer.

    It is given a list of the objects that the instance refers to.
    """
    callbacks[id(instance)] = callback


cdef void call_finalizer(instance) noexcept:
    if is_finalizing():
        return
    cdef bint entered = enter_finalizer()
    try:
        for kind in type(instance).__mro__:
            if kind in type_finalizers:
                type_finalizers[kind](instance)
    finally:
        leave_finalizer(entered)


cdef void finalize(PyObject* instance) noexcept:
    cdef PyObject* kind
    cdef PyObject* error
    cdef PyObject* traceback
    PyErr_Fetch(&kind, &error, &traceback)
    call_finalizer(<object>instance)
    PyErr_Restore(kind, error, traceback)


def add_finalizer(type kind not None, callback):
    """Call back once with each instance that is about to die. A class that has its own keeps it."""
    cdef Dealloc* slot = <Dealloc*>finalizer_slot(kind)
    if slot[0] == NULL or slot[0] == finalize:
        slot[0] = finalize
        type_finalizers[kind] = callback
