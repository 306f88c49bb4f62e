"""Watches one run of a function, and judges whether a replay could do the same.

A run is **clean** if every value that it fetched could be opened, and if it changed nothing but its
arguments. Only then do its guards prove that another call would read the same, and so queue the
same work. The watch pauses for each eager call, and afterwards finds what that call has changed.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from allocator.cupy_types import ndarray
from allocator.functions.python import state, trust
from allocator.functions.python._guards import Fetch, Guard, Guards, Test, names_of, outdated
from allocator.functions.python._objects import defined_by, is_constant, shared_parts
from allocator.functions.python._reads import Read
from allocator.functions.python._recorder import (
    CONSTRUCTORS,
    STORES_BY_NAME,
    HasAttribute,
    ReadRecorder,
)
from allocator.functions.python.bytecode import bytecode_of
from allocator.functions.python.effects import Effects, StateSlot, Substitutes, is_copied
from allocator.support.call_sites import Stack, callers, trail_of

_MOST_BYTES = 1 << 16
"""More NumPy data than this would take longer to compare than a replay saves."""
_OUTSIDE = ", which is not among its arguments"


class Root(NamedTuple):
    """The function, or one of its arguments."""

    value: Any
    label: str
    is_argument: bool = True
    static: str | None = None
    is_log: bool = False
    """Whether it is a list to which the function's own code only appends."""
    dynamic: str | None = None
    """The name of an attribute of it that is dynamic."""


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
    unseen: frozenset[str]
    """The assigned places that no traced instruction has stored. Two runs must agree on these."""


class Watch(ReadRecorder):
    """The watch of one run. Call `run`, then `finish`, and `close` whatever has happened."""

    def __init__(
        self,
        roots: Sequence[Root],
        device: int | None,
        given: Substitutes | None = None,
        *,
        is_warm_up: bool = False,
        excluded: set[str] | None = None,
    ) -> None:
        """Counters and logs are allowed only with a set of those that are `excluded`."""
        self.given = given or Substitutes()
        self._borrowed: list[tuple[Any, object, Stack]] = []
        """The parts of eager calls' results that have other owners, with their contents."""
        self._stale: dict[int, int] = {}
        """By guard, the first eager call that changed its value."""
        self._has_large_data = False
        super().__init__(roots, device, Effects(self.given), self.given.by_id, is_warm_up, excluded)

    def close(self) -> None:
        super().close()
        self.given, self._borrowed = Substitutes(), []

    def has_pending_handler(self) -> bool:
        """Whether an exception from here would run a traced `except`, `finally` or `__exit__`."""
        frame: FrameType | None = sys._getframe(1)
        while frame:
            is_traced = id(frame.f_code) in self.traced
            if is_traced and bytecode_of(frame.f_code).is_in_try(frame.f_lasti):
                return True
            frame = frame.f_back
        return self.open_contexts > 0

    def before_eager_call(self, *, may_read: bool) -> None:
        """A call that `may_read` a log would miss the items that the graph has yet to compute."""
        if self.additions and may_read:
            self.additions.exclude_logs()

    @contextmanager
    def eager_call(self) -> Iterator[None]:
        """Each replay makes the call itself, so what it reads and changes is not the run's."""
        guards, values, clashes = self.reads.guards, self.reads.values, list[StateSlot]()
        before = self._check_changes()
        if self.additions:
            self.additions.note_launch()
        try:
            with self.effects.eager_call(clashes):
                yield
        finally:
            for number in {*outdated(guards, values)} - before:
                self._stale.setdefault(number, self.cuts)
            self.cuts += 1
            self.torch_draws = self.torch_draws and trust.torch_random_state()
            for place in clashes:
                self.on_failure(f"both it and an eager call use {self.label_of(place)}")

    def claim(self, operands: Sequence[Any]) -> dict[int, Read]:
        """By position, the constants among an eager call's operands that were fetched for it."""
        handed, self.operands = self.operands, []
        ids, claims = [*map(id, operands)], [id(each.value) for each in handed]
        unique = [r for r in handed if ids.count(id(r.value)) == claims.count(id(r.value)) == 1]
        return {ids.index(id(read.value)): read for read in unique}

    def note_result(self, box: list[Any], claimed: dict[int, Read]) -> dict[int, Any]:
        """Returns the parts of an eager call's result that have other owners, by id.

        A whole number may decide the result's shape, so it counts as used if there is a result.
        """
        for read in claimed.values():
            if box[0] is None or type(read.value) is float:
                self.unclaimed.remove(read)
        shared = shared_parts(box)
        self._borrowed += [(each, _contents_of(each), callers()) for each in shared.values()]
        return shared

    def label_of(self, place: StateSlot) -> str:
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
        for read in [each for each in self.unclaimed if each.guard.test == Test.COUNTER]:
            self.reads.open(read)
        if self.additions:
            self.additions.check(self.overwritten, stores_any_name=self._may_store_anywhere())
        self.effects.note_end()
        self._check_changes()
        for number, cut in self._stale.items():
            if (guard := self.reads.guards[number]).last_read > cut:
                self.on_failure(f"it reads {guard.label}, which an eager call has changed")
        for value, contents, stack in self._borrowed:
            if _contents_of(value) != contents:  # In a replay the function has only a copy.
                what = f"the {type(value).__name__} that an eager call returns"
                self.refuse(f"{what} is changed, and has other owners", stack)
        for read in self.unclaimed:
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
            {self.label_of(each): trail_of(self.stack_of(each)) for each in self.assignments()},
            self.unseen_assignments(),
        )

    def assignments(self) -> dict[StateSlot, Any]:
        """The changes that a replay can repeat. Any other stays as the run has made it."""
        changes = self.effects.changes()
        return {place: value for place, value in changes.items() if self._is_replayed(place)}

    def unseen_assignments(self) -> frozenset[str]:
        """The labels of the changed containers, and of attributes that untraced code has stored."""
        objects = self.effects.objects
        places = [each for each in self.assignments() if not each[1] or objects[each[0]].is_opaque]
        return frozenset(map(self.label_of, places))

    def undo_assignments(self) -> None:
        for number, name in self.effects.changes():
            if not self._is_replayed((number, name)):
                self.effects.keep(number)
        self.effects.restorers.clear()
        self.effects.undo()
        if self.additions:
            self.additions.drop_items()

    def undo_since_eager_call(self) -> None:
        self.effects.undo(keep_launched=True)
        if self.additions:
            self.additions.undo()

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
            return f"a body changes {self.label_of(place)}, at {trail_of(self.stack_of(place))}"
        for read in map(reads.each.__getitem__, outdated(reads.guards, reads.values)):
            stack = read.stack or self.stack_of((max(read.guard.parent, 0), None))
            return f"a body changes {read.guard.label}, at {trail_of(stack)}"
        return None

    def stack_of(self, place: StateSlot) -> Stack:
        stored = self.effects.stored.get(place[1] or "")
        return stored or self.reads.each[place[0]].stack or callers()

    def _is_replayed(self, place: StateSlot) -> bool:
        read = self.reads.each[place[0]]
        if place[1] is None:
            return read.is_argument and is_copied(read.value)
        return read.is_argument and not (read.is_whole or trust.is_function(read.value))

    def _check_changes(self) -> set[int]:
        """Refuse a change that no replay would make. Returns the guards that no longer hold."""
        reads, changes = self.reads, self.effects.changes()
        for number, name in changes:
            if not self._is_replayed((number, name)):
                stack = self.stack_of((number, name))
                self.refuse(f"it changes {self.label_of((number, name))}{_OUTSIDE}", stack)
        failing = outdated(reads.guards, reads.values)
        for number in failing:
            read = reads.each[number]
            if number not in self._stale and not self._is_assigned(read.guard, changes):
                stack = read.stack or reads.each[max(read.guard.parent, 0)].stack
                self.refuse(f"it changes {read.guard.label}, which a replay cannot do", stack)
        if self.torch_draws and self.torch_draws != trust.torch_random_state():
            self.refuse("it draws from one of PyTorch's random number generators")
        return {*failing}

    def _is_assigned(self, guard: Guard, changes: dict[StateSlot, Any]) -> bool:
        if guard.fetch == Fetch.INDEX:
            guard = self.reads.guards[guard.parent]
        if guard.fetch == Fetch.APPLY and (
            guard.key is names_of or type(guard.key) is HasAttribute
        ):
            return any(number == guard.parent for number, _ in changes)
        return (guard.parent, guard.key if guard.fetch == Fetch.ATTRIBUTE else None) in changes

    def _may_store_anywhere(self) -> bool:
        return not self.reads.names.isdisjoint((*STORES_BY_NAME, *CONSTRUCTORS))

    def _guard_unchanged_stores(self) -> None:
        """A store of the value that is already there leaves no trace, and no replay makes it.

        So wherever the run may have made one, that value must be there for a replay too.
        """
        is_any = self._may_store_anywhere()
        for number, saved in [*self.effects.objects.items()] if is_any or self.overwritten else ():
            is_module = issubclass(type(saved.holder), ModuleType)
            if is_module and trust.is_library(saved.holder.__name__):
                continue
            for name in saved.before if is_any else self.overwritten & saved.before.keys():
                value, holder = saved.before[name], self.reads.each[number]
                is_known = is_constant(value) or id(value) in self.known
                is_known &= (id(saved.holder), name) not in self.dynamic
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
        self._has_large_data |= data.value.nbytes > _MOST_BYTES
        if data.value.nbytes > max(_MOST_BYTES, allowance):
            advice = ", and is not declared dynamic" if data.guard.fetch == Fetch.ROOT else ""
            self.refuse(
                f"{data.guard.label} is too large to compare at each call{advice}", data.stack
            )

    def _guard_base(self, read: Read) -> None:
        if issubclass(type(read.value), (ndarray, np.ndarray)):
            self.reads.compare(read, _has_base)
            if _has_base(read.value):
                self.on_failure(f"it uses the base of an array, and {read.guard.label} is a view")


def _contents_of(value: Any) -> object:
    return value.tobytes() if type(value) is np.ndarray else [*map(id, state.parts_of(value))]


def _has_base(array: Any) -> bool:
    return array.base is not None


def _is_used(read: Read) -> bool:
    return read.is_open or (Fetch.CONTENTS, None) in read.children
