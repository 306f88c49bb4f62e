"""Tells from the Python stack whether a request is for an operation that writes its own output.

CuPy and PyTorch allocate in compiled code, which has no frame. So the instruction that each frame
is running is examined instead. These are known to be operations:

- An operator, such as `a + b`.
- A call of one of those libraries' functions or kernels, which is found through the globals.
- A call of any other attribute that is named like a method of their arrays, or like a ufunc.

Anything else may leave its array unwritten, as a renamed `empty` or a C++ extension can. Local
variables are never looked up, since before Python 3.13 that would keep their arrays alive.
"""

import dis
import inspect
import re
import sys
from bisect import bisect_right
from functools import lru_cache
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple

from allocator.cupy_types import KERNELS, ndarray
from allocator.support.call_sites import is_library_code, is_ours

_LIBRARIES = ("cupy", "cupyx", "torch")
_LEAVES_UNWRITTEN = re.compile(r"empty|alloc|resize|skip_init|^new$|^set_$|^__")
"""A pattern for the names of those libraries' functions and methods that are not operations."""
_OPERATOR = re.compile(r"(BINARY|INPLACE|UNARY|COMPARE)_(?!SUBSCR|SLICE)|STORE_(SUBSCR|SLICE)")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")


class _Action(NamedTuple):
    """What one instruction does, as far as that matters here."""

    is_operator: bool
    callee: tuple[str, ...]
    """For a call, the parts of the dotted name. The first is empty unless it is a global's."""


def is_in_operation() -> bool:
    """Say whether the program's innermost frame, or a library's under it, runs an operation."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        filename = frame.f_code.co_filename
        if not is_ours(filename) and _runs_operation(frame):
            return True
        if not is_library_code(filename):
            return False
        frame = frame.f_back
    return True  # The backward pass runs its operations on a thread with no frame of the program's.


def _runs_operation(frame: FrameType) -> bool:
    offsets, instructions = _instructions_of(frame.f_code)
    is_operator, callee = instructions[bisect_right(offsets, frame.f_lasti) - 1]
    if not callee:
        return is_operator
    value: object = frame.f_globals.get(callee[0])
    for name in callee[1:]:
        if not issubclass(type(value), ModuleType):
            return _is_name_of_operation(callee[-1])
        value = vars(value).get(name)
    return _is_library_function(value)


def _is_name_of_operation(name: str) -> bool:
    if (cupy := sys.modules.get("cupy")) and type(vars(cupy).get(name)) in KERNELS:
        return True
    tensor = getattr(sys.modules.get("torch"), "Tensor", ndarray)
    return (hasattr(ndarray, name) or hasattr(tensor, name)) and not _LEAVES_UNWRITTEN.search(name)


def _is_library_function(value: object) -> bool:
    if type(value) in KERNELS:
        return True
    if not (inspect.isroutine(value) and hasattr(value, "__name__")):
        return False
    library = str(getattr(value, "__module__", None)).partition(".")[0]
    return library in _LIBRARIES and not _LEAVES_UNWRITTEN.search(value.__name__)


@lru_cache(maxsize=4096)
def _instructions_of(code: CodeType) -> tuple[list[int], list[_Action]]:
    """Return the offsets of the instructions, and what each one does.

    A call begins at the same column as its callee, which is how the two are matched. Python 3.10
    records no columns, so there only the operators are known.
    """
    offsets, instructions = [], []
    names: dict[tuple[int, int], tuple[str, ...]] = {}
    for each in dis.get_instructions(code):
        callee: tuple[str, ...] = ()
        where = getattr(each, "positions", None)
        if where and where.col_offset is not None:
            start = where.lineno, where.col_offset
            if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                names[start] = (each.argval,)
            elif each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                names[start] = (*names.get(start, ("",)), each.argval)
            elif each.opname == "PRECALL":  # Python 3.11 makes some calls here already.
                callee = names.get(start, ())
            elif each.opname in _CALLS:
                callee = names.pop(start, ())
            elif each.opname.startswith("BINARY_"):  # An item of something has no name.
                names.pop(start, None)
        is_subscript = each.argrepr == "[]"  # From Python 3.14 that is a BINARY_OP.
        offsets.append(each.offset)
        instructions.append(
            _Action(bool(_OPERATOR.match(each.opname)) and not is_subscript, callee)
        )
    return offsets, instructions
