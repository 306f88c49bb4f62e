"""Replaces attributes and functions of another library, through a table that lists each of them.

A patch depends on details that the library may change in any release. So each library has one
`PatchTable`, with a row for each patch and for each use of a private part. A row holds its targets,
the check of whether the installed version still fits, and what the user loses if it does not. A
misfit costs a warning, and the rest of the package goes on working.

A row is also the only means of applying its patch, and refuses a name that it does not list. The
table therefore cannot fall behind the code.

A patch is either permanent, or lasts for a `with` block. Every thread sees a temporary patch: the
first to enter makes it, and the last to leave undoes it. Its wrapper must therefore behave as the
original does on threads that did not ask for it, and usually consults a thread-local.

One lock guards the count of each temporary patch's users. It is held only while a patch is made or
undone.
"""

import ctypes
import gc
import inspect
import os
import pkgutil
import re
import threading
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, cached_property, partial
from types import FunctionType
from typing import Any

Wrap = Callable[[Any], object]
"""A function that is given the original attribute, or None, and returns its replacement."""

ANY_NAME = r"\w+"
_INHERITED = object()


@dataclass(frozen=True, eq=False)
class PatchRow:
    """One patch of a library, or one use of its private parts.

    Targets are listed by their owner, as "module" or "module:attribute". The names are separated by
    spaces. A name may be a regular expression if the row has a `check`.
    """

    what: str
    """The patch, as the warning names it."""
    loss: str
    """What the user loses on a misfit, and what to do about it."""
    replaces: Mapping[str, str] = field(default_factory=dict)
    """The attributes that are replaced or added."""
    uses: Mapping[str, str] = field(default_factory=dict)
    """The private attributes that are only read or called."""
    check: Callable[..., object] | None = None
    """Whether the row fits, given the arguments of `fits`. By default every target must exist."""

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """The pattern that matches each name which the row may replace."""
        return re.compile("|".join(" ".join(self.replaces.values()).split()))

    def has_every_target(self) -> bool:
        return _all_exist(self.replaces) and _all_exist(self.uses)


def _all_exist(targets: Mapping[str, str]) -> bool:
    for path, names in targets.items():
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            return False
        if not all(hasattr(owner, name) for name in names.split()):
            return False
    return True


class PatchTable(Enum):
    """The base of a library's table, each of whose members has a `PatchRow` as its value."""

    _value_: PatchRow

    def warn(self) -> None:
        """Tell the user that this row does not fit, and what is lost."""
        raise NotImplementedError

    def fits(self, *subjects: object) -> bool:
        """Run the row's check on these objects, and warn if it fails."""
        row = self._value_
        return self.report(row.check(*subjects) if row.check else row.has_every_target())

    @cache
    def fits_once(self) -> bool:
        """Check a row that needs no subjects, and remember the verdict."""
        return self.fits()

    def report(self, verdict: object) -> bool:
        """Pass on the verdict of a check, and warn if it failed."""
        if not verdict:
            self.warn()
        return bool(verdict)

    def names_in(self, path: str) -> list[str]:
        """Return the names that the row replaces in one owner."""
        return self._value_.replaces[path].split()

    def put(self, owner: object, name: str, value: object) -> None:
        """Set an attribute of a class or module for good."""
        self._require_listed(name)
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, wrap: Wrap) -> None:
        """Replace an attribute for good by a wrapper of it."""
        self.put(owner, name, wrap(getattr(owner, name)))

    def put_on_compiled_class(self, kind: type, name: str, value: object) -> None:
        """Set an attribute for good on a class that refuses `setattr`.

        Only Python's callers see it, since compiled ones call the C function directly.
        """
        self._require_listed(name)
        gc.get_referents(kind.__dict__)[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))

    def patched(self, owner: Any, name: str, wrap: Wrap) -> AbstractContextManager[None]:
        """Replace an attribute of a class or module for as long as any thread is in the block.

        The result may be kept, and entered any number of times.
        """
        self._require_listed(name)
        return shared((id(self), id(owner), name), partial(_swap, owner, name, wrap))

    def redirected(self, module: object, name: str, wrap: Wrap) -> AbstractContextManager[None]:
        """Replace a module's function in the block, under every name by which it was imported.

        If the program has wrapped the function, as a tracer does, the one inside is replaced.
        """
        self._require_listed(name)
        found: Any = getattr(module, name, None)
        function = inspect.unwrap(found, stop=_is_plain)
        self.report(isinstance(function, FunctionType))
        return redirected(function, wrap)

    def _require_listed(self, name: str) -> None:
        if not self._value_.pattern.fullmatch(name):
            raise LookupError(f"{self} does not list {name} among the names that it replaces")


def _swap(owner: Any, name: str, wrap: Wrap) -> Callable[[], None]:
    """Replace an attribute, and return the function that puts the original back."""
    put: Any = type.__setattr__ if isinstance(owner, type) else setattr
    original, replacement = vars(owner).get(name, _INHERITED), wrap(getattr(owner, name, None))
    put(owner, name, replacement)

    def undo() -> None:
        if vars(owner).get(name) is not replacement:
            return  # Someone has wrapped the replacement meanwhile, so it stays under theirs.
        if original is _INHERITED:
            type.__delattr__(owner, name)
        else:
            put(owner, name, original)

    return undo


def redirected(function: Any, wrap: Wrap) -> AbstractContextManager[None]:
    """Swap a function's code in the block, so that every reference to it calls a wrapper.

    `wrap` is given a copy of the function. One that is compiled, or has a closure, is left alone.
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

    return shared((id(function), "__code__"), apply) if _is_plain(function) else nullcontext()


def _is_plain(function: object) -> bool:
    return type(function) is FunctionType and not function.__closure__


def _forward(*args: Any, _redirected_to: Callable[..., Any], **kwargs: Any) -> Any:
    return _redirected_to(*args, **kwargs)


@dataclass
class _Change:
    """A temporary change that is in place."""

    undo: Callable[[], None]
    users: int = 0


_changes: dict[Hashable, _Change] = {}
_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class shared:
    """Keeps a change in place during the block. `apply` makes it, and returns what undoes it.

    The first thread to enter with a key makes the change, and the last to leave undoes it.
    """

    __slots__ = ("_apply", "_key")

    def __init__(self, key: Hashable, apply: Callable[[], Callable[[], None]]) -> None:
        self._key, self._apply = key, apply

    def __enter__(self) -> None:
        with _lock:
            change = _changes[self._key] = _changes.get(self._key) or _Change(self._apply())
            change.users += 1

    def __exit__(self, *_: object) -> None:
        with _lock:
            (change := _changes[self._key]).users -= 1
            if not change.users:
                _changes.pop(self._key).undo()


class assigned:
    """Gives an attribute another value during the block. No other thread may use the attribute."""

    __slots__ = ("_name", "_owner", "_previous", "_value")

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._owner, self._name, self._value = owner, name, value

    def __enter__(self) -> None:
        self._previous = getattr(self._owner, self._name)
        setattr(self._owner, self._name, self._value)

    def __exit__(self, *_: object) -> None:
        setattr(self._owner, self._name, self._previous)
