# cython: binding=False
"""Reports the calls, the instructions and the attribute reads of the Python that a thread runs.

From Python 3.12 the events come from `sys.monitoring`, beside those of a debugger or of coverage.
Before that they come from a C trace function, which passes events on to the one that it displaced.

Neither says which object an instruction works on. So for the length of a run, the `tp_getattro`
slot of each class that the function can reach points at a hook here. Compiled code goes through
that slot too, so `getattr`, `attrgetter` and `str.format` are all seen. Other threads pass through
the hooks unreported. The GIL guards all the tables.
"""

cimport cython
from cpython.object cimport Py_EQ, Py_NE, Py_TYPE, PyObject, PyTypeObject
from cpython.version cimport PY_VERSION_HEX

from allocator.functions.python._objects cimport address_of, native_base

import gc
import sys
import threading
from types import FrameType, FunctionType, ModuleType, SimpleNamespace

from allocator import cupy_types

cdef extern from "frameobject.h":
    """
    static __thread PyObject *allocator_tracer, *allocator_collecting_in;
    static __thread int allocator_muted, allocator_tracers;
    static __thread Py_tracefunc allocator_displaced;
    #if PY_VERSION_HEX < 0x030B0000
    #define PyFrame_GetLasti(frame) (2 * (frame)->f_lasti)
    #endif
    #define OFFSET_IN(frame) PyFrame_GetLasti((PyFrameObject*)(frame))
    #define CODE_IN(frame) ((PyObject*)PyFrame_GetCode((PyFrameObject*)(frame)))
    #define SLOT(kind, name) (*(void**)&((PyTypeObject*)(kind))->name)
    #define GETATTRO(kind) (&SLOT(kind, tp_getattro))
    #define REPR(kind) (&SLOT(kind, tp_repr))
    #define COMPARE(kind) (&SLOT(kind, tp_richcompare))
    #define VECTORCALL(kind) (&SLOT(kind, tp_vectorcall))
    """
    ctypedef struct PyFrameObject
    ctypedef int (*Py_tracefunc)(PyObject*, PyFrameObject*, int, PyObject*) except -1
    ctypedef struct PyThreadState:
        Py_tracefunc c_tracefunc
        PyObject* c_traceobj
        int tracing

    PyObject* innermost "allocator_tracer"  # This thread's, or NULL while its tracers are paused.
    PyObject* collecting_in "allocator_collecting_in"
    int is_muted "allocator_muted"  # Whether this thread is running a tracer's own methods.
    int started "allocator_tracers"
    Py_tracefunc displaced "allocator_displaced"

    int PyTrace_CALL, PyTrace_OPCODE
    PyThreadState* PyThreadState_Get()
    PyFrameObject* PyEval_GetFrame()
    void PyEval_SetTrace(Py_tracefunc, PyObject*)
    void PyType_Modified(PyTypeObject*)
    Py_ssize_t PyVectorcall_NARGS(size_t)
    int OFFSET_IN(object)
    object CODE_IN(object)
    void** GETATTRO(object)
    void** REPR(object)
    void** COMPARE(object)
    void** VECTORCALL(object)

ctypedef object (*Getter)(object, object)
ctypedef object (*Printer)(object)
ctypedef object (*Comparer)(object, object, int)
ctypedef object (*Caller)(object, PyObject**, size_t, PyObject*)

cdef bint HAS_MONITORING = PY_VERSION_HEX >= 0x030C0000
cdef object ndarray = cupy_types.ndarray

EVERY_ATTRIBUTE = "all attributes"
IDENTITY = "its identity"
"""These two take the place of an attribute's name, for a read that has none."""

ADDRESS_ATTRIBUTES = frozenset({"data", "base", "cstruct", "__cuda_array_interface__"})
"""Of an array's attributes only these are reported, since they show where it lies."""


@cython.final
cdef class Site:
    """An instruction that matters. `index` is its place among those of its `Bytecode`."""

    def __init__(self, bytecode, index, action, name):
        self.bytecode, self.index, self.action, self.name = bytecode, index, action, name
        self.is_call, self.is_attribute = action in ("call", "store item"), action == "attribute"


cdef class Tracer:
    """A subclass has the methods `on_call`, `on_instruction`, `on_attribute`, `on_failure` and
    `on_next_instruction`.

    Tracers nest, and the inner one hears of each event first.
    """

    def __init__(self):
        self.traced, self.ignored, self.names, self.callees = {}, set(), set(), {}
        self.known, self.substitutes, self.hooked, self.codes = {}, {}, {}, {}
        self.shown = {}

    def run(self, function, /, *args, **kwargs):
        """Call the function with this tracer listening. Call `close` afterwards."""
        global innermost
        self.outer = <Tracer>innermost if innermost else None
        if problem := start_events():
            self.on_failure(problem)
        running.append(self)
        innermost = <PyObject*>self
        try:
            return function(*args, **kwargs)
        finally:
            innermost = NULL
            running.remove(self)
            try:
                if not stop_events() or (self.traced and not self.has_stepped):
                    self.on_failure("a debugger has taken the place of its tracer")
            finally:
                innermost, self.outer = (<PyObject*>self.outer if self.outer else NULL), None

    def close(self):
        """Give the classes their own slots back, and stop the reports of instructions."""
        while self.hooked:
            unhook(self.hooked.popitem()[1])
        while self.codes:
            count_instruction_listener(self.codes.popitem()[1], -1)

    def trace(self, code, list sites):
        """Report the instructions of this code."""
        if address_of(code) not in self.traced:
            self.traced[address_of(code)], self.codes[address_of(code)] = sites, code
            self.latest_code = None
            count_instruction_listener(code, 1)

    def hook(self, kind):
        """Report the attribute reads of this class's instances."""
        if address_of(kind) not in self.hooked:
            self.hooked[address_of(kind)] = kind
            hook(kind)

    cpdef bint is_in_traced_code(self) except -1:
        cdef void* frame = <void*>self.frame if is_muted else <void*>PyEval_GetFrame()
        if frame == NULL or <object>frame is None:
            return False
        return self.sites_of(CODE_IN(<object>frame)) is not None

    cdef inline list sites_of(self, code):
        """The sites of traced code, or None. Most events are about the same code as the last."""
        if code is not self.latest_code:
            self.latest_code, self.latest_sites = code, self.traced.get(address_of(code))
        return self.latest_sites

    cdef bint is_innermost(self) noexcept:
        return innermost == <PyObject*>self


cdef list running = []  # The tracers of all threads.


def current_tracer():
    """This thread's innermost tracer, unless it is paused."""
    return <Tracer>innermost if innermost and not is_muted else None


def untraced(function, /, *args, **kwargs):
    """Call the function with this thread's tracers paused."""
    global innermost
    cdef PyObject* paused = innermost
    innermost = NULL
    try:
        return function(*args, **kwargs)
    finally:
        innermost = paused


# Calls and instructions.

cdef int tool = -1  # Our id in sys.monitoring
cdef int monitored_runs = 0
cdef dict instruction_listeners = {}


cdef start_events():
    """Returns why no event will arrive, or None."""
    global started, displaced, tool, monitored_runs
    cdef PyThreadState* thread = PyThreadState_Get()
    started += 1
    hook_builtin_classes(1)
    if not HAS_MONITORING:
        if started == 1:
            displaced = thread.c_tracefunc
            PyEval_SetTrace(on_trace_event, thread.c_traceobj)
        return "it is called from a debugger" if thread.tracing else None
    monitoring = sys.monitoring
    monitored_runs += 1
    if tool < 0:
        free = [each for each in (4, 3) if monitoring.get_tool(each) is None]
        if not free:
            return "sys.monitoring has no tool id left"
        tool = free[0]
        monitoring.use_tool_id(tool, "allocator")
        monitoring.register_callback(tool, monitoring.events.PY_START, _on_start)
        monitoring.register_callback(tool, monitoring.events.INSTRUCTION, _on_instruction)
    monitoring.set_events(tool, monitoring.events.PY_START)
    return "it is called from a debugger" if thread.tracing else None


cdef bint stop_events() except -1:
    """Returns whether they kept coming to the end."""
    global started, monitored_runs
    cdef PyThreadState* thread = PyThreadState_Get()
    started -= 1
    hook_builtin_classes(-1)
    if HAS_MONITORING:
        monitored_runs -= 1
        if tool >= 0 and not monitored_runs:
            sys.monitoring.set_events(tool, 0)
        return True
    if thread.c_tracefunc != on_trace_event:
        return False
    if not started:
        PyEval_SetTrace(displaced, thread.c_traceobj)
    return True


cdef count_instruction_listener(code, int change):
    if HAS_MONITORING and tool >= 0:
        count = instruction_listeners.pop(address_of(code), 0) + change
        if count:
            instruction_listeners[address_of(code)] = count
        sys.monitoring.set_local_events(
            tool, code, sys.monitoring.events.INSTRUCTION if count else 0)


def _on_start(code, offset):
    if innermost and not is_muted:
        report_call(code)


def _on_instruction(code, int offset):
    if innermost and not is_muted:
        report_instruction(code, offset)


cdef int on_trace_event(PyObject* obj, PyFrameObject* raw, int event, PyObject* arg) except -1:
    frame = <object>raw
    if innermost and not is_muted:
        if event == PyTrace_OPCODE:
            report_instruction(CODE_IN(frame), OFFSET_IN(frame))
        elif event == PyTrace_CALL and report_call(CODE_IN(frame)):
            frame.f_trace_opcodes = True
    return displaced(obj, raw, event, arg) if displaced and event != PyTrace_OPCODE else 0


cdef bint report_call(code) except -1:
    """Returns whether any tracer wants the frame's instructions."""
    cdef Tracer tracer = <Tracer>innermost
    cdef bint is_wanted = False
    key = address_of(code)
    while tracer is not None:
        if key not in tracer.ignored:
            tell(tracer, "on_call", (code,))
        is_wanted |= key in tracer.traced
        tracer = tracer.outer
    return is_wanted


cdef report_instruction(code, int offset):
    cdef Tracer tracer = <Tracer>innermost
    cdef Site site
    while tracer is not None:
        if (sites := tracer.sites_of(code)) is not None:
            if tracer.awaited is not None:
                tell(tracer, "on_next_instruction", ())
            tracer.site = site = <Site>(<list>sites)[offset >> 1]
            tracer.has_stepped = True
            if site is None or (site.is_call and not tracer.callees):
                pass
            elif not (site.is_attribute and site.name in tracer.names):
                tell(tracer, "on_instruction", (site,))
        tracer = tracer.outer


cdef tell(Tracer tracer, str method, tuple args):
    """An error in a tracer costs the graph, and never reaches the program that it watches."""
    global is_muted
    cdef PyFrameObject* frame = PyEval_GetFrame()
    is_muted += 1
    tracer.frame = <object>frame if frame else None
    try:
        getattr(tracer, method)(*args)
    except Exception as error:
        tracer.on_failure(f"it could not be watched ({type(error).__name__}: {error})")
    except BaseException:
        tracer.on_failure("it was interrupted")
        raise
    finally:
        tracer.frame = None
        is_muted -= 1


# Attribute reads.

# By the id of a class: its own `tp_getattro` and `tp_repr`, and how many tracers have hooked it.
# A compiled class stays here for good, since a compiled subclass that is made meanwhile inherits a
# hook.
cdef dict originals = {}
cdef Getter get_from_class = <Getter>GETATTRO(type)[0]
cdef Getter get_from_module = <Getter>GETATTRO(ModuleType)[0]
cdef Getter get_from_array = <Getter>GETATTRO(ndarray)[0]
cdef Comparer compare_namespaces = <Comparer>COMPARE(SimpleNamespace)[0]
cdef Caller call_type = <Caller>VECTORCALL(type)[0]
cdef tuple BUILTIN_CLASSES = (FunctionType, FrameType, SimpleNamespace, threading.local, super)
cdef int builtin_users = 0


# The `tp_getattro` of some hooked classes, by a few bits of their addresses. This saves a lookup in
# `originals` at each read of an attribute.
cdef enum:
    RECENT = 64
cdef PyTypeObject* recent_classes[RECENT]
cdef Getter recent_getters[RECENT]


cdef inline size_t place_among_recent(kind) noexcept:
    return (<size_t><void*>kind >> 4) % (RECENT - 3)


cdef hook(kind):
    record = originals.setdefault(address_of(kind), [0, 0, 0])
    record[2] += 1
    if GETATTRO(kind)[0] != <void*>hooked_get:
        record[0], GETATTRO(kind)[0] = <size_t>GETATTRO(kind)[0], <void*>hooked_get
        # Specialised instructions bypass the slot until the class has a new version.
        if native_base(kind) is not kind or PY_VERSION_HEX < 0x030B0000:
            PyType_Modified(<PyTypeObject*>kind)
    recent_classes[place_among_recent(kind)] = <PyTypeObject*>kind
    recent_getters[place_among_recent(kind)] = <Getter><size_t>record[0]
    if REPR(kind)[0] == REPR(object)[0] or REPR(kind)[0] == <void*>print_namespace:
        record[1], REPR(kind)[0] = <size_t>REPR(kind)[0], <void*>hooked_print


cdef rehook(kind):
    if originals[address_of(kind)][2]:
        originals[address_of(kind)][2] -= 1
        hook(kind)


cdef unhook(kind):
    record = originals[address_of(kind)]
    record[2] -= 1
    if not record[2]:
        recent_classes[place_among_recent(kind)] = NULL
        if GETATTRO(kind)[0] == <void*>hooked_get:
            GETATTRO(kind)[0] = <void*><size_t>record[0]
        if REPR(kind)[0] == <void*>hooked_print:
            REPR(kind)[0] = <void*><size_t>record[1]
        if native_base(kind) is not kind:
            del originals[address_of(kind)]


cdef Printer print_namespace = <Printer>REPR(SimpleNamespace)[0]


cdef hook_builtin_classes(int change):
    """A class, a module and an array have hooks of their own, which need no table."""
    global builtin_users
    builtin_users += change
    if builtin_users != (change > 0):
        return
    cdef bint on = builtin_users
    for kind in BUILTIN_CLASSES:
        hook(kind) if on else unhook(kind)
    GETATTRO(type)[0] = <void*>hooked_class_get if on else <void*>get_from_class
    GETATTRO(ModuleType)[0] = <void*>hooked_module_get if on else <void*>get_from_module
    GETATTRO(ndarray)[0] = <void*>hooked_array_get if on else <void*>get_from_array
    COMPARE(SimpleNamespace)[0] = <void*>hooked_compare if on else <void*>compare_namespaces
    VECTORCALL(type)[0] = <void*>hooked_type if on else <void*>call_type
    if PY_VERSION_HEX < 0x030B0000:
        PyType_Modified(Py_TYPE(sys))
    others = [each for each in gc.callbacks if each not in (_before_collection, _after_collection)]
    gc.callbacks[:] = [_before_collection, *others, _after_collection] if on else others


def _before_collection(phase, details):
    """The finalizers and callbacks that a garbage collection runs are not the function's."""
    global innermost, collecting_in
    if phase == "start" and innermost != NULL:
        collecting_in, innermost = innermost, NULL


def _after_collection(phase, details):
    global innermost, collecting_in
    if phase == "stop" and collecting_in != NULL:
        collecting_in, innermost = NULL, collecting_in


cdef size_t original_slot(owner, int which) except 0:
    cdef PyTypeObject* kind = Py_TYPE(owner)
    while (record := originals.get(address_of(<object>kind))) is None or not record[which]:
        kind = kind.tp_base
    return record[which]


cdef inline bint is_reporting() noexcept:
    """What a debugger reads, between two lines of the function, is not the function's."""
    return innermost and not is_muted and not PyThreadState_Get().tracing


cpdef report_read(owner, name):
    cdef Tracer tracer = <Tracer>innermost if is_reporting() else None
    while tracer is not None:
        is_known = address_of(owner) in tracer.known or address_of(type(owner)) in tracer.known
        if is_known or tracer.is_in_traced_code():
            tell(tracer, "on_attribute", (owner, name))
        tracer = tracer.outer


cdef report_read_by_traced_code(owner, name):
    if is_reporting() and (<Tracer>innermost).is_in_traced_code():
        report_read(owner, name)


cpdef substitute_for(value):
    """What the function gets in place of an attribute's value."""
    cdef Tracer tracer = <Tracer>innermost if is_reporting() else None
    while tracer is not None:
        if tracer.substitutes:
            return tracer.substitutes.get(address_of(value), value)
        tracer = tracer.outer
    return value


cdef shown_for(owner, name, value):
    cdef Tracer tracer = <Tracer>innermost
    while tracer is not None:
        if tracer.shown and (shown := tracer.shown.get((address_of(owner), name))):
            return shown[2] if value is shown[1] else value
        tracer = tracer.outer
    return value


cdef hooked_get(owner, name):
    cdef size_t place = place_among_recent(type(owner))
    cdef Getter get = recent_getters[place] if recent_classes[place] == Py_TYPE(owner) else NULL
    if not get:
        get = <Getter>original_slot(owner, 0)
    if is_reporting():
        report_read(owner, name)
    try:
        value = get(owner, name)
    finally:
        # For a class with its own `__getattribute__`, the first call replaces the slot.
        if GETATTRO(type(owner))[0] != <void*>hooked_get and address_of(type(owner)) in originals:
            rehook(type(owner))
    if is_reporting():
        return substitute_for(shown_for(owner, name, value))
    if not started:
        for tracer in running[:]:
            if type(value) is ndarray or type(value) is (<Tracer>tracer).proxy_class:
                value = tracer.for_other_threads(owner, name, value)
    return value


cdef hooked_class_get(owner, name):
    report_read_by_traced_code(owner, name)
    return get_from_class(owner, name)


cdef hooked_module_get(owner, name):
    report_read_by_traced_code(owner, name)
    return get_from_module(owner, name)


cdef hooked_array_get(owner, name):
    if innermost and name in ADDRESS_ATTRIBUTES:
        (<Tracer>innermost).address_reads += not is_muted
        report_read_by_traced_code(owner, name)
    return get_from_array(owner, name)


cdef hooked_print(owner):
    """The default `repr` shows an object's address, and that of a namespace its attributes."""
    cdef Printer show = <Printer>original_slot(owner, 1)
    report_read(owner, EVERY_ATTRIBUTE if show == print_namespace else IDENTITY)
    return show(owner)


cdef hooked_compare(owner, other, int operation):
    if operation == Py_EQ or operation == Py_NE:
        report_read(owner, EVERY_ATTRIBUTE)
        report_read(other, EVERY_ATTRIBUTE)
    return compare_namespaces(owner, other, operation)


cdef hooked_type(callee, PyObject** args, size_t count, PyObject* keywords):
    cdef Tracer tracer
    if is_reporting() and PyVectorcall_NARGS(count) == 1:
        tracer, value = <Tracer>innermost, <object>args[0]
        if type(value) is tracer.proxy_class and tracer.is_in_traced_code():
            return value.__class__
    return call_type(callee, args, count, keywords)
