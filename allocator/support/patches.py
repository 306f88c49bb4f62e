"""Replaces attributes and functions for the length of a block."""

import ctypes
import gc
import os
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import FunctionType
from typing import Any

_INHERITED = object()


@dataclass
class _Patch:
    """A replacement that is in place."""

    undo: Callable[[], None]
    users: int = 0


_patches: dict[Hashable, _Patch] = {}
_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def patched(kind: Any, name: str, wrap: Callable[[Any], object]) -> AbstractContextManager[None]:
    """Replace an attribute of a class or module for as long as any thread needs that.

    `wrap` is given the attribute, or None. Every thread sees what it returns.
    """
    put: Any = type.__setattr__ if isinstance(kind, type) else setattr

    def apply() -> Callable[[], None]:
        original, replacement = vars(kind).get(name, _INHERITED), wrap(getattr(kind, name, None))
        put(kind, name, replacement)

        def undo() -> None:
            if vars(kind).get(name) is not replacement:
                return  # Someone has wrapped the replacement meanwhile, so it stays under theirs.
            if original is _INHERITED:
                type.__delattr__(kind, name)
            else:
                put(kind, name, original)

        return undo

    return shared((id(kind), name), apply)


def redirected(function: Any, wrap: Callable[[Any], object]) -> AbstractContextManager[None]:
    """The same for a function, under every name by which it was imported. `wrap` is given a copy.

    One that is compiled, or has a closure, is left as it is.
    """

    def apply() -> Callable[[], None]:
        code, keywords = function.__code__, function.__kwdefaults__
        copy = FunctionType(code, function.__globals__, None, function.__defaults__)
        copy.__kwdefaults__ = keywords
        function.__kwdefaults__ = {**(keywords or {}), "_redirected_to": wrap(copy)}
        function.__code__ = _forward.__code__

        def undo() -> None:
            function.__code__, function.__kwdefaults__ = code, keywords

        return undo

    is_simple = type(function) is FunctionType and not function.__closure__
    return shared((id(function), "__code__"), apply) if is_simple else nullcontext()


def set_on_compiled_class(kind: type, name: str, value: object) -> None:
    """Set an attribute for good on a class that refuses `setattr`. Only Python's callers see it."""
    gc.get_referents(kind.__dict__)[0][name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def _forward(*args: Any, _redirected_to: Callable[..., Any], **kwargs: Any) -> Any:
    return _redirected_to(*args, **kwargs)


class shared:
    """In the block a change is in place, which `apply` makes. That returns what undoes it.

    The first thread to enter with a key makes the change, and the last to leave undoes it.
    """

    __slots__ = ("_apply", "_key")

    def __init__(self, key: Hashable, apply: Callable[[], Callable[[], None]]) -> None:
        self._key, self._apply = key, apply

    def __enter__(self) -> None:
        with _lock:
            patch = _patches[self._key] = _patches.get(self._key) or _Patch(self._apply())
            patch.users += 1

    def __exit__(self, *_: object) -> None:
        with _lock:
            (patch := _patches[self._key]).users -= 1
            if not patch.users:
                _patches.pop(self._key).undo()


class assigned:
    """In the block, an attribute that is this thread's alone has another value."""

    __slots__ = ("_name", "_owner", "_previous", "_value")

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._owner, self._name, self._value = owner, name, value

    def __enter__(self) -> None:
        self._previous = getattr(self._owner, self._name)
        setattr(self._owner, self._name, self._value)

    def __exit__(self, *_: object) -> None:
        setattr(self._owner, self._name, self._previous)
