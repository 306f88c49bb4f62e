from allocator.functions.python._guards cimport Guard


cdef class Read:
    cdef readonly Py_ssize_t number  # That of its guard.
    cdef readonly Guard guard
    cdef readonly object value
    cdef readonly Read first  # An earlier read of the same object, which is the one to open.
    cdef readonly dict children  # By how each was fetched, and its key.
    cdef readonly bint is_argument, is_open
    cdef readonly bint is_whole  # Its guard covers all but the attributes that users have added.
    cdef bint is_handed_late  # It goes to an eager call after another, which must not change it.
    cdef readonly object role  # One of `trust.ROLES`, or None.
    cdef readonly object problem  # Why it cannot be opened, or None.
    cdef public object static  # The name of the static argument that it is in, or None.
    cdef public tuple stack  # Where the run fetched or stored it, if it can change.


cdef class Reads:
    cdef readonly list each, guards, values
    cdef readonly dict by_id
    cdef readonly object uncalled  # By a code's id, the ways to its functions that are yet to run.
    cdef readonly set packages  # Of the trusted values, and "events" or "fields" for those kinds.
    cdef readonly set names  # Of the trusted functions and classes.
    cdef public bint is_reflective  # `getattr` may be called anywhere, not only where it is named.
    cdef public bint is_trusting  # The run is inside a `pure` function, and may call anything.
    cdef object _tracer, _effects, _refuse, _device
    cdef set _settings

    cpdef Read root(self, position, value, label, bint is_argument)
    cpdef Read anchor(self, value, label)
    cpdef Read child(self, Read parent, int fetch, key, label, bint moves)
    cpdef compare(self, Read parent, describe)
    cdef compare_settings(self, dotted)
    cpdef Read open(self, Read read)
    cdef require_identity(self, Read read)
    cdef require_class(self, Read read)
    cpdef fix(self, Read read)
    cdef Read _append(self, Guard guard, value)
    cdef Read _fetch(self, Guard guard)
    cdef Read _add(self, Guard guard, value, bint is_argument)
    cdef bint _is_inside(self, Read read, Read container) except -1
    cdef _require(self, Read read, int test, expected)
    cdef _open(self, Read read, value, kind)
    cdef _watch_added_attributes(self, Read read, kind)
    cdef _reject(self, Read read, name)
    cdef _note_trusted(self, Read read, dotted)
    cdef _open_array(self, Read read)
    cdef _open_function(self, Read read, function)
    cdef _open_bound(self, Read read, method)
    cdef _open_class(self, Read read, kind)
    cdef _note_special_methods(self, Read read, position, base)
    cpdef Read definition(self, Read kind, position, name)
    cdef _open_listed(self, Read read, rule)
    cdef _refuse_misses(self, Read read)
    cdef _open_parts(self, Read read, names)
    cdef _open_part(self, Read holder, Read parent, int fetch, key, label)
    cdef bint _open_instance(self, Read read, value, base) except -1
    cdef _open_attributes(self, Read read)
    cdef Read contents(self, Read cell)
    cdef _open_items(self, Read read)
    cdef _open_numpy(self, Read read, array)
