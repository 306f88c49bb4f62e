# cython: boundscheck=False, wraparound=False
"""Checks that a pickle holds only plain data, and that loading it costs no more than its size.

Refusing globals keeps a pickle from running code. A few bytes can still ask for gigabytes, by a
length or a memo index, or for years of hashing, by nested tuples as keys.
"""

import pickletools

from libc.stdint cimport uint8_t, uint64_t

cdef enum:
    SCALAR = 0  # Cheap to hash
    OTHER
    MARK

cdef enum:
    LONG1 = 0x8a
    FRAME = 0x95

cdef enum Kind:
    REFUSED = 0
    PLAIN
    STORE
    FETCH

cdef struct Opcode:
    Kind kind
    int argument  # Its bytes, or one of pickletools' negative codes
    int pops  # besides everything from the last mark
    int pushes
    uint8_t pushed
    bint to_mark
    bint pairs

cdef Opcode[256] OPCODES
cdef int UP_TO_NEWLINE = pickletools.UP_TO_NEWLINE
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_SCALARS = """INT LONG FLOAT BININT BININT1 BININT2 BINFLOAT LONG1 NONE NEWTRUE NEWFALSE UNICODE
    BINUNICODE SHORT_BINUNICODE BINUNICODE8 BINBYTES SHORT_BINBYTES BINBYTES8""".split()
_OTHERS = """PROTO FRAME STOP MARK EMPTY_LIST LIST APPEND APPENDS EMPTY_TUPLE TUPLE TUPLE1 TUPLE2
    TUPLE3 EMPTY_DICT DICT SETITEM SETITEMS""".split()
_KINDS = {
    **dict.fromkeys(_SCALARS + _OTHERS, PLAIN),
    **dict.fromkeys(("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"), STORE),
    **dict.fromkeys(("GET", "BINGET", "LONG_BINGET"), FETCH),
}


cdef describe(info):
    cdef Opcode* opcode = &OPCODES[ord(info.code)]
    opcode.kind = _KINDS.get(info.name, REFUSED)
    opcode.argument = info.arg.n if info.arg else 0
    if opcode.argument in _LENGTH_BYTES:
        opcode.argument = UP_TO_NEWLINE - _LENGTH_BYTES[opcode.argument]
    opcode.to_mark = pickletools.markobject in info.stack_before
    opcode.pops = len(info.stack_before) - 2 * opcode.to_mark
    opcode.pushes = len(info.stack_after)
    opcode.pushed = SCALAR if info.name in _SCALARS else MARK if info.name == "MARK" else OTHER
    opcode.pairs = info.name in ("DICT", "SETITEM", "SETITEMS")


for _info in pickletools.opcodes:
    describe(_info)


cdef inline uint64_t little_endian(const uint8_t* data, Py_ssize_t count) noexcept:
    cdef uint64_t value = 0
    while count:
        count -= 1
        value = value << 8 | data[count]
    return value


cdef Py_ssize_t skip(bytes pickle, Py_ssize_t at, int argument) except -1:
    """Where the argument that starts at `at` ends."""
    cdef uint64_t length = argument
    if argument == UP_TO_NEWLINE:
        length = pickle.find(b"\n", at) + 1 - at
    elif argument < 0:
        at += UP_TO_NEWLINE - argument
        if at <= len(pickle):
            length = little_endian(<const uint8_t*>pickle + at - (UP_TO_NEWLINE - argument),
                                   UP_TO_NEWLINE - argument)
    if at > len(pickle) or length > <uint64_t>(len(pickle) - at):
        raise ValueError("it is cut off")
    return at + length


def check(bytes pickle not None):
    """Raise a ValueError that says why the pickle should not be loaded, if it should not."""
    cdef const uint8_t* data = pickle
    cdef bytearray stack = bytearray(), memo = bytearray()
    cdef const Opcode* opcode
    cdef Py_ssize_t at = 0, frame_end = 0, start, base, i
    cdef uint64_t slot
    cdef uint8_t pushed
    while at < len(pickle):
        opcode, start = &OPCODES[data[at]], at + 1
        if opcode.kind == REFUSED:
            info = pickletools.code2op.get(chr(data[at]))
            raise ValueError(f"byte {at} is {info.name if info else 'no opcode'}, and a snapshot "
                             "holds only plain data. Nothing in it was run")
        at = skip(pickle, start, opcode.argument)
        if data[start - 1] == c".":
            return
        if start <= frame_end and (at > frame_end or data[start - 1] == FRAME):
            raise ValueError(f"byte {start - 1} breaks out of its frame")
        if data[start - 1] == FRAME:
            frame_end = skip(pickle, start, UP_TO_NEWLINE - 8)
        pushed = opcode.pushed
        if data[start - 1] in (LONG1, c"L", c"I") and at - start > 9:
            pushed = OTHER  # Long integers can be made to collide.
        if opcode.kind != PLAIN:
            if opcode.argument == UP_TO_NEWLINE:
                slot = min(abs(int(pickle[start:at])), len(pickle))
            else:
                slot = little_endian(data + start, at - start) if at > start else len(memo)
            if opcode.kind == STORE and slot == <uint64_t>len(memo) and stack:
                memo.append(stack[len(stack) - 1])
                continue
            if opcode.kind == STORE or slot >= <uint64_t>len(memo):
                raise ValueError(f"byte {start - 1} uses the memo out of order")
            pushed = memo[slot]
        base = stack.rfind(MARK) if opcode.to_mark else len(stack)
        if base < opcode.pops:
            raise ValueError(f"byte {start - 1} takes more than the stack holds")
        if opcode.pairs:
            for i in range(base + 1 if opcode.to_mark else base - 2, len(stack), 2):
                if stack[i] != SCALAR:
                    raise ValueError(f"byte {start - 1} makes a key that is not a plain value")
        if opcode.pops or opcode.to_mark:
            del stack[base - opcode.pops:]
        if opcode.pushes:
            stack.append(pushed)
    raise ValueError("it is cut off")
