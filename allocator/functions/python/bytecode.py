"""Finds the instructions that fetch or store outer state, and what becomes of a fetched value.

The watch never reads the interpreter's value stack. It learns what an instruction touches from the
name in the bytecode, and whether the value only goes to a call or a subscript from the instructions
that follow. Whatever this analysis does not understand counts as a use of the whole value.
"""

import dis
import sys
from bisect import bisect_left
from functools import cached_property
from types import CodeType
from typing import NamedTuple

from allocator.functions.python._objects import MISSING
from allocator.functions.python._tracer import Site

_MOST_CACHED = 4096
_ACTIONS = {
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"), "global"),
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "store global"),
    **dict.fromkeys(("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"), "cell"),
    **dict.fromkeys(("STORE_DEREF", "DELETE_DEREF"), "store cell"),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"), "attribute"),
    **dict.fromkeys(("CALL", "CALL_KW", "CALL_METHOD"), "call"),
    **dict.fromkeys(("CALL_FUNCTION", "CALL_FUNCTION_KW"), "call"),
    "STORE_ATTR": "store attribute",
    "STORE_SUBSCR": "store item",
    "DELETE_ATTR": "delete attribute",
    "IMPORT_NAME": "import",
    "IS_OP": "is",
}
_FLAG_BITS = {
    "LOAD_GLOBAL": int(sys.version_info >= (3, 11)),
    "LOAD_ATTR": int(sys.version_info >= (3, 12)),
    "LOAD_SUPER_ATTR": 2,
}
"""How many low bits of these instructions' arguments are flags, and not part of a name's index."""
_GETS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_LOADS_ONE = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_CONST", "LOAD_SMALL_INT")
_ONLY_PUSHES = (
    *("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CLOSURE"),
    *("PUSH_NULL", "KW_NAMES", "NOP"),
)
_MAKES_ONE_VALUE = (
    *("BINARY_", "UNARY_", "BUILD_", "COMPARE_OP", "FORMAT_", "MAKE_FUNCTION"),
    "SET_FUNCTION_ATTRIBUTE",
)
_IN_PLACE = (("BINARY_OP", 13), ("BINARY_OP", 23), ("INPLACE_ADD", 0), ("INPLACE_SUBTRACT", 0))
_SHUFFLES = ("SWAP", "ROT_TWO", "ROT_THREE")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_LEAVES = ("RETURN", "RAISE", "RERAISE")
_COPIES_TWO = ([("COPY", 2), ("COPY", 2)], [("DUP_TOP_TWO", 0)])
_SUBSCRIPT = 26  # From Python 3.14 this argument of BINARY_OP takes the place of BINARY_SUBSCR.


class _Instruction(NamedTuple):
    """One instruction, with its prefixes folded into its argument."""

    offset: int
    name: str
    argument: int


class ValueUse(NamedTuple):
    """What the next instructions do with the value that a site pushes."""

    attributes: tuple[str, ...] = ()
    """The attributes taken from the value in turn. The other fields are about the last one."""
    call: Site | None = None
    """The call that takes it, as its callee or as a direct operand."""
    is_callee: bool = False
    last_operand_of: Site | None = None
    """The call whose last operand it is, or is in as the item of a tuple."""
    key: object = MISSING
    """The constant with which it is subscripted, or which is given to its `get`."""
    key_variable: str | None = None
    """The local variable that is used in that way."""
    then: "ValueUse | None" = None
    """What is done with that item."""
    adds_at: tuple[Site, ...] = ()
    """The store that ends its `+=` or `-=`, or the call of its `append`. The compiler may have
    copied that into each branch of the operand."""


class Bytecode:
    """The analysis of one code object. `dis.get_instructions` would take longer than most runs."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.sites: list[Site | None] = [None] * (len(raw := code.co_code) // 2)
        self._instructions: list[_Instruction] = []
        self._uses: dict[int, ValueUse] = {}
        prefix, first = 0, 0
        for offset in range(0, len(raw), 2):
            name, argument = dis.opname[raw[offset]], prefix | raw[offset + 1]
            if name == "EXTENDED_ARG":
                prefix = argument << 8
                continue
            if name not in ("CACHE", "PRECALL"):
                self._instructions.append(_Instruction(offset, name, argument))
            if name in _ACTIONS:
                # Before Python 3.12 the event comes for the first prefix, and not the instruction.
                place = first if sys.version_info < (3, 12) else offset
                self.sites[place // 2] = self.sites[offset // 2] = self._last_site()
            prefix, first = 0, offset + 2

    def use_of(self, site: Site) -> ValueUse:
        if site.index not in self._uses:
            self._uses[site.index] = self._find_use(site.index + 1)
        return self._uses[site.index]

    def stores_on_self(self, site: Site) -> bool:
        """Whether the site stores an attribute of the function's first parameter."""
        return (self._local_at(site.index - 1),) == self.code.co_varnames[:1]

    def ends_addition(self, site: Site) -> bool:
        """Whether the site stores the result of `+=` or `-=`, and so has just read its target."""
        operator, shuffle = self._instructions[site.index - 2], self._instructions[site.index - 1]
        return shuffle.name in _SHUFFLES and operator[1:] in _IN_PLACE

    def only_appends_to(self, variable: str) -> bool:
        """Whether every use of a local variable is a call of its `append`."""
        code = self.code
        if variable in code.co_cellvars or not {"locals", "vars"}.isdisjoint(code.co_names):
            return False
        uses = [n for n in range(len(self._instructions)) if variable in self._locals_at(n)]
        return bool(uses) and all(
            self._locals_at(n).index(variable) == len(self._locals_at(n)) - 1
            and self._local_at(n)
            and self._find_use(n + 1).attributes == ("append",)
            for n in uses
        )

    def local_before(self, site: Site) -> tuple[str | None, ValueUse]:
        """The variable that an "append to local" site works on, and its use."""
        return self._local_at(site.index - 1), self._find_use(site.index)

    def second_operand(self, site: Site) -> ValueUse:
        """For a callee whose first operand is a variable, the second, as a `ValueUse`'s key."""
        index = site.index + 1 + (self._instructions[site.index + 1].name == "PUSH_NULL")
        if not self._instructions[index].name.startswith("LOAD_FAST"):
            return ValueUse()
        index += len(self._locals_at(index)) == 1
        # The third operand must begin next, and must not take the second from the stack.
        call, above = self._instruction_that_takes_top(index + 1)
        is_operand = above == 1 and _ACTIONS.get(self._instructions[call].name) == "call"
        return self._key_at(index) if is_operand else ValueUse()

    def import_level(self, site: Site) -> int:
        level = self._constant_at(site.index - 2)
        return level if isinstance(level, int) else 0

    def is_in_try(self, offset: int) -> bool:
        """Whether an `except` or `finally` block would run if this instruction raised."""
        if sys.version_info < (3, 11):
            blocks = [each for each in self._instructions if each.name == "SETUP_FINALLY"]
            return any(0 < offset - each.offset <= 2 * each.argument for each in blocks)
        entries = vars(dis.Bytecode(self.code))["exception_entries"]
        while entry := next((each for each in entries if each.start <= offset < each.end), None):
            offset = entry.target
            handler = [each.name for each in self._instructions if each.offset >= offset][:2]
            if handler[0] == "PUSH_EXC_INFO" and handler[1] != "WITH_EXCEPT_START":
                return True
        return False

    def _last_site(self) -> Site | None:
        index = len(self._instructions) - 1
        action, name = _ACTIONS[self._instructions[index].name], None
        if action in ("cell", "store cell"):
            if (name := self._free_variable(self._instructions[index].argument)) is None:
                return None
        elif action == "is":
            if type(self._constant_at(index - 1)) is not bool:
                return None
        elif not action.endswith(("call", "item")):
            name = self._name_at(index)
        if name == "append" and action == "attribute" and self._local_at(index - 1):
            action = "append to local"
        return Site(self, index, action, name)

    def _name_at(self, index: int) -> str:
        _, name, argument = self._instructions[index]
        return self.code.co_names[argument >> _FLAG_BITS.get(name, 0)]

    def _constant_at(self, index: int) -> object:
        _, name, argument = self._instructions[index]
        if name == "LOAD_CONST":
            return self.code.co_consts[argument]
        return argument if name == "LOAD_SMALL_INT" else MISSING

    def _locals_at(self, index: int) -> list[str]:
        """The locals that an instruction loads or stores. From 3.13 it may have two, of 4 bits."""
        _, name, argument = self._instructions[index]
        numbers = divmod(argument, 16) if name.count("_FAST") == 2 else (argument,)
        names = self.code.co_varnames
        return [names[n] if n < len(names) else "" for n in numbers if "_FAST" in name]

    def _local_at(self, index: int) -> str | None:
        """The variable that the instruction leaves on top of the stack."""
        name = self._instructions[index].name
        is_load = "LOAD_FAST" in name and not name.endswith("CLEAR")
        return self._locals_at(index)[-1] if is_load else None

    def _key_at(self, index: int) -> ValueUse:
        return ValueUse(key=self._constant_at(index), key_variable=self._local_at(index))

    def _free_variable(self, number: int) -> str | None:
        """The variable's name, unless it is one of the function's own."""
        own = set(self.code.co_cellvars)
        if sys.version_info >= (3, 11):
            own.update(self.code.co_varnames)
        return self.code.co_freevars[number - len(own)] if number >= len(own) else None

    def _find_use(self, index: int) -> ValueUse:
        attributes = []
        while self._instructions[index].name in _GETS_ATTRIBUTE:
            attributes.append(self._name_at(index))
            index += 1
        if self._is_one_key(index):
            if attributes == ["get"] and self._is_call_with_key(index):
                return self._key_at(index)
            if (after := self._after_subscript(index + 1)) and not attributes:
                return self._key_at(index)._replace(then=self._find_use(after))
        use = self._final_use(tuple(attributes), *self._instruction_that_takes_top(index))
        if attributes == ["append"] or not (attributes or use.call):
            return use._replace(adds_at=self._addition_ends(index, bool(attributes)))
        return use

    def _addition_ends(self, start: int, is_append: bool) -> tuple[Site, ...]:
        """Follow the top of the stack through the code of an operand, whichever way it branches.

        That code leaves alone what lies below it, so only the depth matters.
        """
        ends, pending, seen = list[Site | None](), [(start, 0)], set[int]()
        while pending and None not in ends:
            index, above = pending.pop()
            if index in seen:
                continue
            seen.add(index)
            _, name, argument = instruction = self._instructions[index]
            if (name, argument) in _IN_PLACE and above == 1 and not is_append:
                ends.append(self._store_after(index))
            elif _ACTIONS.get(name) == "call" and _popped_by_call(instruction) > above:
                ends.append(self._site_at(index) if is_append and above >= argument else None)
            elif above < 0 or name.startswith(_LEAVES):
                ends.append(None)
            else:
                pending += [(after, above + effect) for after, effect in self._successors(index)]
        return () if None in ends else tuple(filter(None, ends))

    def _store_after(self, index: int) -> Site | None:
        while self._instructions[index := index + 1].name in _SHUFFLES:
            pass
        return self._site_at(index)

    def _successors(self, index: int) -> list[tuple[int, int]]:
        """Each instruction that can come next, with the change in the stack's depth on the way."""
        offset, name, _ = instruction = self._instructions[index]
        found = [] if name.startswith(_ALWAYS_JUMPS) else [(index + 1, _effect_of(instruction))]
        if dis.opmap[name] in _JUMPS:
            target = bisect_left(self._instructions, (self._targets[offset],))
            found.append((target, _effect_of(instruction, jump=True)))
        return found

    @cached_property
    def _targets(self) -> dict[int, int]:
        return {each.offset: each.argval for each in dis.get_instructions(self.code)}

    def _final_use(self, attributes: tuple[str, ...], index: int, above: int) -> ValueUse:
        """The instruction at the index takes the value, on which `above` others lie."""
        _, name, argument = self._instructions[index]
        if name == "BUILD_TUPLE" and (call := self._site_at(index + 1)) and call.action == "call":
            return ValueUse(attributes, last_operand_of=call)
        if _ACTIONS.get(name) != "call":
            return ValueUse(attributes)
        call, is_callee = self._site_at(index), above >= argument + name.endswith("_KW")
        return ValueUse(attributes, call, is_callee, None if above or is_callee else call)

    def _site_at(self, index: int) -> Site | None:
        return self.sites[self._instructions[index].offset // 2]

    def _is_one_key(self, index: int) -> bool:
        return self._instructions[index].name in _LOADS_ONE

    def _after_subscript(self, index: int) -> int | None:
        """If a subscript is here, the index after it. That of a `+=` first copies its operands."""
        found = [(each.name, each.argument) for each in self._instructions[index : index + 3]]
        skipped = next((len(each) for each in _COPIES_TWO if found[: len(each)] == each), 0)
        is_subscript = found[skipped:][:1] in ([("BINARY_SUBSCR", 0)], [("BINARY_OP", _SUBSCRIPT)])
        if is_subscript and skipped and not self._find_use(index + skipped + 1).adds_at:
            return None
        return index + skipped + 1 if is_subscript else None

    def _is_call_with_key(self, index: int) -> bool:
        """Whether a variable or constant is pushed here, with at most one more, for a call."""
        for count, (_, name, argument) in enumerate(self._instructions[index : index + 3]):
            if name not in _LOADS_ONE:
                return name in ("CALL", "CALL_METHOD") and argument == count > 0
        return False

    def _instruction_that_takes_top(self, start: int) -> tuple[int, int]:
        """Follow the top of the stack through straight-line code, by counting what lies on it.

        Returns the index at which that ends, and the count there.
        """
        above = 0
        for index in range(start, len(self._instructions)):
            _, name, _ = instruction = self._instructions[index]
            effect = _effect_of(instruction)
            if _ACTIONS.get(name) == "call":
                popped = _popped_by_call(instruction)
            elif name.startswith(_ONLY_PUSHES):
                popped = 0
            elif name in _GETS_ATTRIBUTE:
                popped = 1
            elif name.startswith(_MAKES_ONE_VALUE):
                popped = 1 - effect
            else:
                break
            if popped > above:
                break
            above += effect
        return index, above


def _popped_by_call(call: _Instruction) -> int:
    operands = call.argument + call.name.endswith("_KW")
    return operands + (1 if call.name.startswith("CALL_FUNCTION") else 2)


def _effect_of(instruction: _Instruction, *, jump: bool = False) -> int:
    if _ACTIONS.get(instruction.name) == "call":  # Python 3.11 counts part of that as PRECALL's.
        return 1 - _popped_by_call(instruction)
    opcode = dis.opmap[instruction.name]
    argument = instruction.argument if opcode >= dis.HAVE_ARGUMENT else None
    return dis.stack_effect(opcode, argument, jump=jump)


_analysed: dict[int, Bytecode] = {}
"""By the id of the code, since equal code objects may come from different files."""


def bytecode_of(code: CodeType) -> Bytecode:
    if (found := _analysed.get(id(code))) is None:
        if len(_analysed) >= _MOST_CACHED:
            _analysed.clear()
        found = _analysed[id(code)] = Bytecode(code)
    return found


def codes_in(code: CodeType) -> list[CodeType]:
    """The code, and that of every function which it can make."""
    inner = [each for each in code.co_consts if type(each) is CodeType]
    return [code, *(found for each in inner for found in codes_in(each))]
