"""Loads a pickle of plain data without running code, and reads fields from it with checks.

PyTorch's snapshots are pickles, and users pass them around, so a file may be hostile. Two guards
each keep it from running code: `check` allows only the opcodes that make plain data, and the
unpickler refuses every class and function.

A few bytes of plain data can still ask for gigabytes, by a length or a memo index, or for years of
hashing, by nested tuples or colliding long integers as keys. So `check` follows the unpickler's
stack and memo first, noting only whether each value is cheap to hash. A pickle that passes costs no
more to load than its size warrants.

What is loaded can have any shape. `Fields` reads it, and names the place of whatever is wrong.

Nothing here takes a lock.
"""

import io
import pickle
import pickletools
from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

from allocator.diagnostics.files import BadInput, InputFile, quote
from allocator.support.sizes import LARGEST_SIZE, GiB

MOST_BYTES = GiB
_NEEDED: Any = object()
Value = TypeVar("Value")

# The opcodes that make plain data.
_SCALARS = {
    *("INT", "LONG", "FLOAT", "BININT", "BININT1", "BININT2", "BINFLOAT", "LONG1"),
    *("NONE", "NEWTRUE", "NEWFALSE", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
}
_PAIRING = {"DICT", "SETITEM", "SETITEMS"}
_STORES = {"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"}
_FETCHES = {"GET", "BINGET", "LONG_BINGET"}
_STRUCTURE = {
    *("PROTO", "FRAME", "STOP", "MARK", "EMPTY_LIST", "LIST", "APPEND", "APPENDS"),
    *("EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "EMPTY_DICT"),
}
_ALLOWED = _SCALARS | _PAIRING | _STORES | _FETCHES | _STRUCTURE
_ALLOWED_BYTES = {ord(each.code) for each in pickletools.opcodes if each.name in _ALLOWED}
_LONG_INTEGERS = {"INT", "LONG", "LONG1"}

# What `check` knows of a value on the stack or in the memo. Only a scalar is cheap to hash.
_SCALAR, _OTHER, _MARK = range(3)


class _Unpickler(pickle.Unpickler):
    """An unpickler that refuses every class and function."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {quote(f'{module}.{name}')}")


def is_pickle(source: InputFile) -> bool:
    return source.head.startswith((b"\x80", b"}q\x00", b"]q\x00", b"(dp0\n", b"(lp0\n"))


def load(source: InputFile) -> object:
    for _ in source.blocks(MOST_BYTES):  # Find out that it is too large before holding any of it.
        pass
    data = b"".join(source.blocks(MOST_BYTES))
    try:
        check(data)
        return _Unpickler(io.BytesIO(data)).load()
    except (pickle.UnpicklingError, ValueError, TypeError, AttributeError, LookupError) as error:
        raise BadInput(f"the pickle cannot be loaded: {error}") from None


def check(data: bytes) -> None:
    """Raise a ValueError that says why the pickle should not be loaded, if it should not."""
    stack, memo = bytearray(), bytearray()
    for opcode, argument, at, end in _opcodes(data):
        name = opcode.name
        if name in _FETCHES:
            if not 0 <= argument < len(memo):
                raise ValueError(f"byte {at} uses the memo out of order")
            stack.append(memo[argument])
        elif name in _STORES:
            if not stack or argument not in (None, len(memo)):
                raise ValueError(f"byte {at} uses the memo out of order")
            memo.append(stack[-1])
        elif name in _SCALARS:
            can_collide = end - at > 10 and name in _LONG_INTEGERS
            stack.append(_OTHER if can_collide else _SCALAR)
        elif name == "MARK":
            stack.append(_MARK)
        else:
            if opcode.stack_before:
                _pop_operands(stack, opcode, at)
            if opcode.stack_after:
                stack.append(_OTHER)


def _pop_operands(stack: bytearray, opcode: pickletools.OpcodeInfo, at: int) -> None:
    """Take what an opcode that builds a container consumes, and check any keys among that."""
    if pickletools.markobject in opcode.stack_before:
        mark = stack.rfind(_MARK)
        # The mark and the slice above it are two of the operands.
        lowest, first_key = mark - (len(opcode.stack_before) - 2), mark + 1
    else:
        lowest, first_key = len(stack) - len(opcode.stack_before), len(stack) - 2
    if lowest < 0:
        raise ValueError(f"byte {at} takes more than the stack holds")
    if opcode.name in _PAIRING and (keys := stack[first_key::2]).count(_SCALAR) < len(keys):
        raise ValueError(f"byte {at} makes a key that is not a plain value")
    del stack[lowest:]


def _opcodes(data: bytes) -> Iterator[tuple[pickletools.OpcodeInfo, Any, int, int]]:
    """Yield each opcode before STOP, with its argument, and the offsets of its start and end."""
    file = io.BytesIO(data)
    opcodes, at, frame_end = pickletools.genops(file), 0, 0
    while at < len(data):
        if data[at] not in _ALLOWED_BYTES:  # Refuse it before its argument is decoded.
            names = (each.name for each in pickletools.opcodes if ord(each.code) == data[at])
            raise ValueError(
                f"byte {at} is {next(names, 'no opcode')}, and a snapshot holds only plain data. "
                "Nothing in it was run"
            )
        argument: Any
        try:
            opcode, argument, _ = next(opcodes)
        except ValueError:
            if file.tell() < len(data):
                raise
            break
        name, end = opcode.name, file.tell()
        if name == "STOP":
            return
        # Past a broken frame, the unpickler might read other opcodes than were checked.
        if at < frame_end and (end > frame_end or name == "FRAME"):
            raise ValueError(f"byte {at} breaks out of its frame")
        if name == "FRAME" and (frame_end := end + argument) > len(data):
            break
        yield opcode, argument, at, end
        at = end
    raise ValueError("it is cut off")


class Fields:
    """A dict from a file, whose values are checked as they are read. Errors name its `place`."""

    def __init__(self, value: object, place: str) -> None:
        if not isinstance(value, dict):
            raise BadInput(f"{place} is {quote(value)}, not a dict")
        self.values: dict[object, Any] = value
        self.place = place

    def refuse(self, problem: str) -> NoReturn:
        raise BadInput(f"{self.place}: {problem}")

    def get(self, key: str, kind: type[Value], default: Value = _NEEDED) -> Value:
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

    def choice(self, key: str, choices: dict[str, Value]) -> Value:
        value = self.get(key, str)
        if value not in choices:
            self.refuse(f"{key!r} is {quote(value)}, not one of {', '.join(choices)}")
        return choices[value]

    def child(self, key: str) -> "Fields":
        return Fields(self.get(key, dict), f"{self.place}[{key!r}]")

    def children(self, key: str, default: list[Any] = _NEEDED) -> Iterator["Fields"]:
        for i, value in enumerate(self.get(key, list, default)):
            yield Fields(value, f"{self.place}[{key!r}][{i}]")
