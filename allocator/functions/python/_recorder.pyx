# cython: binding=False
"""Turns the events of a run into reads.

The tracer reports each global, cell, import and attribute that the run uses. The recorder fetches
the same value by way of a guard, and has `Reads` open it, which may bring more code and objects
under watch.

Reflection goes through the same hooks as an attribute read. The few ways round them are known by
their names, and each makes the guards stricter, or refuses.
"""

from allocator.functions.python._guards cimport Fetch, Test
from allocator.functions.python._objects cimport (
    address_of, attributes_of, defined_by, instance_dict, is_constant, native_base,
)
from allocator.functions.python._reads cimport Read, Reads
from allocator.functions.python._tracer cimport Site, Tracer

import importlib.util
import sys
import weakref
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from types import FrameType, FunctionType, ModuleType

import numpy as np

from allocator.cupy_types import ndarray
from allocator.functions.python import trust
from allocator.functions.python._guards import names_of
from allocator.functions.python._objects import MISSING, own, store
from allocator.functions.python._tracer import EVERY_ATTRIBUTE, IDENTITY
from allocator.functions.python.additions import Additions
from allocator.functions.python.bytecode import bytecode_of, codes_in
from allocator.support.call_sites import callers, trail_of

CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__setstate__")
STORES_BY_NAME = {"setattr", "delattr", "__setattr__", "__delattr__", "__set__", "__delete__"}
_READS_WHOLE_STATE = ("__dir__", "__getstate__", "__reduce__", "__reduce_ex__")
_NEVER_STORED = (
    "__code__", "__defaults__", "__kwdefaults__", "cell_contents", "__class__", "__bases__")
_BACK_DOORS = ("__globals__", "__closure__", "__builtins__")
_USED_IN_PART = (dict, list, int, np.ndarray)
_NUMPY_LAYOUT = ("shape", "dtype", "ndim", "size", "nbytes", "itemsize")


cdef class ReadRecorder(Tracer):
    """The part of a watch that runs with the function.

    `refusal` says why the run is not clean. While `abort` is set, a refusal raises what that gives,
    before the instruction that caused it has run.
    """

    cdef readonly Reads reads
    cdef readonly object effects
    cdef readonly object additions  # None for a body's run, in which any effect is refused.
    cdef readonly set dynamic  # The id of the holder and the name of each dynamic attribute.
    cdef public object refusal, abort, torch_draws
    cdef bint is_warm_up
    cdef public int cuts
    cdef readonly bint sees_addresses
    cdef readonly object tests_bools  # Where the run asked whether something `is` True or False.
    cdef readonly int open_contexts  # How many `with` blocks have an `__exit__` in traced code.
    cdef readonly set overwritten  # The attributes that it may have stored on an older object.
    # The constants that were fetched for the call which is running, and those that no eager call
    # has taken yet.
    cdef public list operands, unclaimed
    cdef object handed  # By a frame's id and a call in it, the constants on their way there.
    cdef object _functions  # By a code's id, the cells of each function that it may be running in.
    cdef Py_ssize_t _trusted_count
    cdef bint _has_log_arguments
    cdef Site _callee_site
    cdef object _callee_role
    cdef Read _latest_object

    def __init__(self, roots, device, effects, dict substitutes, bint is_warm_up, excluded):
        super().__init__()
        self.effects, self.substitutes, self.is_warm_up = effects, substitutes, is_warm_up
        self.reads = Reads(self, effects, self.refuse, device)
        self.handed, self._functions = defaultdict(list), defaultdict(list)
        self.overwritten, self.operands, self.unclaimed = set(), [], []
        self.dynamic = {(address_of(r.value), r.dynamic) for r in roots if r.dynamic}
        if excluded is not None:
            self.additions = Additions(self.reads, effects, self.refuse, excluded, not is_warm_up)
        try:
            for position, root in enumerate(roots):
                read = self.reads.root(position, root.value, root.label, root.is_argument)
                (read.first or read).static = root.static or (read.first or read).static
                if root.is_log and self._may_add_to(read.first or read):
                    self._has_log_arguments = True
                else:
                    self.reads.is_reflective |= self.reads.open(read).role == trust.REFLECTION
            self._note_trusted_names()
        except Exception as error:
            self.on_failure(f"its arguments cannot be compared ({error})")

    def refuse(self, problem, stack=None):
        reason = f"{problem}, at {trail_of(stack or callers())}"
        self.refusal = self.refusal or reason
        if self.abort:
            raise self.abort(reason)

    def on_failure(self, problem):
        self.refusal = self.refusal or problem

    def close(self):
        """Let go of all that the run has reached. It must not be used afterwards."""
        super().close()
        self.reads.close()
        self.effects.close()
        self.additions, self.awaited = None, None
        self.callees.clear()
        self.shown.clear()
        self._functions.clear()
        self.handed.clear()
        self.substitutes, self._latest_object, self.operands, self.unclaimed = {}, None, [], []

    # Calls.

    def on_call(self, code):
        while pending := self.reads.uncalled.pop(address_of(code), None):
            for fetch in pending:
                read = fetch()
                if read is not None and type(self.reads.open(read).value) is FunctionType:
                    self._enter(read.first or read)
        if address_of(code) in self._functions:
            self.open_contexts += (code.co_name == "__enter__") - (code.co_name == "__exit__")
            if address_of(code) not in self.traced:
                self.trace(code, bytecode_of(code).sites)
            if "vars" in code.co_names or "locals" in code.co_names:
                for name in code.co_freevars:
                    self._read_cell(code, name, None)
            return
        module = str(self.frame.f_globals.get("__name__"))
        if trust.is_library(module):
            self.ignored.add(address_of(code))
            if module.startswith("cupy") and code.co_name != "<module>":
                self.reads.compare_settings(module)
        elif not _is_standard(self.frame):
            caller = self.frame.f_back
            while caller and address_of(caller.f_code) not in self.traced and _is_standard(caller):
                caller = None if "importlib" in caller.f_code.co_filename else caller.f_back
            if caller and address_of(caller.f_code) in self.traced:
                where = trail_of(callers())
                self.on_failure(f"it calls {code.co_name} by a way that is not watched, at {where}")

    cdef _enter(self, Read function):
        """Fetch what the interpreter takes from a function as it calls it."""
        reads, code = self.reads, function.value.__code__
        if (Fetch.ATTRIBUTE, "__globals__") in function.children:
            return
        reads.child(function, Fetch.ATTRIBUTE, "__globals__", "its globals", False)
        for name in ("__defaults__", "__kwdefaults__"):
            label = f"the defaults of {code.co_name}"
            reads.open(reads.child(function, Fetch.ATTRIBUTE, name, label, True))
        cells = {
            name: reads.child(function, Fetch.CELL, position, name, True)
            for position, name in enumerate(code.co_freevars)
        }
        for each in codes_in(code):
            self._functions[address_of(each)].append(cells)
            self.ignored.discard(address_of(each))

    # Instructions.

    def on_instruction(self, Site site):
        action, name = site.action, site.name
        if self.callees and self._reaches_addition(site):
            pass
        elif action == "global":
            self._use(self._global(name), site)
        elif action == "cell":
            self._read_cell(site.bytecode.code, name, site)
        elif action == "call":
            self._note_call(site)
        elif action == "attribute":
            self._note_name(name, site.bytecode.code)
        elif action in ("store attribute", "delete attribute"):
            self._note_store(site)
        elif action == "store global":
            self._note_global_store(name)
        elif action == "store cell":
            for read in self._read_cell(site.bytecode.code, name, None):
                cell = self.reads.each[read.guard.parent]
                cell.stack = cell.stack or callers()
                self.effects.save_items(cell.number, cell.value)
        elif action == "import":
            self._read_import(site)
        elif action == "append to local":
            self._read_local_log(site)
        elif action == "is":
            self.tests_bools = self.tests_bools or callers()
        if self.shown:
            self._store_shown()

    cdef _store_shown(self):
        """Once the run may assign to a dynamic attribute, it holds the scalar, or what follows.

        Until then other threads can share its holder.
        """
        for key, (holder, _, scalar) in [*self.shown.items()]:
            if self.effects.stores_any_name or key[1] in self.effects.stored:
                store(holder, key[1], scalar)
                self.effects.always_changed.add((self.known[key[0]].number, key[1]))
                del self.shown[key]

    cdef Read _global(self, name):
        scope = self.reads.anchor(self.frame.f_globals, "its globals")
        read = self.reads.child(scope, Fetch.KEY, name, name, False)
        if read.value is MISSING:
            self._use(read, None)
            scope = self.reads.anchor(self.frame.f_builtins, "builtins")
            read = self.reads.child(scope, Fetch.KEY, name, name, False)
        return read

    cdef _read_cell(self, code, name, Site site):
        """A frame does not say which function it runs, so this reads every one that it could."""
        cells = [each[name] for each in self._functions[address_of(code)] if name in each]
        found = [*map(self.reads.contents, cells)]
        for read in found:
            self._use(read, site if len(found) == 1 or not _is_added_to(site) else None)
        return found

    cdef _read_import(self, Site site):
        relative = "." * site.bytecode.import_level(site) + site.name
        name = importlib.util.resolve_name(relative, self.frame.f_globals.get("__package__"))
        modules = self.reads.anchor(sys.modules, "sys.modules")
        for each in (name, name.partition(".")[0]):
            self._use(self.reads.child(modules, Fetch.KEY, each, each, False), None)

    cdef _note_global_store(self, name):
        """A store counts as a read, since it changes nothing only while the value is the same."""
        scope, first = self.frame.f_globals, self.frame.f_globals.get(name, MISSING)
        read = self.reads.child(self.reads.anchor(scope, ""), Fetch.KEY, name, name, False)
        self._use(read, None)
        read.stack = read.stack or callers()
        restore = partial(scope.pop, name, None) if first is MISSING else None
        self.effects.restorers.append(restore or partial(scope.__setitem__, name, first))

    cdef _note_stored_name(self, name, bint may_overwrite_unread):
        if name in _NEVER_STORED:
            self.refuse(f"it assigns to {name}, which a replay cannot do")
        self.effects.stores_any_name |= name == "__dict__"
        if name not in self.effects.stored:
            self.effects.stored[name] = callers()
        if may_overwrite_unread:
            self.overwritten.add(name)

    cdef _note_store(self, Site site):
        is_constructor = site.bytecode.code.co_name in CONSTRUCTORS
        is_new = is_constructor and site.bytecode.stores_on_self(site)
        self._note_stored_name(site.name, not (is_new or site.bytecode.ends_addition(site)))
        if site.action == "delete attribute":  # It raises if the attribute is not there.
            for number in [*self.effects.objects]:
                holder = self.reads.each[number]
                if holder.is_argument and not self.effects.has_assigned(number, site.name):
                    self.reads.compare(holder, HasAttribute(site.name))

    cdef _note_name(self, name, code):
        """Methods of compiled classes have no hook, so these few are known by their names."""
        if name in STORES_BY_NAME:
            self.effects.stores_any_name = True
            if code.co_name not in (*CONSTRUCTORS, name):
                self.reads.names.add(name)
        elif name in CONSTRUCTORS:
            if code.co_name not in CONSTRUCTORS:  # It may be making an older object afresh.
                self.effects.stores_any_name = True
                self.reads.names.add(name)
        elif name == "__getattribute__" and self._is_in_getter():
            if self._latest_object is not None:  # It may ask for any other attribute of that.
                self._read_all(self._latest_object, is_unseen=True)
        elif name in trust.IMPURE_ATTRIBUTES:
            if trust.IMPURE_ATTRIBUTES[name] in self.reads.packages:
                self.refuse(f"it uses {name}, which may have hidden state or effects")
        else:
            self.names.add(name)

    cdef _note_call(self, Site site):
        role = self.callees.pop((address_of(self.frame), site), None)
        self._callee_site, self._callee_role = site, role
        self.operands = self.handed.pop((address_of(self.frame), site), [])
        if role in (trust.MARKS_EAGER, trust.MARKS_PURE):
            if (use := site.bytecode.use_of(site)).is_callee and not use.attributes:
                made = trust.EAGER if role == trust.MARKS_EAGER else trust.LAUNCHER
                self.callees[address_of(self.frame), use.call] = made

    cdef _use(self, Read read, Site site):
        """Open as much of a fetched value as the instructions after the site can see."""
        read.guard.last_read, read = self.cuts, read.first or read
        if read.problem is not None and not (site and self._may_stay_unopened(read, site)):
            self.refuse(read.problem)
        elif not read.is_open and not (site and self._may_stay_unopened(read, site)):
            self.reads.open(read)
            self._note_trusted_names()
        if read.role:
            use = site.bytecode.use_of(site) if site else None
            is_called = (
                use and use.is_callee and (not use.attributes or read.role == trust.LAUNCHER)
            )
            if use and is_called and not isinstance(read.value, type):
                self.callees[address_of(self.frame), use.call] = read.role
            elif read.role == trust.REFLECTION:
                self.reads.is_reflective = True

    cdef bint _may_stay_unopened(self, Read read, Site site) except -1:
        kind = type(value := read.value)
        if value is setattr and site.action == "global":
            return self._note_setattr(read, site)
        if kind is not ndarray and (self.callees or kind in _USED_IN_PART):
            return self._use_part(read, site.bytecode.use_of(site))
        return False

    cdef bint _note_setattr(self, Read read, Site site) except -1:
        """If the name is at hand, the call is as any other store."""
        use = site.bytecode.use_of(site)
        name = _key_of(site.bytecode.second_operand(site), self.frame)
        if type(name) is not str or not use.is_callee or use.attributes:
            return False
        read.guard.test, read.guard.expected = Test.IDENTICAL, setattr
        self._note_stored_name(name, True)
        return True

    cdef bint _use_part(self, Read read, use) except -1:
        """Returns whether the value can stay unopened."""
        kind, label = type(value := read.value), read.guard.label
        if use.adds_at and kind in (int, list):
            return self._begin_addition(read, use)
        role = None if use.is_callee else self.callees.get((address_of(self.frame), use.call))
        if role in (trust.EAGER, trust.MARKS_EAGER):
            if not use.attributes:
                if read.guard.test == Test.COUNTER:  # It no longer has the value of its guard.
                    return False
                if is_constant(value):
                    read.is_handed_late |= self.cuts > 0
                    self.handed[address_of(self.frame), use.call].append(read)
                    self.unclaimed.append(read)
                return True
            if len(use.attributes) == 1 and _has_untraced_method(value, use.attributes[0]):
                self.reads.require_class(read)
                return True
        elif role == trust.MARKS_PURE and not use.attributes:
            self.reads.require_identity(read)
            return True
        if issubclass(kind, type) and not use.attributes:
            role = self.callees.get((address_of(self.frame), use.last_operand_of))
            if role == trust.TESTS_CLASS and trust.has_plain_instance_test(value):
                read.guard.test, read.guard.expected = Test.REFERENT, weakref.ref(value)
                return True
        if kind is np.ndarray and use.attributes and use.attributes[0] in _NUMPY_LAYOUT:
            fetch, key = Fetch.ATTRIBUTE, use.attributes[0]
        elif (
            kind is dict and not use.attributes and (key := _key_of(use, self.frame)) is not MISSING
        ):
            if use.then is not None and use.then.adds_at:
                return self._add_to_item(read, key, use.then)
            if read.is_argument and not is_constant(value.get(key)):
                return False
            fetch, label = Fetch.KEY, f"{label}[{key!r}]"
            if type(key) is type:
                fetch, key = Fetch.APPLY, _ItemOfClass(weakref.ref(key))
        else:
            return False
        self.reads.require_class(read)
        self._use(self.reads.child(read, fetch, key, label, False), None)
        return True

    cdef _note_trusted_names(self):
        """Some of the trusted functions that the run has reached call for more watching."""
        names = self.reads.names
        if len(names) + len(self.reads.packages) == self._trusted_count:
            return
        self._trusted_count = len(names) + len(self.reads.packages)
        self.effects.stores_any_name |= not names.isdisjoint(STORES_BY_NAME)
        for name in names & trust.IMPURE_ATTRIBUTES.keys():
            if trust.IMPURE_ATTRIBUTES[name] in self.reads.packages:
                self.refuse(f"it uses {name}, which may have hidden state or effects")
        if self.is_warm_up and not self.torch_draws and "torch" in self.reads.packages:
            self.torch_draws = trust.torch_random_state()

    # Counters and logs.

    cdef bint _may_add_to(self, Read read) except -1:
        if self.additions is None or read.is_open or read.is_handed_late:
            return False
        if not self.additions.accepts(read):
            return False
        if address_of(read.value) in self.substitutes:  # The function has a copy of the list.
            return False
        if type(read.value) is list:
            self.reads.require_class(read)
        else:
            read.guard.test = Test.COUNTER
        return True

    cdef bint _begin_addition(self, Read read, use) except -1:
        """The run is about to fetch a counter or a log. Returns whether it is treated as one."""
        is_append = bool(use.attributes)
        if is_append != (type(read.value) is list):
            return False
        if not (self.is_innermost() and self._may_add_to(read)):
            return False
        read.stack = read.stack or callers()
        count = None if is_append else read.guard.value_in(self.reads.values)
        for end in use.adds_at:
            self.callees[address_of(self.frame), end] = read, count, use.adds_at
        return True

    cdef bint _add_to_item(self, Read table, key, use) except -1:
        cdef Read item
        if type(key) is type or type(table.value.get(key)) not in (int, list):
            return False
        self.reads.require_class(table)
        item = self.reads.child(table, Fetch.KEY, key, f"{table.guard.label}[{key!r}]", True)
        return self._begin_addition(item.first or item, use)

    cdef _read_local_log(self, Site site):
        """A list among the arguments stays unopened if the function does nothing else with it."""
        cdef Read read
        if self._has_log_arguments:
            variable, use = site.bytecode.local_before(site)
            read = self.known.get(address_of(local(self.frame, variable)))
            if read is not None and not (read.is_open or self._use_part(read, use)):
                self.reads.open(read)

    cdef bint _reaches_addition(self, Site site) except -1:
        """Returns whether the site stores a counter or appends to a log."""
        cdef Read read
        if type(self.callees.get((address_of(self.frame), site))) is not tuple:
            return False
        read, count, ends = self.callees[address_of(self.frame), site]
        for end in ends:
            self.callees.pop((address_of(self.frame), end), None)
        if read.is_open:  # The operand has read it.
            if site.action == "store item":
                self.reads.open(self.reads.each[read.guard.parent])
            return False
        if type(read.value) is list:
            count = len(read.value)
        elif read.guard.value_in(self.reads.values) is not count:
            self.on_failure(f"{read.guard.label} was changed while it was being added to")
        self.awaited = read, count
        return True

    def on_next_instruction(self):
        """No Python code has run since the addition, so no other thread has added to a counter."""
        cdef Read read
        (read, before), self.awaited = self.awaited, None
        if type(read.value) is list:
            if len(read.value) > before:  # Another thread may have appended since the call ended.
                return self.additions.note_item(read, before)
            return self.on_failure(f"another thread has changed {read.guard.label}")
        count = read.guard.value_in(self.reads.values)
        if type(count) is not int or type(before) is not int:
            self.effects.restorers.append(partial(read.guard.put, self.reads.values, before))
            return self.additions.exclude_counter(read)
        if count == before:  # The store may have gone elsewhere, as a class's default does.
            return self.reads.open(read)
        return self.additions.note_count(read, count - before)

    # Attribute reads.

    def on_attribute(self, owner, name):
        cdef Read read = self.known.get(address_of(owner))
        kind = type(owner)
        if name not in self.names and not self._site_of(name) and self._is_asked_for(name):
            self._note_name(name, self.frame.f_code)  # The name was computed.
        if kind is ndarray:
            self._note_address(name)
        elif kind is super:
            self._read_through_super(owner, name)
        elif kind is FrameType:
            self.refuse("it looks into a frame")
        elif issubclass(kind, type):
            self._read_class(owner, name)
        elif issubclass(kind, ModuleType):
            self._read_module(owner, name)
        elif kind is FunctionType:
            self._read_function(owner, read, name)
        elif read is not None:
            read = self.reads.open(read)
            if not read.is_whole:
                self._read_instance(read, name)
            elif self.is_in_traced_code():
                self._read_added(read, name)
        elif address_of(kind) in self.known and name not in (instance_dict(owner) or ()):
            # The run has made this object itself, so only its class can be out of date.
            self._read_definitions(self.known[address_of(kind)], name)
        if self.shown:
            self._store_shown()

    cdef Site _site_of(self, name):
        site = self.site
        is_load = site is not None and (site.is_attribute or site.action == "append to local")
        return site if is_load and site.name == name else None

    cdef bint _is_asked_for(self, name) except -1:
        """Whether traced code wants this attribute, and not the compiled code that it calls."""
        if self._site_of(name) is not None:
            return True
        is_in_getattr = self._callee_site is self.site and self._callee_role is trust.REFLECTION
        return (self.reads.is_reflective or is_in_getattr) and self.is_in_traced_code()

    cdef _read_stored(self, Read holder, name):
        cdef Read read = holder.children.get((Fetch.ATTRIBUTE, name))
        if read is None:
            is_own = own(holder.value, name) is not MISSING
            label = f"{holder.guard.label}.{name}"
            read = self.reads.child(holder, Fetch.ATTRIBUTE, name, label, is_own)
        if self.dynamic and (address_of(holder.value), name) in self.dynamic:
            read.guard.last_read = self.cuts  # An eager call must not change it before this.
        else:
            self._use(read, self._site_of(name))

    cdef _read_added(self, Read read, name):
        """Compiled code reads such an object's own parts, which need no guards."""
        if name == "__dict__" or name in _READS_WHOLE_STATE:
            if self._is_asked_for(name):
                self._read_stored(read, "__dict__")
        elif self._is_asked_for(name) or (
            name in (instance_dict(read.value) or ()) and not trust.is_gpu_librarys(read.value)
        ):
            if name[:2] != "__" and not self.effects.has_assigned(read.number, name):
                label = f"{read.guard.label}.{name}"
                self._use(self.reads.child(read, Fetch.APPLY, _Own(name), label, False), None)

    cdef _read_instance(self, Read read, name):
        owner, self._latest_object = read.value, read
        if name == IDENTITY:
            self.reads.compare(read, id)
        elif name == EVERY_ATTRIBUTE:
            self._read_all(read)
        elif name in _READS_WHOLE_STATE:
            self._read_all(read, True)
            self._read_stored(read, name)
        elif name == "__dict__" and (names := trust.attributes_sought_by(self.frame)):
            for each in names:
                self._read_stored(read, each)
        elif name == "__class__" and defined_by(type(owner), name) is vars(object)[name]:
            pass
        elif not self.effects.has_assigned(read.number, name):
            self._read_stored(read, name)

    cdef _read_all(self, Read read, bint is_unseen=False):
        """Compiled code that reads attributes unseen gets no stand-ins."""
        self.reads.compare(read, names_of)
        for name in attributes_of(read.value):
            if not self.effects.has_assigned(read.number, name):
                self._read_stored(read, name)
                self.reads.open(read.children[Fetch.ATTRIBUTE, name])  # Even a dynamic one.
                if is_unseen:
                    self.reads.fix(read.children[Fetch.ATTRIBUTE, name])

    cdef _read_definitions(self, Read kind, name, bint every=False):
        """The guard of the class already covers which of its bases have the name."""
        if kind.guard.test != Test.CLASS:
            return
        for position, base in enumerate(kind.value.__mro__):
            if name in vars(base) and native_base(base) is not base:
                if trust.verdict_on(trust.name_of_class(base)) is None:
                    read = self.reads.definition(kind, position, name)
                    self._use(read, self._site_of(name))
                if not every:
                    return

    cdef _read_through_super(self, proxy, name):
        if name in _READS_WHOLE_STATE and (read := self.known.get(address_of(proxy.__self__))):
            self._read_all(read, True)
        if kind := self.known.get(address_of(proxy.__self_class__)):
            self._read_definitions(kind, name, True)

    cdef _read_class(self, kind, name):
        if address_of(kind) not in self.known and not self._is_asked_for(name):
            return
        read = self.reads.open(self.reads.anchor(kind, kind.__name__))
        if name in ("__subclasses__", "__getstate__", "__getattribute__"):
            if self._is_asked_for(name) and not self._is_in_getter():
                self.refuse(f"it uses {name}, which may have hidden state or effects")
        elif read.guard.test == Test.CLASS:
            is_field = hasattr(type(defined_by(type, name)), "__set__")  # Such as `__name__`.
            if is_field:
                if self._is_asked_for(name):
                    self._read_stored(read, name)
            else:
                self._read_definitions(read, name)
            if metaclass := self.known.get(address_of(type(kind))):
                self._read_definitions(metaclass, name)

    cdef bint _is_in_getter(self) except -1:
        return self.frame.f_code.co_name in ("__getattribute__", "__getattr__")

    cdef _read_module(self, module, name):
        title = str(vars(module).get("__name__"))
        is_library = trust.is_library(title)
        if not self._is_asked_for(name):
            is_foreign = is_library or title.partition(".")[0] in sys.stdlib_module_names
            if is_foreign or address_of(module) not in self.known or name.startswith("__"):
                return
        read = self.reads.open(self.reads.anchor(module, title))
        if name not in vars(module):
            if not is_library:
                self._read_stored(read, "__getattr__")
            elif (value := getattr(module, name, MISSING)) is not MISSING:  # It loads a submodule.
                if name not in vars(module):
                    fetch, label = attrgetter(name), f"{read.guard.label}.{name}"
                    self.reads.open(self.reads.child(read, Fetch.APPLY, fetch, label, False))
                    return
                self.effects.objects[read.number].before[name] = value
        self._read_stored(read, name)

    cdef _read_function(self, function, Read read, name):
        if not self.is_in_traced_code():
            return
        is_marked = name == "__wrapped__" and trust.dotted_name(function) in trust.ROLES
        if name in _BACK_DOORS or is_marked:
            self.refuse(f"it uses {name}, which leads to state that is not watched")
        elif read and name != "__class__":
            self._read_stored(self.reads.open(read), name)

    cdef _note_address(self, name):
        """A pointer that goes straight to a launcher moves with its array, as a kernel's does."""
        if not self._is_asked_for(name):
            return
        site = self._site_of(name)
        if name == "data" and site is not None:
            use = site.bytecode.use_of(site)
            role = self.callees.get((address_of(self.frame), use.call))
            if use.attributes == ("ptr",) and role == trust.LAUNCHER and not use.is_callee:
                return
        self.sees_addresses = True
        if name == "base":
            self.reads.names.add(name)

    def for_other_threads(self, owner, name, value):
        """What a capture has assigned holds no data yet, so they get the value from before it."""
        read = self.known.get(address_of(owner))
        if self.is_warm_up or not (read and self.effects.has_assigned(read.number, name)):
            return value
        if (first := self.effects.objects[read.number].before.get(name, MISSING)) is MISSING:
            raise AttributeError(name)
        return first


@dataclass(frozen=True)
class _Own:
    """Gives an attribute that an object has of its own, or MISSING."""

    name: object

    def __call__(self, owner):
        return (instance_dict(owner) or {}).get(self.name, MISSING)


@dataclass(frozen=True)
class _ItemOfClass:
    """Gives a dict's item, or MISSING. It does not keep alive the class that is the key."""

    reference: object

    def __call__(self, table):
        kind = self.reference()
        return MISSING if kind is None else table.get(kind, MISSING)


@dataclass(frozen=True)
class HasAttribute:
    """Tells whether an object has an attribute of its own."""

    name: object

    def __call__(self, owner):
        return own(owner, self.name) is not MISSING


def _is_standard(frame):
    return str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names


def _has_untraced_method(value, name):
    """Such a method is bound with no look at the object, as `log.append` is."""
    method = defined_by(type(value), name)
    is_compiled = type(method).__name__ in ("method_descriptor", "cython_function_or_method")
    is_librarys = type(method) is FunctionType and trust.is_librarys(method)
    is_namespace = issubclass(type(value), (type, ModuleType))
    is_shadowed = name in (instance_dict(value) or ())
    return (is_compiled or is_librarys) and not (is_namespace or is_shadowed)


def _key_of(use, frame):
    """The constant or the class that is about to be looked up in a dict, or MISSING."""
    key = use.key if use.key_variable is None else local(frame, use.key_variable)
    return key if is_constant(key) or type(key) is type else MISSING


def _is_added_to(Site site):
    return site is not None and site.bytecode.use_of(site).adds_at


def local(frame, name):
    """The value of a frame's variable, or MISSING."""
    if not {"locals", "vars"}.isdisjoint(frame.f_code.co_names):
        return MISSING
    variables = frame.f_locals
    value = variables.get(name, MISSING)
    if type(variables) is dict:  # Before Python 3.13 it is a copy, which would keep arrays alive.
        variables.clear()
    return value
