"""Loads a pickle of plain data without running code, and reads fields from it with checks."""

import io
import pickle
from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

from allocator.diagnostics.files import BadInput, Source, quote
from allocator.diagnostics.formats._pickle_check import check
from allocator.support.sizes import LARGEST_SIZE, GiB

MOST_BYTES = GiB
_NEEDED: Any = object()
Kind = TypeVar("Kind")


class _Unpickler(pickle.Unpickler):
    """Refuses every class and function."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {quote(f'{module}.{name}')}")


def is_pickle(source: Source) -> bool:
    return source.head.startswith((b"\x80", b"}q\x00", b"]q\x00", b"(dp0\n", b"(lp0\n"))


def load(source: Source) -> object:
    for _ in source.blocks(MOST_BYTES):  # Find out that it is too large before holding any of it.
        pass
    data = b"".join(source.blocks(MOST_BYTES))
    try:
        check(data)
        return _Unpickler(io.BytesIO(data)).load()
    except (pickle.UnpicklingError, ValueError, TypeError, AttributeError, LookupError) as error:
        raise BadInput(f"the pickle cannot be loaded: {error}") from None


class Fields:
    """A dict from a file. `place` says where it is, for errors."""

    def __init__(self, value: object, place: str) -> None:
        if not isinstance(value, dict):
            raise BadInput(f"{place} is {quote(value)}, not a dict")
        self.values: dict[object, Any] = value
        self.place = place

    def refuse(self, problem: str) -> NoReturn:
        raise BadInput(f"{self.place}: {problem}")

    def get(self, key: str, kind: type[Kind], default: Kind = _NEEDED) -> Kind:
        value = self.values.get(key)
        if isinstance(value, kind):
            return value
        if value is None and default is not _NEEDED:
            return default
        if key not in self.values:
            self.refuse(f"it has no {key!r}")
        self.refuse(f"{key!r} is {quote(value)}, not of type {kind.__name__}")

    def number(self, key: str, default: int = _NEEDED, most: int = LARGEST_SIZE) -> int:
        value = self.get(key, int, default)
        if not 0 <= value <= most and self.values.get(key) is not None:
            self.refuse(f"{key!r} is {quote(value)}, which is not from 0 to {most:,}")
        return value

    def optional_number(self, key: str) -> int | None:
        return None if self.values.get(key) is None else self.number(key)

    def choice(self, key: str, choices: dict[str, Kind]) -> Kind:
        value = self.get(key, str)
        if value not in choices:
            self.refuse(f"{key!r} is {quote(value)}, not one of {', '.join(choices)}")
        return choices[value]

    def child(self, key: str) -> "Fields":
        return Fields(self.get(key, dict), f"{self.place}[{key!r}]")

    def children(self, key: str, default: list[Any] = _NEEDED) -> Iterator["Fields"]:
        for i, value in enumerate(self.get(key, list, default)):
            yield Fields(value, f"{self.place}[{key!r}][{i}]")
