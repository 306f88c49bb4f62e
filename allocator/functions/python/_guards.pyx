# cython: binding=False, wraparound=False
"""The proof that a replay needs: everything that the function read is as it was.

A `Guard` says how to fetch one value from an earlier one, and what that value must be like. The
guards of a run form a tree whose roots are the function and its arguments, and each call walks that
tree again, in place. So a guard refers to no container, object or array, and keeps none alive.

Objects are compared by their class and by the attributes that were read, and not by identity. For
`is` to give the same answers, values that were one object must be one again, and all others must
still be distinct.
"""

cimport cython
from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next
from cpython.list cimport PyList_GET_ITEM
from cpython.long cimport PyLong_AsSsize_t
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport Py_TYPE, PyObject, PyTypeObject
from cpython.sequence cimport PySequence_Fast_GET_ITEM, PySequence_Fast_GET_SIZE
from libc.string cimport memcmp, memset

from allocator.functions.python._objects cimport (
    address_of, are_equal, attributes_of, defined_by, is_constant, native_base, stored,
)

import gc
from collections import OrderedDict, deque
from types import FunctionType, MappingProxyType

from allocator import cupy_types
from allocator.functions.python._objects import MISSING, store

cdef extern from "Python.h":
    """
    static int refers_to(PyObject* reference, PyObject* value) {
        return ((PyWeakReference*)reference)->wr_object == value && value != Py_None;
    }
    #define CELL_CONTENTS(cell) PyCell_GET(cell)
    #define FUNCTION_FIELD(function, field) (((PyFunctionObject*)(function))->field)
    #define CODE_OF(function) FUNCTION_FIELD(function, func_code)
    #define CLOSURE_OF(function) FUNCTION_FIELD(function, func_closure)
    #define DEFAULTS_OF(function) FUNCTION_FIELD(function, func_defaults)
    #define KEYWORDS_OF(function) FUNCTION_FIELD(function, func_kwdefaults)
    #define IS_DATA_DESCRIPTOR(value) (Py_TYPE(value)->tp_descr_set != NULL)
    #define VERSION_OF(kind) (((PyTypeObject*)(kind))->tp_version_tag)
    #define MRO_OF(kind) (((PyTypeObject*)(kind))->tp_mro)
    """
    bint refers_to(object reference, object value)
    PyObject* CELL_CONTENTS(object)
    PyObject* CODE_OF(object)
    PyObject* CLOSURE_OF(object)
    PyObject* DEFAULTS_OF(object)
    PyObject* KEYWORDS_OF(object)
    bint IS_DATA_DESCRIPTOR(object)
    unsigned int VERSION_OF(object)
    PyObject* MRO_OF(object)
    object PyObject_GenericGetDict(object, void*)

cdef object ndarray = cupy_types.ndarray, missing = MISSING, function_type = FunctionType

VARIES = object()
"""In the pattern of a container's items, this stands for one that has a guard of its own."""
cdef object varies = VARIES

cdef enum:
    # Libraries choose their kernels by alignment: that of a vector, or the driver's own.
    VECTOR = 16
    ALIGNED = 256
    MOST_HASHED = 16  # items of a container, and
    DEEPEST_HASHED = 3

# Where a guard finds an attribute, for one version of its holder's class.
cdef enum:
    ELSEWHERE
    IN_DICT  # or else in the class
    IN_CLASS
    IN_DEFAULTS
    IN_KEYWORDS

cdef int FOREVER = 1 << 30


@cython.final
cdef class Guard:
    """One value that a run has read. Its number is its position among the guards."""

    def __init__(self, Py_ssize_t parent, int fetch, key, str label):
        self.parent, self.fetch, self.key, self.label = parent, fetch, key, label
        self.last_read, self.index = FOREVER, (key if type(key) is int and fetch != KEY else 0)

    cpdef value_in(self, list values):
        """Fetch its value, given those of the guards before it. It must not be a root."""
        cdef PyObject* found
        if self.fetch == CALL:
            return self.key()
        holder = values[self.parent]
        if self.fetch == ATTRIBUTE:
            return stored(holder, self.key)
        if self.fetch == KEY:
            found = PyDict_GetItemWithError(holder, self.key)
        elif self.fetch == INDEX:
            is_there = self.index < PySequence_Fast_GET_SIZE(holder)
            found = PySequence_Fast_GET_ITEM(holder, self.index) if is_there else NULL
        elif self.fetch == ITEMS:
            return items_of(holder)
        elif self.fetch == CELL:
            return (<tuple>CLOSURE_OF(holder))[self.index]
        elif self.fetch == CONTENTS:
            found = CELL_CONTENTS(holder)
        elif self.fetch == DEFINITION:
            position, name = <tuple>self.key
            base = (<tuple>MRO_OF(holder))[<Py_ssize_t>position]
            found = PyDict_GetItemWithError(<object>(<PyTypeObject*>base).tp_dict, name)
        else:
            return self.key(holder)
        return <object>found if found else missing

    def add(self, list values, amount):
        """Add to its counter. No other thread can come between the read and the store."""
        if type(count := self.value_in(values)) is int:
            self.put(values, count + amount)

    def put(self, list values, value):
        """Store a value where it finds its own: in a cell, a dict, a class or an object."""
        holder = values[self.parent]
        if self.fetch == CONTENTS:
            holder.cell_contents = value
        elif self.fetch == KEY:
            holder[self.key] = value
        else:
            store(holder, self.key[1] if self.fetch == DEFINITION else self.key, value)

    cdef inline attribute_of(self, holder):
        """The same as `stored`. What a class defines stays there while it keeps its version."""
        cdef unsigned int version = VERSION_OF(<object>Py_TYPE(holder))
        cdef PyObject* found
        if not version or version != self.holder_version:
            self.find_place(type(holder))
        definition = <object>self.definition
        if self.place == IN_DICT:
            found = PyDict_GetItemWithError(PyObject_GenericGetDict(holder, NULL), self.key)
            return <object>found if found else definition
        if self.place == IN_CLASS:
            return definition
        if self.place == ELSEWHERE:
            return stored(holder, self.key)
        found = DEFAULTS_OF(holder) if self.place == IN_DEFAULTS else KEYWORDS_OF(holder)
        return <object>found if found else None

    cdef find_place(self, kind):
        definition = defined_by(kind, self.key)  # This gives the class a version, if it has none.
        self.definition, self.holder_version = <PyObject*>definition, VERSION_OF(kind)
        if kind is function_type and self.key in ("__defaults__", "__kwdefaults__"):
            # Their getters would run audit hooks.
            self.place = IN_DEFAULTS if self.key == "__defaults__" else IN_KEYWORDS
        elif type(definition) is property:
            self.place = IN_CLASS
        elif IS_DATA_DESCRIPTOR(definition) or native_base(kind) is not object:
            self.place = ELSEWHERE
        else:
            self.place = IN_DICT if (<PyTypeObject*>kind).tp_dictoffset else ELSEWHERE

    cdef inline bint accepts(self, value, list values) except -1:
        """The commonest tests are inline, since a call would take longer than they do."""
        if self.test == EQUAL:
            return value is self.expected or are_equal(self.expected, value)
        if self.test == SAME:
            return <PyObject*>value == PyList_GET_ITEM(values, PyLong_AsSsize_t(self.expected))
        if self.test == INSTANCE:
            return refers_to(self.expected, <object>Py_TYPE(value))
        return self.passes_other_test(value)

    cdef bint passes_other_test(self, value) except -1:
        cdef int test = self.test
        expected = self.expected
        if test == REFERENT:
            return refers_to(expected, value)
        if test == IDENTICAL:
            return value is expected
        if test == CODE:
            return type(value) is function_type and CODE_OF(value) == <PyObject*>expected
        if test == CLASS:
            return refers_to((<tuple>expected)[0], value) and self.has_same_members(value)
        if test == COUNTER:
            return type(value) is int
        if test == PATTERN:
            return has_pattern(value, expected)
        if test == MOVING_ARRAY:
            return type(value) is ndarray and has_layout(value, expected, False)
        if test == FIXED_ARRAY:
            return refers_to((<tuple>expected)[5], value) and has_layout(value, expected, True)
        if test == DATA:
            return has_data(value, expected)
        return True

    cdef bint has_same_members(self, kind) except -1:
        """CPython gives a class a new version whenever it or a base changes, so this is quick."""
        cdef unsigned int version = VERSION_OF(kind)
        if not version or version != self.class_version:
            defined_by(kind, "__init__")  # This gives the class a version, if it has none.
            version = VERSION_OF(kind)
            if members_of(kind) != (<tuple>self.expected)[1]:
                return False
            self.class_version = version
        return True


@cython.final
@cython.freelist(8)
cdef class Match:
    """What one call has for each guard. A graph refers to these values by number."""

    cdef readonly list values, arrays, addresses


@cython.final
cdef class Guards:
    """The guards of one run. `arrays` are the numbers of those whose arrays a replay can move."""

    cdef readonly list each
    cdef readonly tuple arrays
    cdef tuple overlap
    cdef list extents  # The guards of the arrays cover their layouts, and so these.
    cdef size_t table_size

    def __init__(self, list each, arrays, list values):
        self.each, self.arrays = each, tuple(arrays)
        cdef Match match = self.match_of(values)
        self.extents = [*map(extent_of, match.arrays)]
        self.overlap = overlaps_at(match.addresses, self.extents)
        self.table_size = 4 << len([g for g in each if g.is_distinct]).bit_length()

    def match(self, tuple roots):
        """The call's `Match`, or else the number of the first guard that fails.

        A number past the last guard means that the arrays overlap in another way.
        """
        cdef Py_ssize_t number, count = len(self.each)
        cdef list values = [None] * count
        cdef PyObject** seen = <PyObject**>PyMem_Malloc(self.table_size * sizeof(PyObject*))
        cdef Guard guard
        if not seen:
            raise MemoryError
        try:
            memset(seen, 0, self.table_size * sizeof(PyObject*))
            for number in range(count):
                guard = <Guard>self.each[number]
                if guard.fetch == ATTRIBUTE:
                    value = guard.attribute_of(<object>PyList_GET_ITEM(values, guard.parent))
                elif guard.fetch == ROOT:
                    value = roots[guard.index]
                else:
                    value = guard.value_in(values)
                if not guard.accepts(value, values):
                    return number
                if guard.is_distinct and not insert(seen, self.table_size - 1, <PyObject*>value):
                    return number
                values[number] = value
        finally:
            PyMem_Free(seen)
        cdef Match match = self.match_of(values)
        return match if overlaps_at(match.addresses, self.extents) == self.overlap else count

    cpdef Match match_of(self, list values):
        cdef Match match = Match.__new__(Match)
        match.values = values
        match.arrays = [values[<Py_ssize_t>number] for number in self.arrays]
        match.addresses = [array.data.ptr for array in match.arrays]
        return match


def outdated(list guards, list values, int after=-1):
    """The numbers of the guards whose values have changed since they were fetched.

    Only those that were last read after that eager call are looked at.
    """
    cdef list now = values[:], found = []
    cdef Guard guard
    cdef Py_ssize_t number
    for number in range(len(guards)):
        guard = <Guard>guards[number]
        if guard.last_read <= after:
            continue
        if guard.fetch == ATTRIBUTE:
            value = guard.attribute_of(now[guard.parent])
        else:
            value = now[number] if guard.fetch == ROOT else guard.value_in(now)
        if guard.fetch == ITEMS or type(value) is MappingProxyType is type(now[number]):
            now[number] = value  # Each fetch makes a new one.
        if guard.test == COUNTER:
            if type(value) is not int:
                found.append(number)
        elif guard.test == EQUAL or guard.test == ANY and is_constant(now[number]):
            if not are_equal(now[number], value):
                found.append(number)
        elif value is not now[number] or not guard.accepts(value, now):
            found.append(number)
    return found


cdef inline bint insert(PyObject** table, size_t mask, PyObject* value) noexcept:
    """Add an object to a hash set, and return whether it is new there."""
    cdef size_t place = (<size_t>value * 0x9E3779B97F4A7C15ULL >> 32) & mask
    while table[place]:
        if table[place] == value:
            return False
        place = (place + 1) & mask
    table[place] = value
    return True


cpdef items_of(container):
    """A sequence of a container's items, or of a mapping's keys and values in turn.

    For any other compiled object, such as an `lru_cache`, it has what that object refers to.
    """
    cdef Py_ssize_t position = 0
    cdef PyObject* key
    cdef PyObject* value
    cdef list items
    kind = type(container)
    if kind is list or kind is tuple:
        return container
    if issubclass(kind, OrderedDict):
        return [each for pair in OrderedDict.items(container) for each in pair]
    if kind is MappingProxyType:
        return gc.get_referents(container)
    if issubclass(kind, dict):
        items = []
        while PyDict_Next(container, &position, &key, &value):
            items.append(<object>key)
            items.append(<object>value)
        return items
    for base in (list, tuple, deque, set, frozenset, bytearray):
        if issubclass(kind, base):
            return list(base.__iter__(container))
    return sorted(gc.get_referents(container), key=id)  # A cache reorders its entries in use.


cdef bint has_pattern(items, tuple pattern) except -1:
    cdef Py_ssize_t index
    cdef PyObject* item
    cdef PyObject* expected
    if len(items) != len(pattern):
        return False
    for index in range(len(pattern)):
        item = PySequence_Fast_GET_ITEM(items, index)
        expected = PySequence_Fast_GET_ITEM(pattern, index)
        if item != expected and expected != <PyObject*>varies:
            if not are_equal(<object>expected, <object>item) or len(items) != len(pattern):
                return False
    return True


def names_of(owner):
    return tuple(attributes_of(owner))


cpdef list members_of(kind):
    """The name and the kind of each attribute of a class and of its bases in Python.

    A method that a run has called has a guard of its own. Any other matters only by being there.
    """
    cdef list members = []
    for base in <tuple>MRO_OF(kind):
        members.append(address_of(base))
        if native_base(base) is not base and not is_hidden(base):
            for name, value in (<dict>(<PyTypeObject*>base).tp_dict).items():
                members.append(name)
                members.append(address_of(type(value)))
    return members


cdef bint is_hidden(base) except -1:
    """A capture patches some of CuPy's classes, which must not count as a change."""
    return str((<dict>(<PyTypeObject*>base).tp_dict).get("__module__")).startswith("cupy")


def layout_of_array(array, bint is_fixed):
    """What `MOVING_ARRAY` expects. `FIXED_ARRAY` has a weak reference after this."""
    data = array.data
    place = data.ptr if is_fixed else misalignment(data.ptr)
    return array.shape, array.dtype, array.strides, place, data.device_id


cdef bint has_layout(array, tuple expected, bint is_fixed) except -1:
    dtype, data = array.dtype, array.data
    if array.shape != expected[0] or (dtype is not expected[1] and dtype != expected[1]):
        return False
    if array.strides != expected[2] or data.device_id != expected[4]:
        return False
    return data.ptr == expected[3] if is_fixed else misalignment(data.ptr) == <int>expected[3]


def data_of(array):
    """What `DATA` expects."""
    return array.shape, array.dtype, array.strides, array.flags.writeable, array.tobytes()


cdef bint has_data(array, tuple expected) except -1:
    cdef object[unsigned char, mode="c"] data
    flags = array.flags
    if (array.shape, array.dtype, array.strides, flags.writeable) != expected[:4]:
        return False
    if not flags.c_contiguous or len(expected[4]) < 4096:  # A small copy is quicker than a view.
        return array.tobytes() == expected[4]
    data = array.reshape(-1).view("B")
    return not memcmp(&data[0], <const char*><bytes>expected[4], len(data))


cpdef Py_hash_t rough_hash(value, int depth=0) except? -1:
    """A hash of the arguments that is equal in calls that one graph can serve.

    It narrows down the graphs whose guards a call tries. It looks into no object, and no list,
    which may be a log.
    """
    kind = type(value)
    if kind is ndarray:
        return hash((value.shape, value.dtype))
    if kind is int or kind is str or kind is bool:
        return hash(value)
    if kind is float:
        return hash(value) if value == value else 0
    if kind is function_type:
        return <Py_hash_t>CODE_OF(value)
    if (kind is tuple or kind is dict) and depth < DEEPEST_HASHED:
        if depth and len(value) > MOST_HASHED:
            return len(value)
        return hash(tuple([rough_hash(each, depth + 1) for each in items_of(value)]))
    return <Py_hash_t><PyObject*>kind


cpdef int misalignment(unsigned long long address):
    """The distance past a multiple of 256 of the least aligned address that a graph can share."""
    return address % VECTOR or (VECTOR if address % ALIGNED else 0)


cpdef check_device(array, int device):
    cdef int home = array.data.device_id
    if home != device and array.size:
        raise ValueError(f"an array is on device {home}, but device {device} is current")


cpdef tuple overlaps(list arrays):
    """For each array that shares addresses with a lower one: its number, the number of the lowest
    in its group, and the distance between their lowest bytes."""
    return overlaps_at([array.data.ptr for array in arrays], [*map(extent_of, arrays)])


def extent_of(array):
    """Where its bytes begin and end, relative to its pointer. An empty array gives None."""
    cdef long long length, stride, start = 0, end = array.itemsize
    for length, stride in zip(array.shape, array.strides):
        start += min(stride, 0) * (length - 1)
        end += max(stride, 0) * (length - 1)
    return (start, end) if array.size else None


cdef tuple overlaps_at(list addresses, list extents):
    cdef long long address, start, end, first_start = 0, reach = 0
    cdef Py_ssize_t number, first = 0
    if len(addresses) < 2:
        return ()
    spans, found = [], []
    for number, address in enumerate(addresses):
        if extents[number] is not None:
            start, end = <tuple>extents[number]
            spans.append((address + start, number, address + end))
    for start, number, end in sorted(spans):
        if start < reach:
            found.append((number, first, start - first_start))
        else:
            first, first_start = number, start
        reach = max(reach, end)
    return tuple(sorted(found))
