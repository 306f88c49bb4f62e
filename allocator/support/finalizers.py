"""Acts as an object dies, in ways that a signal cannot interrupt.

`weakref.finalize` and the weak containers run Python code of their own at that moment. A
KeyboardInterrupt that lands there is printed and lost, and the cleanup is left half done.
`when_dropped` runs its callback with signals deferred, and `WeakTable` removes an entry without
running any Python code.

An object can die on any thread and at any moment, even while that thread holds a lock. So nothing
here takes one, and each change is a single operation on a dict.
"""

import os
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Generic, TypeVar

from allocator.support._runtime import finalizer

Value = TypeVar("Value")

_watching: dict[int, object] = {}


def when_dropped(owner: object, free: Callable[..., object], *arguments: object) -> None:
    """Call `free(*arguments)` as `owner` dies.

    This is skipped at exit, when the driver may have shut down, and in a forked child.
    """
    process = os.getpid()

    @finalizer
    def dropped(reference: object) -> None:
        del _watching[id(reference)]
        if os.getpid() == process:
            free(*arguments)

    reference = weakref.ref(owner, dropped)
    _watching[id(reference)] = reference


class WeakTable(Generic[Value]):
    """A mapping that does not keep its values alive. Any thread may change it at any time."""

    def __init__(self) -> None:
        self._references: dict[Hashable, weakref.ref[Value]] = {}

    def __len__(self) -> int:
        return len(self._references)

    def __setitem__(self, key: Hashable, value: Value) -> None:
        self._references[key] = self._reference(key, value)

    def setdefault(self, key: Hashable, value: Value) -> Value:
        """Return the key's value, or add this one. Threads that race all get the same value."""
        if (found := self._references.setdefault(key, self._reference(key, value))()) is None:
            self[key] = found = value
        return found

    def add(self, value: Value) -> None:
        """Use the table as a set."""
        self[id(value)] = value

    def get(self, key: Hashable) -> Value | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def discard(self, key: Hashable) -> None:
        self._references.pop(key, None)

    def values(self) -> list[Value]:
        found = [reference() for reference in self._references.copy().values()]
        return [value for value in found if value is not None]

    def _reference(self, key: Hashable, value: Value) -> "weakref.ref[Value]":
        return weakref.ref(value, partial(self._references.pop, key))
