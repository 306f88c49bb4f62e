"""Follows one run of a function, to learn which attributes it reads and what it changes."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from allocator.backends.base import Array
from allocator.backends.cupy_types import ndarray
from allocator.functions import state
from allocator.functions._attributes import (
    MISSING,
    attributes_of,
    is_container,
    is_plain,
    is_tuple,
    stored,
)
from allocator.functions._signature import HOST_BUFFERS, Signature, value_key
from allocator.functions.attribute_hooks import listening, reporting_to, watch
from allocator.functions.hidden_state import hidden_state
from allocator.functions.surroundings import Surroundings, surroundings_of
from allocator.graphs.strides import Layout, layout_of
from allocator.support._signals import uninterrupted

Place = tuple[int, str | None]
"""A node's number, and the name of its attribute. None stands for a container's items."""
Reads = tuple[Place, ...]
"""What `Signature.follow` takes, where None stands for the node's identity."""

_WHOLE_STATE = {"__dict__", "__dir__", "__getstate__", "__reduce__", "__reduce_ex__"}


class Tracker:
    """A `Listener` that completes a labelled signature with each attribute, as that is first read.

    In a capture it also hands out stand-ins, so the caller's objects never hold one that the
    function did not put there.
    """

    def __init__(self, signature: Signature, stand_ins: Mapping[int, Array] | None = None) -> None:
        """`stand_ins` are by the id of the array that each stands for."""
        self.signature = signature
        self.refusal: str | None = None
        """What the function did that no replay could."""
        self.used_up: set[str] = set()
        """The paths of iterators, random generators and the like whose state it advanced."""
        self.cuts = 0
        self.last_read: dict[Place, int] = {}
        """For each attribute, how many eager calls came before the latest read of it."""
        self._reads: dict[Place, None] = {}
        self._is_capture = stand_ins is not None
        self._stand_ins = stand_ins or {}
        self._given: dict[int, tuple[object, object]] = {}
        """By its id, each part of the arguments that was looked at, and what replaces it."""
        self._real: dict[int, object] = {}
        self._first_values: dict[Place, tuple[object, object]] = {}
        self._objects: dict[int, dict[str, Any]] = {}
        """By node, an object's attributes as they were when it was first reached."""
        self._containers: dict[int, tuple[Any, state.Items]] = {}
        """By node, the container that the function has, and the items that it began with."""
        self._layouts: dict[int, Layout] = {}
        self._buffers: dict[int, object] = {}
        self._assigned: dict[Place, None] = {}
        self._set_by_eager_calls: set[Place] = set()
        self._at_last_cut: dict[Place, Any] = {}
        self._opaque: dict[int, list[bytes]] = {}
        self._adopted = 0
        self._is_in_eager_call = False
        self._patches = ExitStack()

    @property
    def reads(self) -> Reads:
        return tuple(self._reads)

    @contextmanager
    def following(self) -> Iterator[None]:
        with self._patches, listening(self):
            self._adopt()
            yield

    def given(self, value: Any) -> Any:
        """What the function gets for a part of the arguments. Containers of arrays are copies."""
        if not self._stand_ins:
            return value
        if type(value) is ndarray:
            replacement = self._stand_ins.get(id(value), value)
        elif id(value) in self._given:
            return self._given[id(value)][1]
        elif is_tuple(value) or (id(value) in self.signature.numbers and is_container(value)):
            self._given[id(value)] = value, value
            before = [*value] if is_tuple(value) else state.items_of(value)
            if state.are_same(before, items := [*map(self.given, before)]):
                return value
            if is_tuple(value):
                replacement = state.make_tuple(type(value), items)
            else:
                state.replace_items(replacement := state.maker_of_empty(value)(), items)
        else:
            return value
        self._given[id(value)], self._real[id(replacement)] = (value, replacement), value
        return replacement

    def number_of(self, value: object) -> int | None:
        """If the function was given it for a node, that node's number."""
        return self.signature.numbers.get(id(self._real.get(id(value), value)))

    def path_of(self, place: Place) -> str:
        return self.signature.paths[place[0]] + (f".{place[1]}" if place[1] else "")

    def changes(self) -> dict[Place, Any]:
        """What the function has assigned so far. MISSING is an attribute that it deleted."""
        nodes = self.signature.nodes
        found = {place: state.get(nodes[place[0]], place[1]) for place in self._assigned}
        for number, before in self._objects.items():
            now = attributes_of(self.signature.nodes[number])
            for name in now | before:
                value = now.get(name, MISSING)
                if value is not before.get(name, MISSING):
                    found[number, name] = value
        for number, (container, items) in self._containers.items():
            if not state.are_same(items, current := state.items_of(container)):
                found[number, None] = current
        return found

    def undo(self, *, since_last_cut: bool = False) -> None:
        """Put back what the function has changed, or only what has not been launched."""
        for place in self.changes() | self._at_last_cut:
            (number, name), is_kept = place, since_last_cut and place in self._at_last_cut
            if name is not None:
                first = self._objects[number].get(name, MISSING)
                value = self._at_last_cut[place] if is_kept else first
                state.put(self.signature.nodes[number], name, value)
                continue
            container, items = self._containers[number]
            state.replace_items(container, items)
            if is_kept:
                items = [self._real.get(id(each), each) for each in self._at_last_cut[place]]
                state.replace_items(self.signature.nodes[number], items)
        self._at_last_cut = {}
        self._assigned.clear()

    @contextmanager
    def eager_call(self) -> Iterator[None]:
        """Each replay makes the call itself, so what it reads and changes is not recorded."""
        self._note_used_up()
        before, self.cuts = self.changes(), self.cuts + 1
        self._is_in_eager_call = True
        try:
            with reporting_to(None):
                yield
        finally:
            self._is_in_eager_call = False
            self._forget_changes_since(before)
            self._at_last_cut = self.changes()
            self._opaque = {number: self._state_of(number) for number in self._opaque}

    def finish(self, fn: object, owner: object) -> Surroundings:
        """Add the identities that may matter, other than `owner`'s, and return the surroundings."""
        self._note_used_up()
        signature, changes = self.signature, self.changes()
        found = surroundings_of(fn, signature.nodes)
        shared = {*map(self.number_of, found.reached.values())}
        shared |= set() if found.is_complete else {*self._objects}
        for array in signature.arrays if found.uses_id else ():
            self._read((signature.numbers[id(array)], None))
        with_arrays = set[int]()
        for array in signature.arrays:
            holder = signature.owners[signature.numbers[id(array)]]
            while holder is not None and holder not in with_arrays:
                with_arrays.add(holder)
                holder = signature.owners[holder]
        for number, attributes in list(self._objects.items()):
            node = signature.nodes[number]
            for name in found.class_numbers_in_use(
                type(node)
            ):  # It may read them through the class.
                if name not in attributes and (number, name) not in changes:
                    self._read((number, name))
            # With no arrays, it may be a token that is told from others of its class by `is`.
            has_arrays = number in with_arrays or ndarray in map(type, attributes.values())
            is_token = not has_arrays and state.hashes_by_identity(node)
            if node is not owner and (is_token or number in shared):
                self._read((number, None))
        for number in self._containers:
            if number in shared and (number, None) in changes:
                self._refuse(f"it changes {signature.paths[number]}, which has another name too")
        for number, layout in self._layouts.items():
            if layout_of(self.given(signature.nodes[number])) != layout:
                self._refuse(f"it changes the layout of {signature.paths[number]}")
        for number, key in self._buffers.items():
            if value_key(signature.nodes[number]) != key:
                self._refuse(f"it changes {signature.paths[number]}, which is in host memory")
        self.refusal = signature.refusal or self.refusal
        return found

    def close(self) -> None:
        """Let go of the stand-ins, so that those which the program has kept can be told."""
        self._given, self._real, self._first_values, self._containers = {}, {}, {}, {}

    @uninterrupted
    def note_read(self, number: int, name: str) -> None:
        with reporting_to(None):
            self._note_read(number, name)

    def _note_read(self, number: int, name: str) -> None:
        if name.startswith("__") and name.endswith("__"):
            if name in _WHOLE_STATE:
                self._read((number, "__dict__"))
            return
        place, value = (number, name), stored(self.signature.nodes[number], name)
        self.last_read[place] = self.cuts
        if place in self._set_by_eager_calls and place not in self._assigned:
            self._refuse(f"it reads {self.path_of(place)}, which an eager call has changed")
        elif place not in self._assigned and place not in self._reads:
            own = state.get(self.signature.nodes[number], name)
            if own is self._objects[number].get(name, MISSING):
                self._read(place)
                self._first_values[place] = value, self.given(value)

    def replacement(self, number: int, name: str, value: object) -> object:
        first, given = self._first_values.get((number, name), (None, None))
        return given if value is first else value

    def for_other_threads(self, number: int, name: str, array: Array) -> Array:
        """What a capture has assigned holds no data yet, so they get the array from before it."""
        if not self._is_capture or (number, name) not in self._assigned:
            return array
        if (first := self._objects[number].get(name, MISSING)) is MISSING:
            raise AttributeError(name)
        return first

    def note_assignment(self, number: int, name: str) -> None:
        """A property's setter assigns nothing by itself."""
        if name == "__class__":
            self._refuse(f"it changes the class of {self.signature.paths[number]}")
        elif state.get(self.signature.nodes[number], name) is not MISSING:
            self._assigned[number, name] = None

    def note_other_threads_assignment(self, number: int, name: str) -> None:
        """It is not the function's, unless it comes in two runs, as a worker's would."""
        if (first := self._objects.get(number)) is not None and not self._is_in_eager_call:
            first[name] = state.get(self.signature.nodes[number], name)
            self.used_up.add(self.path_of((number, name)))

    def _read(self, place: Place) -> None:
        if place not in self._reads:
            self._reads[place] = None
            first = self._objects.get(place[0], {}) if place[1] == "__dict__" else {}
            self.signature.read(*place, {n: v for n, v in first.items() if v is not MISSING})
            self._adopt()

    def _adopt(self) -> None:
        """Begin to follow the nodes that the signature has gained."""
        nodes = self.signature.nodes
        while (number := self._adopted) < len(nodes):
            self._adopted += 1
            if type(node := nodes[number]) is ndarray:
                self._layouts[number] = layout_of(node)
            elif is_container(node):
                self._containers[number] = (given := self.given(node)), state.items_of(given)
            elif isinstance(node, HOST_BUFFERS):
                self._buffers[number] = value_key(node)
            elif is_plain(node):
                self._objects[number] = attributes_of(node)
                if not watch(node, self._patches):
                    self._read((number, "__dict__"))
            elif not callable(node):
                self._opaque[number] = self._state_of(number)

    def _forget_changes_since(self, before: dict[Place, Any]) -> None:
        now = self.changes()
        for place in now | before:
            number, name = place
            if name is None:
                items = self._containers[number][1]
                if not state.are_same(before.get(place, items), now.get(place, items)):
                    self._refuse(f"an eager call changes {self.path_of(place)}")
                continue
            first = self._objects[number].get(name, MISSING)
            if (value := now.get(place, first)) is not before.get(place, first):
                if place in before:
                    self._refuse(f"both it and an eager call assign to {self.path_of(place)}")
                self._objects[number][name] = value
                self._assigned.pop(place, None)
                self._set_by_eager_calls.add(place)

    def _note_used_up(self) -> None:
        for number, before in self._opaque.items():
            if self._state_of(number) != before:
                self.used_up.add(self.signature.paths[number])

    def _state_of(self, number: int) -> list[bytes]:
        return hidden_state(self.signature.nodes[number], self.signature.numbers)

    def _refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason
