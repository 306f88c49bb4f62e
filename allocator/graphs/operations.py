"""Tells from the Python stack whether a request is for an operation that writes its own output.

CuPy and PyTorch allocate in compiled code, which has no frame. So the instruction that each frame
is running is examined instead. These are known to be operations:

- An operator, such as `a + b`.
- A call of one of those libraries' functions or kernels, as a global or an attribute of a module.
- A call of a method of their arrays, such as `self.weight.sum()` or `x[:n].t().contiguous()`.

The callee is looked up again from the variable that it starts with, and none of the program's code
is run for that. Whatever is not found in this way may leave its array unwritten, as a renamed
`empty` or a C++ extension can.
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
from allocator.support.call_sites import is_library_code, is_ours, local_variables

_LIBRARIES = ("cupy", "cupyx", "torch")
_LEAVES_UNWRITTEN = re.compile(r"empty|alloc|resize|skip_init|^new$|^set_$|^__")
"""A pattern for the names of those libraries' functions and methods that are not operations."""
_OPERATOR = re.compile(r"(BINARY|INPLACE|UNARY|COMPARE)_|STORE_(SUBSCR|SLICE)")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_LOADS_OF_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")
_LOADS_OF_LOCALS = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_DEREF")
_RESULT, _ITEM = "()", "[]"
_MOST_CACHED = 4096


class _Expression(NamedTuple):
    """A variable and the steps from it. A step is an attribute's name, `_RESULT` or `_ITEM`."""

    variable: str
    is_global: bool
    steps: tuple[str, ...] = ()

    def then(self, step: str) -> "_Expression":
        return self._replace(steps=(*self.steps, step))


class _Action(NamedTuple):
    """What one instruction does, as far as that matters here."""

    is_operator: bool
    callee: _Expression | None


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
    offsets, actions = _actions_of(frame.f_code)
    is_operator, callee = actions[bisect_right(offsets, frame.f_lasti) - 1]
    return _is_operation(callee, frame) if callee else is_operator


def _is_operation(callee: _Expression, frame: FrameType) -> bool:
    # A function that is passed around or kept on an object does not count, since PyTorch holds an
    # extension's operators in that way, and labels them as its own.
    is_exported = callee.is_global
    if callee.is_global:
        value = frame.f_globals.get(callee.variable)
    elif callee.steps and not frame.f_trace:  # A traced frame would keep a copy of its variables.
        value = dict(local_variables(frame)).get(callee.variable)
    else:
        return False
    array_types = ndarray, getattr(sys.modules.get("torch"), "Tensor", ndarray)
    for index, step in enumerate(callee.steps):
        is_array = issubclass(type(value), array_types)
        if is_array or (step == _RESULT and is_exported and _is_library_function(value)):
            return _lead_to_a_method(callee.steps[index:], array_types)
        is_exported = issubclass(type(value), ModuleType)
        value = _stored_attribute(value, step)
    return is_exported and _is_library_function(value)


def _stored_attribute(owner: object, name: str) -> object:
    if type(owner) is ModuleType:  # This is the usual case, and `getattr_static` is slow.
        return vars(owner).get(name)
    return inspect.getattr_static(owner, name, None)


@lru_cache(maxsize=_MOST_CACHED)
def _lead_to_a_method(steps: tuple[str, ...], array_types: tuple[type, ...]) -> bool:
    """Say whether these steps from an array use only its own names, and end in an operation."""
    names = [step for step in steps if step not in (_RESULT, _ITEM)]
    return (
        steps[-1] in names
        and all(any(hasattr(kind, name) for kind in array_types) for name in names)
        and not _LEAVES_UNWRITTEN.search(steps[-1])
    )


def _is_library_function(value: object) -> bool:
    if type(value) in KERNELS:
        return True
    if not (inspect.isroutine(value) and hasattr(value, "__name__")):
        return False
    library = str(getattr(value, "__module__", None)).partition(".")[0]
    return library in _LIBRARIES and not _LEAVES_UNWRITTEN.search(value.__name__)


@lru_cache(maxsize=_MOST_CACHED)
def _actions_of(code: CodeType) -> tuple[list[int], list[_Action]]:
    """Return the offsets of the instructions, and what each one does.

    A call begins at the same column as its callee, which is how the two are matched. Python 3.10
    records no columns, so there only the operators are known.
    """
    offsets, actions = [], []
    expressions: dict[tuple[int, int], _Expression] = {}
    for each in dis.get_instructions(code):
        # From Python 3.14 a subscript is a BINARY_OP.
        operator = each.argrepr if each.opname == "BINARY_OP" else each.opname
        is_subscript = operator in ("BINARY_SUBSCR", "BINARY_SLICE", "[]")
        is_operator = bool(_OPERATOR.match(each.opname)) and not is_subscript
        callee = None
        where = getattr(each, "positions", None)
        if where and where.col_offset is not None:
            start = where.lineno, where.col_offset
            if each.opname in _LOADS_OF_GLOBALS + _LOADS_OF_LOCALS:
                expressions[start] = _Expression(each.argval, each.opname in _LOADS_OF_GLOBALS)
            elif so_far := expressions.get(start):
                if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    expressions[start] = so_far.then(each.argval)
                elif each.opname == "PRECALL":  # Python 3.11 makes some calls here already.
                    callee = so_far
                elif each.opname in _CALLS:
                    callee, expressions[start] = so_far, so_far.then(_RESULT)
                elif is_subscript:
                    expressions[start] = so_far.then(_ITEM)
                elif is_operator:
                    del expressions[start]
        offsets.append(each.offset)
        actions.append(_Action(is_operator, callee))
    return offsets, actions
