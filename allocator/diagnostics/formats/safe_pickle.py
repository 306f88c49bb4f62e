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

from allocator.diagnostics.files import BadInput, InputFile, Progress, quietly, quote
from allocator.support.sizes import LARGEST_SIZE, GiB

MOST_BYTES = GiB
_NEEDED: Any = object()
Value = TypeVar("Value")

# The opcodes that make plain data.
_SCALARS = {
    *("FLOAT", "BININT", "BININT1", "BININT2", "BINFLOAT", "NONE", "NEWTRUE", "NEWFALSE"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
}
_LONG_INTEGERS = {"INT", "LONG", "LONG1"}
_STORES = {"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"}
_FETCHES = {"GET", "BINGET", "LONG_BINGET"}
_PAIRING = {"DICT", "SETITEM", "SETITEMS"}
_CONTAINERS = _PAIRING | {
    *("EMPTY_DICT", "EMPTY_LIST", "LIST", "APPEND", "APPENDS"),
    *("EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"),
}
_NO_FRAME = LARGEST_SIZE

# What `check` knows of a value on the stack or in the memo. Only a scalar is cheap to hash.
_SCALAR, _OTHER, _MARK = range(3)


class _Unpickler(pickle.Unpickler):
    """An unpickler that refuses every class and function."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {quote(f'{module}.{name}')}")


def is_pickle(source: InputFile) -> bool:
    return source.head.startswith((b"\x80", b"}q\x00", b"]q\x00", b"(dp0\n", b"(lp0\n"))


def load(source: InputFile, progress: Progress) -> object:
    for _ in source.blocks(MOST_BYTES):  # Find out that it is too large before holding any of it.
        pass
    data = b"".join(source.blocks(MOST_BYTES))
    try:
        check(data, progress)
        return _Unpickler(io.BytesIO(data)).load()
    except (pickle.UnpicklingError, ValueError, TypeError, AttributeError, LookupError) as error:
        raise BadInput(f"the pickle cannot be loaded: {error}") from None


def check(data: bytes, progress: Progress = quietly) -> None:
    """Raise an UnpicklingError that says why the pickle should not be loaded, if it should not."""
    stack, memo, file, frame_end = bytearray(), bytearray(), io.BytesIO(data), _NO_FRAME
    opcodes: Iterator[tuple[pickletools.OpcodeInfo, Any, Any]] = pickletools.genops(file)
    try:
        for opcode, argument, at in opcodes:
            name = opcode.name
            # Past a broken frame, the unpickler might read other opcodes than were checked.
            if at == frame_end:
                frame_end = _NO_FRAME
            elif at > frame_end or (name == "FRAME" and frame_end != _NO_FRAME):
                _refuse(at, "breaks out of its frame")

            if name in _FETCHES and 0 <= argument < len(memo):
                stack.append(memo[argument])
            elif name in _SCALARS:
                stack.append(_SCALAR)
            elif name in _STORES and stack and argument in (None, len(memo)):
                memo.append(stack[-1])
            elif name == "MARK":
                stack.append(_MARK)
            elif name in _CONTAINERS:
                _pop_operands(stack, opcode, at)
                stack.append(_OTHER)
            elif name in _LONG_INTEGERS:  # Only those beyond 64 bits can be made to collide.
                stack.append(_OTHER if argument.bit_length() > 63 else _SCALAR)
            elif name == "FRAME":
                if (frame_end := file.tell() + argument) > len(data):
                    raise pickle.UnpicklingError("it is cut off")
                progress("Checking", at / len(data))
            elif name in _FETCHES or name in _STORES:
                _refuse(at, "uses the memo out of order")
            elif name not in ("PROTO", "STOP"):
                _refuse(at, f"is {name}, and a snapshot holds only plain data. Nothing was run")
    except ValueError as error:
        is_cut_off = file.tell() >= len(data)
        raise pickle.UnpicklingError("it is cut off" if is_cut_off else str(error)) from None


def _refuse(at: int, problem: str) -> NoReturn:
    raise pickle.UnpicklingError(f"byte {at} {problem}")


def _pop_operands(stack: bytearray, opcode: pickletools.OpcodeInfo, at: int) -> None:
    """Take what an opcode that builds a container consumes, and check any keys among that."""
    if pickletools.markobject in opcode.stack_before:
        mark = stack.rfind(_MARK)
        # The mark and the slice above it are two of the operands.
        lowest, first_key = mark - (len(opcode.stack_before) - 2), mark + 1
    else:
        lowest, first_key = len(stack) - len(opcode.stack_before), len(stack) - 2
    if lowest < 0:
        _refuse(at, "takes more than the stack holds")
    if opcode.name in _PAIRING and (keys := stack[first_key::2]).count(_SCALAR) < len(keys):
        _refuse(at, "makes a key that is not a plain value")
    del stack[lowest:]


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
