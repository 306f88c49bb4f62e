"""Replaces attributes for the length of a block."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_INHERITED = object()


@dataclass
class _Patch:
    """`original` is what the class itself had under the name."""

    original: object
    replacement: object
    users: int = 0


_patches: dict[tuple[int, str], _Patch] = {}
_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


@contextmanager
def patched(kind: type, name: str, wrap: Callable[[Any], object]) -> Iterator[None]:
    """Replace a class's attribute for as long as any thread needs that.

    `wrap` is given the attribute, or None. Every thread sees what it returns.
    """
    key = id(kind), name
    with _lock:
        if (patch := _patches.get(key)) is None:
            patch = _Patch(vars(kind).get(name, _INHERITED), wrap(getattr(kind, name, None)))
            type.__setattr__(kind, name, patch.replacement)
            _patches[key] = patch
        patch.users += 1
    try:
        yield
    finally:
        with _lock:
            patch.users -= 1
            # If someone has wrapped the replacement meanwhile, it stays under theirs.
            if not patch.users and vars(kind).get(name) is _patches.pop(key).replacement:
                if patch.original is _INHERITED:
                    type.__delattr__(kind, name)
                else:
                    type.__setattr__(kind, name, patch.original)


@contextmanager
def assigned(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute that is this thread's alone."""
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)
