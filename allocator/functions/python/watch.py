"""Watches one run of a function, to learn all that it reads and changes in Python.

The tracer reports each global, cell, import and attribute that the run uses. The watch fetches the
same value by way of a guard, and has `Reads` open it, which may bring more code and objects under
watch. A run is **clean** if every value could be opened, and if it changed nothing but its
arguments. Only then do its guards prove that another call would do the same.

Reflection goes through the same hooks as an attribute read. The few ways round them are known by
their names, and each makes the guards stricter, or refuses.
"""

import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from allocator.backends.cupy_types import ndarray
from allocator.functions.python import state, trust
from allocator.functions.python._guards import Fetch, Guard, Guards, Test, names_of, outdated
from allocator.functions.python._objects import (
    MISSING,
    attributes_of,
    defined_by,
    instance_dict,
    is_constant,
    native_base,
    shared_parts,
)
from allocator.functions.python._tracer import EVERY_ATTRIBUTE, IDENTITY, Site, Tracer
from allocator.functions.python.bytecode import Use, bytecode_of
from allocator.functions.python.effects import Effects, Place, Substitutes, is_copied
from allocator.functions.python.reads import Read, Reads, codes_in
from allocator.support.call_sites import Stack, callers, trail_of

MOST_BYTES = 1 << 16
"""More NumPy data than this would take longer to compare than a replay saves."""
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__setstate__")
_READS_WHOLE_STATE = ("__dir__", "__getstate__", "__reduce__", "__reduce_ex__")
_STORES_BY_NAME = {"setattr", "delattr", "__setattr__", "__delattr__", "__set__", "__delete__"}
_NEVER_STORED = (
    *("__code__", "__defaults__", "__kwdefaults__", "cell_contents", "__class__", "__bases__"),
)
_OUTSIDE = ", which is not among its arguments"
_BACK_DOORS = ("__globals__", "__closure__", "__builtins__")
_NUMPY_LAYOUT = ("shape", "dtype", "ndim", "size", "nbytes", "itemsize")


class Root(NamedTuple):
    """The function, or one of its arguments."""

    value: Any
    label: str
    is_argument: bool = True
    static: str | None = None


class Proof(NamedTuple):
    """What a clean run has shown. Values are known by the numbers of their guards."""

    guards: Guards
    copied: tuple[int, ...]
    """The containers and callables through which the function reaches the arrays that move."""
    static: dict[int, str]
    """By its index among those arrays, the name of each static one."""
    sees_addresses: bool
    """Whether the function asks where an array lies, so that none can move."""
    has_large_data: bool
    assigned: dict[str, str]
    """By the label of each place that it assigns, the line that does."""


class Watch(Tracer):
    """`refusal` says why the run is not clean. While `abort` is set, a refusal raises its result,
    before the instruction that caused it has run."""

    def __init__(
        self, roots: Sequence[Root], device: int | None, substitutes: Substitutes | None = None
    ) -> None:
        super().__init__()
        self.given = substitutes or Substitutes()
        self.substitutes = self.given.by_id
        self.refusal: str | None = None
        self.abort: Callable[[str], BaseException] | None = None
        self.is_warm_up = False
        self.cuts = 0
        self.sees_addresses = False
        self.tests_bools: Stack | None = None
        """Where the run asked whether something `is` True or False."""
        self._handed: dict[tuple[int, Site | None], list[Read]] = defaultdict(list)
        """By a frame's id and a call in it, the constants that are on their way to that call."""
        self._operands: list[Read] = []
        self._unclaimed: list[Read] = []
        self._borrowed: list[tuple[Any, object, Stack]] = []
        self.effects = Effects(self.given)
        self.reads = Reads(self, self.effects, self.refuse, device)
        self._functions: dict[int, list[dict[str, Read]]] = defaultdict(list)
        """By the id of some code, the cells of each function that it may be running in."""
        self._callee: tuple[Site | None, str | None] = None, None
        self._has_large_data = False
        self._latest_object: Read | None = None
        self._open_contexts = 0
        self._overwritten: set[str] = set()
        """The attributes that the run may have stored on an object which is older than it."""
        self._stale: dict[int, int] = {}
        """By guard, the first eager call that changed its value."""
        self._torch_draws: object = None
        try:
            for position, root in enumerate(roots):
                read = self.reads.root(position, root.value, root.label, root.is_argument)
                (read.first or read).static = root.static or (read.first or read).static
                self.reads.is_reflective |= self.reads.open(read).role == trust.REFLECTION
            self._note_trusted_names()
        except Exception as error:
            self.on_failure(f"its arguments cannot be compared ({error})")

    def refuse(self, problem: str, stack: Stack | None = None) -> None:
        reason = f"{problem}, at {trail_of(stack or callers())}"
        self.refusal = self.refusal or reason
        if self.abort:
            raise self.abort(reason)

    def on_failure(self, problem: str) -> None:
        self.refusal = self.refusal or problem

    def close(self) -> None:
        """Let go of all that the run has reached. It must not be used afterwards."""
        super().close()
        self.reads.close()
        self.effects.close()
        for table in (self._functions, self._handed, self._borrowed):
            table.clear()
        self.given, self.substitutes = Substitutes(), {}
        self._latest_object, self._operands, self._unclaimed = None, [], []

    # Calls.

    def on_call(self, code: CodeType) -> None:
        while pending := self.reads.uncalled.pop(id(code), None):
            for fetch in pending:
                if type((read := self.reads.open(fetch())).value) is FunctionType:
                    self._enter(read)
        if id(code) in self._functions:
            self._open_contexts += (code.co_name == "__enter__") - (code.co_name == "__exit__")
            if id(code) not in self.traced:
                self.trace(code, bytecode_of(code).sites)
            if "vars" in code.co_names or "locals" in code.co_names:
                for name in code.co_freevars:
                    self._read_cell(code, name, None)
            return
        module = str(self.frame.f_globals.get("__name__"))
        if trust.look_up(trust.LIBRARIES, module) is not None:
            self.ignored.add(id(code))
            if module.startswith("cupy"):
                self.reads.compare_settings(module)
        elif self.frame.f_back and id(self.frame.f_back.f_code) in self.traced:
            if module.partition(".")[0] not in sys.stdlib_module_names:
                self.on_failure(f"unknown code ran {code.co_name}, at {trail_of(callers())}")

    def _enter(self, function: Read) -> None:
        """Fetch what the interpreter takes from a function as it calls it."""
        reads, code = self.reads, function.value.__code__
        if (Fetch.ATTRIBUTE, "__globals__") in function.children:
            return
        reads.child(function, Fetch.ATTRIBUTE, "__globals__", "its globals", moves=False)
        for name in ("__defaults__", "__kwdefaults__"):
            label = f"the defaults of {code.co_name}"
            reads.open(reads.child(function, Fetch.ATTRIBUTE, name, label, moves=True))
        cells = {
            name: reads.child(function, Fetch.CELL, position, name, moves=True)
            for position, name in enumerate(code.co_freevars)
        }
        for each in codes_in(code):
            self._functions[id(each)].append(cells)
            self.ignored.discard(id(each))

    # Instructions.

    def on_instruction(self, site: Site) -> None:
        action, name = site.action, site.name
        if action == "global":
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
        else:
            self.tests_bools = self.tests_bools or callers()

    def _global(self, name: str) -> Read:
        scope = self.reads.anchor(self.frame.f_globals, "its globals")
        read = self.reads.child(scope, Fetch.KEY, name, name, moves=False)
        if read.value is MISSING:
            self._use(read, None)
            scope = self.reads.anchor(self.frame.f_builtins, "builtins")
            read = self.reads.child(scope, Fetch.KEY, name, name, moves=False)
        return read

    def _read_cell(self, code: CodeType, name: str, site: Site | None) -> list[Read]:
        """A frame does not say which function it runs, so this reads every one that it could."""
        cells = [each[name] for each in self._functions[id(code)] if name in each]
        found = [*map(self.reads.contents, cells)]
        for read in found:
            self._use(read, site)
        return found

    def _read_import(self, site: Site) -> None:
        relative = "." * site.bytecode.import_level(site) + site.name
        name = importlib.util.resolve_name(relative, self.frame.f_globals.get("__package__"))
        modules = self.reads.anchor(sys.modules, "sys.modules")
        for each in (name, name.partition(".")[0]):
            self._use(self.reads.child(modules, Fetch.KEY, each, each, moves=False), None)

    def _note_global_store(self, name: str) -> None:
        """A store counts as a read, since it changes nothing only while the value is the same."""
        scope, first = self.frame.f_globals, self.frame.f_globals.get(name, MISSING)
        read = self.reads.child(self.reads.anchor(scope, ""), Fetch.KEY, name, name, moves=False)
        self._use(read, None)
        read.stack = read.stack or callers()
        restore = partial(scope.pop, name, None) if first is MISSING else None
        self.effects.restorers.append(restore or partial(scope.__setitem__, name, first))

    def _note_store(self, site: Site) -> None:
        if site.name in _NEVER_STORED:
            self.refuse(f"it assigns to {site.name}, which a replay cannot do")
        self.effects.stores_any_name |= site.name == "__dict__"
        if site.name not in self.effects.stored:
            self.effects.stored[site.name] = callers()
        is_constructor = site.bytecode.code.co_name in _CONSTRUCTORS
        if not (is_constructor and site.bytecode.stores_on_self(site)):
            self._overwritten.add(site.name)
        if site.action == "delete attribute":  # It raises if the attribute is not there.
            for number in [*self.effects.objects]:
                holder = self.reads.each[number]
                if holder.is_argument and not self.effects.has_assigned(number, site.name):
                    self.reads.compare(holder, _Has(site.name))

    def _note_name(self, name: str, code: CodeType) -> None:
        """Methods of compiled classes have no hook, so these few are known by their names."""
        if name in _STORES_BY_NAME:
            self.effects.stores_any_name = True
            if code.co_name not in (*_CONSTRUCTORS, name):
                self.reads.names.add(name)
        elif name in _CONSTRUCTORS:
            if code.co_name not in _CONSTRUCTORS:  # It may be making an older object afresh.
                self.effects.stores_any_name = True
                self.reads.names.add(name)
        elif name == "__getattribute__" and self._is_in_getter():
            if read := self._latest_object:  # It may ask for any other of that object's attributes.
                self._read_all(read, is_unseen=True)
        elif name in trust.IMPURE_ATTRIBUTES:
            if trust.IMPURE_ATTRIBUTES[name] in self.reads.packages:
                self.refuse(f"it uses {name}, which may have hidden state or effects")
        else:
            self.names.add(name)

    def _note_call(self, site: Site) -> None:
        role = self.callees.pop((id(self.frame), site), None)
        self._callee, self._operands = (site, role), self._handed.pop((id(self.frame), site), [])
        if role in (trust.MARKS_EAGER, trust.MARKS_PURE):
            if (use := site.bytecode.use_of(site)).is_callee and not use.attributes:
                made = trust.EAGER if role == trust.MARKS_EAGER else trust.LAUNCHER
                self.callees[id(self.frame), use.call] = made

    def _use(self, read: Read, site: Site | None) -> None:
        """Open as much of a fetched value as the instructions after the site can see."""
        read.guard.last_read, read = self.cuts, read.first or read
        if not read.is_open and not (site and self._use_part(read, site)):
            self.reads.open(read)
            self._note_trusted_names()
        if read.role:
            use = site.bytecode.use_of(site) if site else None
            is_called = (
                use and use.is_callee and (not use.attributes or read.role == trust.LAUNCHER)
            )
            if use and is_called and not isinstance(read.value, type):
                self.callees[id(self.frame), use.call] = read.role
            elif read.role == trust.REFLECTION:
                self.reads.is_reflective = True

    def _use_part(self, read: Read, site: Site) -> bool:
        """Returns whether the value can stay unopened."""
        kind = type(value := read.value)
        if not (self.callees or kind is dict or kind is np.ndarray) or kind is ndarray:
            return False
        use, label = site.bytecode.use_of(site), read.guard.label
        role = None if use.is_callee else self.callees.get((id(self.frame), use.call))
        if role in (trust.EAGER, trust.MARKS_EAGER):
            if not use.attributes:
                if is_constant(value):
                    self._handed[id(self.frame), use.call].append(read)
                    self._unclaimed.append(read)
                return True
            if len(use.attributes) == 1 and _has_untraced_method(value, use.attributes[0]):
                self.reads.require_class(read)
                return True
        elif role == trust.MARKS_PURE and not use.attributes:
            self.reads.require_identity(read)
            return True
        if kind is np.ndarray and use.attributes and use.attributes[0] in _NUMPY_LAYOUT:
            fetch, key = Fetch.ATTRIBUTE, use.attributes[0]
        elif (
            kind is dict and not use.attributes and (key := _key_of(use, self.frame)) is not MISSING
        ):
            if read.is_argument and not is_constant(value.get(key)):
                return False
            fetch, label = Fetch.KEY, f"{label}[{key!r}]"
        else:
            return False
        self.reads.require_class(read)
        self._use(self.reads.child(read, fetch, key, label, moves=False), None)
        return True

    def _note_trusted_names(self) -> None:
        """Some of the trusted functions that the run has reached call for more watching."""
        names = self.reads.names
        self.effects.stores_any_name |= not names.isdisjoint(_STORES_BY_NAME)
        for name in names & trust.IMPURE_ATTRIBUTES.keys():
            if trust.IMPURE_ATTRIBUTES[name] in self.reads.packages:
                self.refuse(f"it uses {name}, which may have hidden state or effects")
        if self.is_warm_up and not self._torch_draws and "torch" in self.reads.packages:
            self._torch_draws = trust.torch_random_state()

    # Attribute reads.

    def on_attribute(self, owner: Any, name: str) -> None:
        kind, read = type(owner), self.known.get(id(owner))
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
        elif read and (read := self.reads.open(read)).is_whole:
            if self.is_in_traced_code():
                self._read_added(read, name)
        elif read:
            self._read_instance(read, name)
        elif (kind_read := self.known.get(id(kind))) and name not in (instance_dict(owner) or ()):
            # The run has made this object itself, so only its class can be out of date.
            self._read_definitions(kind_read, name)

    def _site_of(self, name: str) -> Site | None:
        site = self.site
        return site if site and site.is_attribute and site.name == name else None

    def _is_asked_for(self, name: str) -> bool:
        """Whether traced code wants this attribute, and not the compiled code that it calls."""
        is_reflective = self.reads.is_reflective or self._callee == (self.site, trust.REFLECTION)
        return bool(self._site_of(name) or (is_reflective and self.is_in_traced_code()))

    def _read_stored(self, holder: Read, name: str, fetch: Fetch = Fetch.ATTRIBUTE) -> None:
        if (read := holder.children.get((fetch, name))) is None:
            is_own = state.get(holder.value, name) is not MISSING
            label = f"{holder.guard.label}.{name}"
            read = self.reads.child(holder, fetch, name, label, moves=is_own)
        self._use(read, self._site_of(name))

    def _read_added(self, read: Read, name: str) -> None:
        """Compiled code reads such an object's own parts, which need no guards."""
        if name == "__dict__" or name in _READS_WHOLE_STATE:
            if self._is_asked_for(name):
                self._read_stored(read, "__dict__")
        elif name in (instance_dict(read.value) or ()) or self._is_asked_for(name):
            if name[:2] != "__" and not self.effects.has_assigned(read.number, name):
                label = f"{read.guard.label}.{name}"
                self._use(self.reads.child(read, Fetch.APPLY, _Own(name), label, moves=False), None)

    def _read_instance(self, read: Read, name: str) -> None:
        owner, self._latest_object = read.value, read
        if name == IDENTITY:
            self.reads.compare(read, id)
        elif name == EVERY_ATTRIBUTE:
            self._read_all(read)
        elif name in _READS_WHOLE_STATE:
            self._read_all(read, is_unseen=True)
            self._read_stored(read, name)
        elif name == "__class__" and defined_by(type(owner), name) is vars(object)[name]:
            pass
        elif not self.effects.has_assigned(read.number, name):
            self._read_stored(read, name)

    def _read_all(self, read: Read, *, is_unseen: bool = False) -> None:
        """Compiled code that reads attributes unseen gets no stand-ins."""
        self.reads.compare(read, names_of)
        for name in attributes_of(read.value):
            if not self.effects.has_assigned(read.number, name):
                self._read_stored(read, name)
                if is_unseen:
                    self.reads.fix(read.children[Fetch.ATTRIBUTE, name])

    def _read_definitions(self, kind: Read, name: str, *, every: bool = False) -> None:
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

    def _read_through_super(self, proxy: Any, name: str) -> None:
        if name in _READS_WHOLE_STATE and (read := self.known.get(id(proxy.__self__))):
            self._read_all(read, is_unseen=True)
        if kind := self.known.get(id(proxy.__self_class__)):
            self._read_definitions(kind, name, every=True)

    def _read_class(self, kind: type, name: str) -> None:
        if id(kind) not in self.known and not self._is_asked_for(name):
            return
        read = self.reads.open(self.reads.anchor(kind, kind.__name__))
        if name in ("__subclasses__", "__getstate__", "__getattribute__"):
            if self._is_asked_for(name) and not self._is_in_getter():
                self.refuse(f"it uses {name}, which may have hidden state or effects")
        elif read.guard.test == Test.CLASS:
            if hasattr(
                type(defined_by(type, name)), "__set__"
            ):  # Such as `__name__` or `__dict__`.
                if self._is_asked_for(name):
                    self._read_stored(read, name)
            else:
                self._read_definitions(read, name)
            if metaclass := self.known.get(id(type(kind))):
                self._read_definitions(metaclass, name)

    def _is_in_getter(self) -> bool:
        return self.frame.f_code.co_name in ("__getattribute__", "__getattr__")

    def _read_module(self, module: ModuleType, name: str) -> None:
        title = str(vars(module).get("__name__"))
        is_library = trust.look_up(trust.LIBRARIES, title) is not None
        if not self._is_asked_for(name):
            is_foreign = is_library or title.partition(".")[0] in sys.stdlib_module_names
            if is_foreign or id(module) not in self.known or name.startswith("__"):
                return
        read = self.reads.open(self.reads.anchor(module, title))
        if name not in vars(module):
            if not is_library:
                self._read_stored(read, "__getattr__")
            elif (value := getattr(module, name, MISSING)) is not MISSING:  # It loads a submodule.
                if name not in vars(module):
                    fetch, label = attrgetter(name), f"{read.guard.label}.{name}"
                    self.reads.open(self.reads.child(read, Fetch.APPLY, fetch, label, moves=False))
                    return
                self.effects.objects[read.number].before[name] = value
        self._read_stored(read, name)

    def _read_function(self, function: FunctionType, read: Read | None, name: str) -> None:
        if not self.is_in_traced_code():
            return
        is_marked = name == "__wrapped__" and trust.dotted_name(function) in trust.ROLES
        if name in _BACK_DOORS or is_marked:
            self.refuse(f"it uses {name}, which leads to state that is not watched")
        elif read and name != "__class__":
            self._read_stored(self.reads.open(read), name)

    def _note_address(self, name: str) -> None:
        """A pointer that goes straight to a launcher moves with its array, as a kernel's does."""
        if not self._is_asked_for(name):
            return
        if name == "data" and (site := self._site_of(name)):
            use = site.bytecode.use_of(site)
            role = self.callees.get((id(self.frame), use.call))
            if use.attributes == ("ptr",) and role == trust.LAUNCHER and not use.is_callee:
                return
        self.sees_addresses = True
        if name == "base":
            self.reads.names.add(name)

    def for_other_threads(self, owner: object, name: str, array: Any) -> Any:
        """What a capture has assigned holds no data yet, so they get the array from before it."""
        read = self.known.get(id(owner))
        if self.is_warm_up or not (read and self.effects.has_assigned(read.number, name)):
            return array
        if (first := self.effects.objects[read.number].before.get(name, MISSING)) is MISSING:
            raise AttributeError(name)
        return first

    # Eager calls, and the end of the run.

    def has_pending_handler(self) -> bool:
        """Whether an exception from here would run an `except`, `finally` or `__exit__` in Python."""
        frame: FrameType | None = sys._getframe(1)
        while frame:
            is_traced = id(frame.f_code) in self.traced
            if is_traced and bytecode_of(frame.f_code).is_in_try(frame.f_lasti):
                return True
            frame = frame.f_back
        return self._open_contexts > 0

    @contextmanager
    def eager_call(self) -> Iterator[None]:
        """Each replay makes the call itself, so what it reads and changes is not the run's."""
        guards, values, clashes = self.reads.guards, self.reads.values, list[Place]()
        before = self._check_changes()
        try:
            with self.effects.eager_call(clashes):
                yield
        finally:
            for number in {*outdated(guards, values)} - before:
                self._stale.setdefault(number, self.cuts)
            self.cuts += 1
            self._torch_draws = self._torch_draws and trust.torch_random_state()
            for place in clashes:
                self.on_failure(f"both it and an eager call use {self.label_of(place)}")

    def claim(self, operands: Sequence[Any]) -> dict[int, Read]:
        """By position, the constants among an eager call's operands that were fetched for it."""
        handed, self._operands = self._operands, []
        ids, claims = [*map(id, operands)], [id(each.value) for each in handed]
        unique = [r for r in handed if ids.count(id(r.value)) == claims.count(id(r.value)) == 1]
        return {ids.index(id(read.value)): read for read in unique}

    def note_result(self, box: list[Any], claimed: dict[int, Read]) -> dict[int, Any]:
        """Returns the parts of an eager call's result that have other owners, by id.

        A whole number may decide the result's shape, so it counts as used if there is a result.
        """
        for read in claimed.values():
            if box[0] is None or type(read.value) is float:
                self._unclaimed.remove(read)
        shared = shared_parts(box)
        self._borrowed += [(each, _contents_of(each), callers()) for each in shared.values()]
        return shared

    def label_of(self, place: Place) -> str:
        number, name = place
        return self.reads.guards[number].label + (f".{name}" if name else "")

    def has_wrong_substitutes(self) -> bool:
        """Whether the run has gone on to need the original of something that was substituted."""
        self._note_identities()
        if self.substitutes and self.shows_addresses():
            return True
        reads = filter(None, map(self.known.get, self.substitutes))
        return not all(read.is_argument for read in reads)

    def shows_addresses(self) -> bool:
        names = self.names | self.reads.names
        return self.sees_addresses or not names.isdisjoint(trust.ADDRESS_FUNCTIONS)

    def finish(self, uploaded: int = 0) -> None:
        """Judge the run. If it has uploaded more NumPy data, more is worth comparing."""
        self.abort = None
        self._check_changes()
        for number, cut in self._stale.items():
            if (guard := self.reads.guards[number]).last_read > cut:
                self.on_failure(f"it reads {guard.label}, which an eager call has changed")
        for value, contents, stack in self._borrowed:
            if _contents_of(value) != contents:  # In a replay the function has only a copy.
                what = f"the {type(value).__name__} that an eager call returns"
                self.refuse(f"{what} is changed, and has other owners", stack)
        for read in self._unclaimed:
            self.reads.open(read)
        self._guard_unchanged_stores()
        self._note_identities()
        for read in [each for each in self.reads.each if each.is_open]:
            is_numpy = isinstance(read.value, np.ndarray) if read.stack else False
            if is_numpy:
                self._check_size(read, 0 if read.guard.fetch == Fetch.ROOT else 2 * uploaded)
            if "base" in (self.names if is_numpy else self.reads.names):
                self._guard_base(read)

    def proof(self, arrays: Sequence[Any] = ()) -> Proof:
        """The arrays that move are put in the order of `arrays`, as far as that has them."""
        reads, order = self.reads, {id(array): index for index, array in enumerate(arrays)}
        opened = [each for each in reads.each if each.is_argument and not each.first]
        moving = [each for each in opened if type(each.value) is ndarray]
        moving.sort(key=lambda each: order.get(id(each.value), len(order)))
        return Proof(
            Guards(reads.guards, [each.number for each in moving], reads.values),
            tuple(each.number for each in opened if _is_used(each) and is_copied(each.value)),
            {index: each.static for index, each in enumerate(moving) if each.static is not None},
            self.shows_addresses(),
            self._has_large_data,
            {self.label_of(each): trail_of(self._stack_of(each)) for each in self.assignments()},
        )

    def assignments(self) -> dict[Place, Any]:
        """The changes that a replay can repeat. Any other stays as the run has made it."""
        changes = self.effects.changes()
        return {place: value for place, value in changes.items() if self._is_replayed(place)}

    def undo_assignments(self) -> None:
        for number, name in self.effects.changes():
            if not self._is_replayed((number, name)):
                self.effects.keep(number)
        self.effects.restorers.clear()
        self.effects.undo()

    def fetched_handle(self, is_handle: Callable[[int], bool]) -> str | None:
        """The label of such a number, if the run has read one and can give it to a launcher."""
        if not any(each.role == trust.LAUNCHER for each in self.reads.each):
            return None
        for read in [each for each in self.reads.each if each.guard.fetch != Fetch.APPLY]:
            values = read.value if read.guard.fetch == Fetch.ITEMS else [read.value]
            if any(type(each) is int and is_handle(each) for each in values):
                return read.guard.label
        return None

    def first_change(self) -> str | None:
        """Says what the run has changed, if anything, in an argument too."""
        reads = self.reads
        for place in self.effects.changes():
            return f"a body changes {self.label_of(place)}, at {trail_of(self._stack_of(place))}"
        for read in map(reads.each.__getitem__, outdated(reads.guards, reads.values)):
            stack = read.stack or self._stack_of((max(read.guard.parent, 0), None))
            return f"a body changes {read.guard.label}, at {trail_of(stack)}"
        return None

    def _stack_of(self, place: Place) -> Stack:
        stored = self.effects.stored.get(place[1] or "")
        return stored or self.reads.each[place[0]].stack or callers()

    def _is_replayed(self, place: Place) -> bool:
        read = self.reads.each[place[0]]
        if place[1] is None:
            return read.is_argument and is_copied(read.value)
        return read.is_argument and not (read.is_whole or trust.is_function(read.value))

    def _check_changes(self) -> set[int]:
        """Refuse a change that no replay would make. Returns the guards that no longer hold."""
        reads, changes = self.reads, self.effects.changes()
        for number, name in changes:
            if not self._is_replayed((number, name)):
                stack = self._stack_of((number, name))
                self.refuse(f"it changes {self.label_of((number, name))}{_OUTSIDE}", stack)
        failing = outdated(reads.guards, reads.values)
        for number in failing:
            read = reads.each[number]
            if number not in self._stale and not self._is_assigned(read.guard, changes):
                stack = read.stack or reads.each[max(read.guard.parent, 0)].stack
                self.refuse(f"it changes {read.guard.label}, which a replay cannot do", stack)
        if self._torch_draws and self._torch_draws != trust.torch_random_state():
            self.refuse("it draws from one of PyTorch's random number generators")
        return {*failing}

    def _is_assigned(self, guard: Guard, changes: dict[Place, Any]) -> bool:
        if guard.fetch == Fetch.INDEX:
            guard = self.reads.guards[guard.parent]
        if guard.fetch == Fetch.APPLY and (guard.key is names_of or type(guard.key) is _Has):
            return any(number == guard.parent for number, _ in changes)
        return (guard.parent, guard.key if guard.fetch == Fetch.ATTRIBUTE else None) in changes

    def _guard_unchanged_stores(self) -> None:
        """A store of the value that is already there leaves no trace, and a replay would omit it.

        So wherever the run may have made one, that value must be there for a replay too.
        """
        is_any = not self.reads.names.isdisjoint((*_STORES_BY_NAME, *_CONSTRUCTORS))
        for number, saved in [*self.effects.objects.items()] if is_any or self._overwritten else ():
            is_module = issubclass(type(saved.holder), ModuleType)
            if is_module and trust.look_up(trust.LIBRARIES, saved.holder.__name__) is not None:
                continue
            for name in saved.before if is_any else self._overwritten & saved.before.keys():
                value, holder = saved.before[name], self.reads.each[number]
                is_known = is_constant(value) or id(value) in self.known
                if is_known and state.get(saved.holder, name) is value and name[:2] != "__":
                    label = self.label_of((number, name))
                    read = self.reads.child(holder, Fetch.ATTRIBUTE, name, label, moves=True)
                    self.reads.open(read) if is_constant(value) else None

    def _note_identities(self) -> None:
        """`id` tells any two objects apart, and `hash` those that have no hash of their own."""
        if self.reads.names.isdisjoint(("id", "hash", "__hash__")):
            return
        for read in [*{each.number: each for each in self.known.values()}.values()]:
            kind = type(read.value)
            by_address = defined_by(kind, "__hash__") is vars(object)["__hash__"]
            if by_address or ("id" in self.reads.names and not issubclass(kind, tuple)):
                self.reads.compare(read, id)
                self.reads.fix(read)

    def _check_size(self, data: Read, allowance: int) -> None:
        self._has_large_data |= data.value.nbytes > MOST_BYTES
        if data.value.nbytes > max(MOST_BYTES, allowance):
            advice = ", and is not declared dynamic" if data.guard.fetch == Fetch.ROOT else ""
            self.refuse(
                f"{data.guard.label} is too large to compare at each call{advice}", data.stack
            )

    def _guard_base(self, read: Read) -> None:
        if issubclass(type(read.value), (ndarray, np.ndarray)):
            self.reads.compare(read, _has_base)
            if _has_base(read.value):
                self.on_failure(f"it uses the base of an array, and {read.guard.label} is a view")


@dataclass(frozen=True)
class _Own:
    """Gives an attribute that an object has of its own, or MISSING."""

    name: str

    def __call__(self, owner: object) -> object:
        return (instance_dict(owner) or {}).get(self.name, MISSING)


@dataclass(frozen=True)
class _Has:
    """Tells whether an object has an attribute of its own."""

    name: str

    def __call__(self, owner: object) -> bool:
        return state.get(owner, self.name) is not MISSING


def _contents_of(value: Any) -> object:
    return value.tobytes() if type(value) is np.ndarray else [*map(id, state.parts_of(value))]


def _has_base(array: Any) -> bool:
    return array.base is not None


def _is_used(read: Read) -> bool:
    return read.is_open or (Fetch.CONTENTS, None) in read.children


def _has_untraced_method(value: object, name: str) -> bool:
    """Such a method is bound with no look at the object, as `log.append` is."""
    method = defined_by(type(value), name)
    is_compiled = type(method).__name__ in ("method_descriptor", "cython_function_or_method")
    is_librarys = type(method) is FunctionType and trust.is_librarys(method)
    is_namespace = issubclass(type(value), (type, ModuleType))
    is_shadowed = name in (instance_dict(value) or ())
    return (is_compiled or is_librarys) and not (is_namespace or is_shadowed)


def _key_of(use: Use, frame: FrameType) -> object:
    """The constant with which a dict is about to be subscripted, or MISSING."""
    if use.key_variable is None or not {"locals", "vars"}.isdisjoint(frame.f_code.co_names):
        return use.key
    variables = frame.f_locals
    key = variables.get(use.key_variable, MISSING)
    if type(variables) is dict:  # Before Python 3.13 it is a copy, which would keep arrays alive.
        variables.clear()
    return key if is_constant(key) else MISSING
