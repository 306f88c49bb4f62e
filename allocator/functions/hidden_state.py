"""Tells whether an object that cannot be looked into has changed, as an iterator does in use."""

import ctypes
import gc
from collections.abc import Collection, Hashable
from types import CodeType, FunctionType, ModuleType

from allocator.backends.cupy_types import ndarray
from allocator.functions.state import hashes_by_identity

_HEADER = object.__basicsize__
_DEPTH, _MOST_OBJECTS = 3, 100
_LEFT_OUT = (type, ModuleType, FunctionType, CodeType, str, bytes, int, float, ndarray)


def hidden_state(value: object, nodes: Collection[int]) -> list[bytes]:
    """Its C fields, and those of the objects near it, other than those whose ids are `nodes`.

    No protocol shows the position of a generator, a queue or a random number generator, and their
    fields do. A cache that fills looks the same, so only a change in two runs means anything.
    """
    is_a_value = isinstance(value, Hashable) and not hashes_by_identity(value)  # Such as a path.
    found, level = list[bytes](), [] if is_a_value else [value]
    for _ in range(_DEPTH):
        level = [each for each in level if not issubclass(type(each), _LEFT_OUT)][:_MOST_OBJECTS]
        found += [_fields_of(each) for each in level]
        small = [
            each
            for each in level
            if not isinstance(each, (list, tuple, dict)) or len(each) <= _MOST_OBJECTS
        ]
        level = [each for each in gc.get_referents(*small) if id(each) not in nodes]
    return found


def _fields_of(value: object) -> bytes:
    referents = gc.get_referents(value) if hasattr(type(value), "__next__") else []
    fields = ctypes.string_at(id(value) + _HEADER, type(value).__basicsize__ - _HEADER)
    return fields + repr([*map(id, referents)]).encode()
