"""What the package needs of the interpreter, and cannot do in Python.

There are five independent parts. Each has a note of its own below, and a reason to be compiled:

- Signals are deferred while the package changes its records, so that Ctrl-C cannot leave them half
  changed. Deferring has to begin and end with no bytecode in between.
- `GcPausingLock` keeps finalizers out of those records in the same way. It has to take its lock and
  pause the collector with no bytecode in between.
- `innermost`, `trail` and `StackMemo` find call sites, which the debug mode and a recorder do at
  every allocation.
- `BaseMemory` and `MemoryPointer` stand in for CuPy's types, which the fast path extends in C.
- The deallocation hooks replace C slots of CuPy's types.

The first two keep one invariant: no code of the user's starts unasked in the middle of a change.
A deferred signal is never lost. Its handler runs as soon as the outermost change has ended.

The GIL guards all the state of this module.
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
import threading
import warnings
from traceback import clear_frames

cdef extern from "Python.h":
    """
    #include <frameobject.h>
    #define CODE_OF_FRAME(frame) ((PyObject*)PyFrame_GetCode((PyFrameObject*)(frame)))
    #if PY_VERSION_HEX < 0x030B0000
    #define PyFrame_GetLasti(frame) ((frame)->f_lasti)
    #endif
    #define INSTRUCTION_OF_FRAME(frame) PyFrame_GetLasti((PyFrameObject*)(frame))
    #define CALLER_OF_FRAME(frame) ((PyObject*)PyFrame_GetBack((PyFrameObject*)(frame)))
    #define finalizer_slot(type) (&((PyTypeObject *)(type))->tp_finalize)
    """
    unsigned long PyThread_get_thread_ident()
    int PyErr_CheckSignals()
    int Py_MakePendingCalls()
    int Py_AddPendingCall(int (*)(void*) noexcept, void*)
    int PyGC_Disable()
    int PyGC_Enable()
    void* PyEval_GetFrame()
    object code_of "CODE_OF_FRAME"(object)  # Unlike `f_code`, this runs no audit hooks.
    int instruction_of "INSTRUCTION_OF_FRAME"(object)
    PyObject* caller_of "CALLER_OF_FRAME"(object)  # This returns a new reference, or NULL.
    void Py_XDECREF(PyObject*)
    void* finalizer_slot(object)
    bint PyObject_IS_GC(PyObject*)
    void PyObject_GC_UnTrack(void*)

cdef extern from "<dlfcn.h>":
    void* RTLD_DEFAULT
    void* dlsym(void*, const char*)


# --- Signals --------------------------------------------------------------------------------------
#
# A signal handler can raise between any two bytecodes, as Ctrl-C's does, so no `try` in Python can
# keep the records consistent. Every entry into the package that changes anything therefore runs
# with signals deferred, and so does a `with` on a `GcPausingLock`, such as the cache's lock. New
# code follows four rules:
#
# 1. A function or a context manager that users call is wrapped in `uninterrupted` or
#    `uninterrupted_context`.
# 2. A call to the user's code, or a long wait, goes through `interruptibly`, at a point where an
#    exception does no harm.
# 3. A `__del__` is wrapped in `finalizer`, after which the handlers run at the next bytecode.
# 4. `WeakTable` and `when_dropped` take the place of weak containers and `weakref.finalize`.
#
# CPython runs handlers only on the thread whose id it has stored as the main thread's, and leaves a
# signal pending otherwise. Deferring blanks that id. The word that holds it is private, so it is
# found and checked at the first use. If a later Python has none, a warning says that interrupts are
# unsafe. While the id is blank CPython takes no thread for the main one, so `signal.signal` raises
# ValueError while signals are deferred.
#
# Replacing the handlers instead would take system calls every time, and would undo what C libraries
# have installed over them. Masking the signals does nothing, as another thread then receives them.

ctypedef int (*IsMainThread)() noexcept

cdef enum:
    WORDS_SEARCHED = 256

cdef IsMainThread is_main_thread = <IsMainThread>dlsym(RTLD_DEFAULT, "_PyOS_IsMainThread")
cdef unsigned long* main_thread = NULL  # Points to CPython's record of the main thread's id.
cdef unsigned long saved_id = 0  # The main thread's id, while that record is blank.
cdef long depth = 0  # How many calls of `enter` the main thread has yet to leave.
cdef long finalizers = 0  # How many of those are in finalizers, which have nobody to raise to.


cdef void warn_cannot_defer() noexcept:
    global is_main_thread
    is_main_thread = NULL
    warnings.warn(
        "allocator: signal handlers cannot be put off in this version of Python, so memory may be "
        "lost or corrupt after a KeyboardInterrupt. Do not go on after one.", RuntimeWarning)


cdef bint find_main_thread() noexcept:
    """Find CPython's record of the main thread's id, by blanking each candidate word in turn."""
    global main_thread
    cdef unsigned long* words = <unsigned long*>dlsym(RTLD_DEFAULT, "_PyRuntime")
    cdef unsigned long thread = PyThread_get_thread_ident()
    cdef int i
    if words:
        for i in range(WORDS_SEARCHED):
            if words[i] == thread:
                words[i] = 0
                main_thread = NULL if is_main_thread() else &words[i]
                words[i] = thread
                if main_thread:
                    return True
    warn_cannot_defer()
    return False


cdef inline bint is_deferring() noexcept:
    """Say whether this thread has signals deferred."""
    return depth and saved_id == PyThread_get_thread_ident()


cdef int run_pending_handlers(void* argument) noexcept:
    return PyErr_CheckSignals()


cdef inline void set_depth(long value) noexcept:
    global depth
    cdef bint opening = value and not depth
    depth = value
    main_thread[0] = 0 if value else saved_id
    # Under a tracer, 3.11 retries for ever while it thinks that this thread has a handler to run.
    # A pending call makes it think again.
    if opening and PY_VERSION_HEX < 0x030C0000:
        Py_AddPendingCall(run_pending_handlers, NULL)


cdef inline int run_handlers_now() except -1:
    """Run the pending handlers.

    `Py_MakePendingCalls` is the slower way, but it also takes the call that `set_depth` queued.
    """
    return Py_MakePendingCalls() if PY_VERSION_HEX < 0x030C0000 else PyErr_CheckSignals()


cdef bint enter() noexcept:
    """Begin deferring signals. Calls nest, and each result must be passed to `leave`.

    The result is false on a thread that runs no handlers, where there is nothing to defer.
    """
    global saved_id
    if not is_deferring():
        if not (is_main_thread and is_main_thread() and (main_thread or find_main_thread())):
            return False
        saved_id = main_thread[0]
    set_depth(depth + 1)
    return True


cdef int leave(bint entered) except -1:
    """Undo one `enter`. The outermost call runs the handlers, and raises what they raise."""
    if entered:
        set_depth(depth - 1)
        if not depth:
            run_handlers_now()
    return 0


cdef void leave_without_raising(bint entered) noexcept:
    """Undo one `enter`, and leave the handlers to run at the next bytecode."""
    if entered:
        set_depth(depth - 1)
        if not depth:
            Py_AddPendingCall(run_pending_handlers, NULL)  # A full queue already has such a call.


cdef bint enter_finalizer() noexcept:
    """Begin deferring signals even within `interruptibly`, since a finalizer's error is lost."""
    global finalizers
    cdef bint entered = enter()
    finalizers += entered
    return entered


cdef void leave_finalizer(bint entered) noexcept:
    global finalizers
    finalizers -= entered
    leave_without_raising(entered)


def uninterrupted(function, undo=None):
    """Wrap a function so that each call runs with signals deferred.

    If a handler raises as a call ends, the caller cannot know that the call took effect. So `undo`
    is then called, with the result and the arguments.
    """
    def wrapper(*args, **kwargs):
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

    return functools.update_wrapper(wrapper, function)


def finalizer(function):
    """Wrap a `__del__` or a weak reference's callback so that it runs with signals deferred.

    The call is skipped while Python exits.
    """
    def wrapper(*args):
        if Py_IsFinalizing():
            return
        cdef bint entered = enter_finalizer()
        try:
            function(*args)
        finally:
            leave_finalizer(entered)

    return functools.update_wrapper(wrapper, function)


def interruptibly(function, /, *args, **kwargs):
    """Call the user's code, or wait, without deferring signals. Pending handlers run first."""
    cdef long outer = depth
    if not is_deferring() or finalizers:
        return function(*args, **kwargs)
    set_depth(0)
    try:
        run_handlers_now()
        return function(*args, **kwargs)
    finally:
        set_depth(outer)


def run_handlers():
    """Run the handlers of deferred signals now, at a point where an exception does no harm."""
    interruptibly(tuple)


cdef class _UninterruptedContext:
    """Wraps a context manager so that its entry and exit defer signals, and its block does not."""

    cdef object make, inner

    def __init__(self, make):
        self.make, self.inner = make, make()

    def __call__(self, function):
        """Decorate a function, so that each call of it runs in a new context."""
        kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if any([is_kind(function) for is_kind in kinds]):
            raise TypeError(
                f"the body of {function.__name__} runs only after the call has returned, so use a "
                "`with` block inside it in place of this decorator")

        def decorated(*args, **kwargs):
            with _UninterruptedContext(self.make):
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
        except BaseException as second:
            # From Python 3.12, contextlib's frame and the block's error refer to each other, and
            # would keep the block's arrays until the next garbage collection.
            clear_frames(second.__traceback__)
            raise
        finally:
            leave(entered)
        return handled


def uninterrupted_context(generator):
    """Do as `contextlib.contextmanager` does, but defer signals before and after the `yield`."""
    make = contextlib.contextmanager(generator)

    def context(*args, **kwargs):
        return _UninterruptedContext(functools.partial(make, *args, **kwargs))

    return functools.update_wrapper(context, generator)


def _after_fork():
    """Keep only the forking thread's deferral, since that thread is the child's main thread."""
    global depth, finalizers
    if is_deferring():
        set_depth(depth)
    else:
        depth = finalizers = 0


os.register_at_fork(after_in_child=_after_fork)
if not is_main_thread:
    warn_cannot_defer()


# --- The garbage collector ------------------------------------------------------------------------
#
# A collection runs finalizers on the thread that triggers it, between any two steps. A finalizer
# that used the allocator would get through a reentrant lock and find its records half changed. So
# the collector is paused for as long as such a lock is held. Signal handlers can do the same harm,
# so a `with` block on the lock also runs with signals deferred.

# There is one collector, so all the locks share one count of how often they are held.
cdef long holds = 0
cdef bint was_collecting = False


cdef void set_holds(long count) noexcept:
    """Set the count of holds, and pause or resume the collector as it leaves or reaches 0."""
    global holds, was_collecting
    if count > 0 and not holds:
        was_collecting = PyGC_Disable()
    elif count <= 0 and holds and was_collecting:
        PyGC_Enable()
    holds = max(count, 0)


cdef class GcPausingLock:
    """A reentrant lock that pauses the garbage collector, in every thread, while it is held."""

    cdef object _acquire, _release
    cdef long depth
    cdef bint entered  # What `enter` returned to the thread that holds the lock.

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
        """Take the lock and return True, unless any thread holds it, this one included.

        Unlike a `with` block, this does not defer signals.
        """
        if self.depth or not self._acquire(False):
            return False
        self.note(1)
        return True

    cpdef release(self):
        self._release()
        self.note(-1)

    cdef void note(self, long change) noexcept:
        self.depth += change
        set_holds(holds + change)


def _forget_holds():
    """Resume the collector in a forked child, where the threads that held locks do not exist."""
    set_holds(0)


os.register_at_fork(after_in_child=_forget_holds)


# --- Frames ---------------------------------------------------------------------------------------
#
# These functions walk the Python stack without adding a frame to it.

# Whose code a file holds. LIBRARY is CuPy, NumPy or the like, or compiled code. PACKAGE is any
# other installed package.
cpdef enum Origin:
    OURS
    LIBRARY
    PACKAGE
    USER


@cython.binding(False)
def innermost(is_wanted, str last_file):
    """Return the file, line and function of the innermost frame whose file is wanted, or None.

    The search gives up at a frame of `last_file`.
    """
    cdef void* first = PyEval_GetFrame()
    frame = <object>first if first else None
    while frame is not None and (filename := code_of(frame).co_filename) != last_file:
        if is_wanted(filename):
            return filename, frame.f_lineno or 0, code_of(frame).co_name
        frame = frame.f_back
    return None


@cython.binding(False)
def trail(origin_of):
    """Return the file, line and function of each frame that a message may need, innermost first.

    The list ends with the first frame of the user's. Of other packages' frames it has only the
    first, since a line number takes long to find and their stacks can be deep.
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


cdef enum:
    FRAMES_IN_A_KEY = 64
    MOST_KEYS = 1 << 16


cdef class StackMemo:
    """Remembers a function's result for each stack, since finding its line numbers takes long.

    A stack is known by the code and the instruction of its innermost frames. The function returns
    its result, and whether that may be remembered.
    """

    cdef object function
    cdef dict known  # Each result comes with its stack's code objects, whose addresses stay unique.

    def __init__(self, function):
        self.function, self.known = function, {}

    def __call__(self):
        cdef uintptr_t[2 * FRAMES_IN_A_KEY] words
        cdef size_t count = 0
        cdef PyObject* caller = <PyObject*>PyEval_GetFrame()
        frame = <object>caller if caller else None
        while frame is not None and count < 2 * FRAMES_IN_A_KEY:
            code = code_of(frame)
            words[count], words[count + 1] = <uintptr_t><void*>code, instruction_of(frame)
            count += 2
            caller = caller_of(frame)
            frame = <object>caller if caller else None
            Py_XDECREF(caller)
        key = (<char*>words)[:count * sizeof(uintptr_t)]
        if (found := self.known.get(key)) is not None:
            return found[0]
        result, can_remember = self.function()
        if can_remember:
            if len(self.known) >= MOST_KEYS:
                self.known.clear()
            self.known[key] = result, [<object><void*>words[i] for i in range(0, count, 2)]
        return result


# --- Stand-ins ------------------------------------------------------------------------------------
#
# These take the place of CuPy's two memory types where CuPy is not installed.


cdef class BaseMemory:
    """A piece of device memory, with the fields that CuPy's class of this name has."""

    cdef public intptr_t ptr
    cdef public size_t size
    cdef public int device_id


cdef class MemoryPointer:
    """An address in a `BaseMemory`, which the pointer keeps alive."""

    cdef readonly intptr_t ptr
    cdef readonly int device_id
    cdef readonly BaseMemory mem

    def __init__(self, BaseMemory mem not None, intptr_t offset):
        self.ptr = mem.ptr + offset
        self.device_id = mem.device_id
        self.mem = mem


# --- Deallocation ---------------------------------------------------------------------------------
#
# These hooks run as one of CuPy's compiled objects dies, since its types take no weak reference and
# no `__del__`.
#
# Destroying a Graph invalidates a strict capture that is open, and ends the chance to wait for its
# launches, so its deallocator is wrapped. A texture may have to outlive its last reference, so its
# class is given a finalizer, which can keep it alive.

ctypedef void (*Dealloc)(PyObject*) noexcept

cdef Dealloc original_dealloc = NULL
cdef Driver driver
cdef dict callbacks = {}  # The callback of each instance, by its id.
cdef dict type_finalizers = {}  # The callback of each class.


cdef int add_referent(PyObject* referent, void* found) except -1:
    (<list>found).append(<object>referent)
    return 0


cdef void run_callback(PyObject* instance) noexcept:
    callback = callbacks.pop(<uintptr_t>instance, None)
    if callback is None or Py_IsFinalizing():
        return
    referents = []
    if PyObject_IS_GC(instance):
        instance.ob_type.tp_traverse(instance, <visitproc>add_referent, <void*>referents)
    cdef bint entered = enter_finalizer()
    try:
        callback(referents)
    finally:
        leave_finalizer(entered)


cdef void dealloc_wrapper(PyObject* instance) noexcept:
    """Run the instance's callback, and then its own deallocator in relaxed capture mode."""
    cdef PyObject* kind
    cdef PyObject* error
    cdef PyObject* traceback
    cdef int mode = RELAXED
    # The callback can start a collection, which must not find an object that is already dead.
    if PyObject_IS_GC(instance):
        PyObject_GC_UnTrack(instance)
    PyErr_Fetch(&kind, &error, &traceback)
    run_callback(instance)
    PyErr_Restore(kind, error, traceback)
    cdef bint exchanged = driver.cuThreadExchangeStreamCaptureMode(&mode) == 0
    original_dealloc(instance)
    if exchanged:
        driver.cuThreadExchangeStreamCaptureMode(&mode)


def wrap_deallocator(type kind not None, DriverTable table not None):
    """Wrap a type's deallocator, for `before_deallocation`. Only one type can be wrapped."""
    global original_dealloc, driver
    if original_dealloc:
        raise RuntimeError("a deallocator is already wrapped")
    driver = table.functions
    cdef Dealloc* slot = <Dealloc*>&(<PyTypeObject*>kind).tp_dealloc
    original_dealloc = slot[0]
    slot[0] = dealloc_wrapper


def before_deallocation(instance, callback):
    """Have `callback` called just before an instance of the wrapped type is destroyed.

    The callback must not refer to the instance. It is given a list of the objects that the instance
    refers to.
    """
    callbacks[id(instance)] = callback


cdef void call_finalizer(instance) noexcept:
    if Py_IsFinalizing():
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
    """Have `callback` called once with each instance of a class that is about to die.

    Nothing is done for a class that has a finalizer of its own.
    """
    cdef Dealloc* slot = <Dealloc*>finalizer_slot(kind)
    if slot[0] == NULL or slot[0] == finalize:
        slot[0] = finalize
        type_finalizers[kind] = callback
