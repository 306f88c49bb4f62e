"""Reads the cells of an RMM log, in the spellings that people and spreadsheets give them.

A spreadsheet groups a number's digits, adds decimals to it or rounds it to scientific notation, and
changes the case of words. A cell is read only if it can have one meaning. Otherwise it raises a
ValueError that says what is wrong, to which `rmm_log` adds the line.

The compiled parser reads plain numbers itself, and calls these functions for everything else.

Nothing here takes a lock.
"""

import json
import re

from allocator.diagnostics.files import quote
from allocator.heap.events import Action
from allocator.support.call_sites import Frame, Stack

COLUMNS = ("action", "pointer", "size", "time", "stream", "callsitev1")
"""The headings that are read, as `word` gives them."""
NO_TIME = -1
_ACTIONS = {
    **dict.fromkeys(("allocate", "alloc", "malloc"), Action.ALLOCATE),
    **dict.fromkeys(("free", "deallocate", "dealloc"), Action.FREE),
    "allocatefailure": Action.FAIL,
}
_HEX = re.compile(r"(?:0x)?([0-9a-f]{1,16})", re.IGNORECASE)
_WHOLE = re.compile(r"\+?([0-9]+)(?:[.,](?:0{1,2}|0{4,}))?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([,. '\u2019\u00a0\u202f])(?:[0-9]{2,3}\1)*[0-9]{3}")
_SCIENTIFIC = re.compile(r"[0-9.,]+e[+-]?[0-9]+", re.IGNORECASE)
_TIME = re.compile(r"([0-9]{1,2}):([0-9]{2}):([0-9]{2})(?:[.,:]([0-9]{1,9}))?")


def word(cell: str) -> str:
    """Return a heading or an action without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", cell).lower()


def action(cell: str) -> int:
    if (found := _ACTIONS.get(word(cell))) is None:
        raise ValueError(f"Action is {quote(cell)}, not allocate, free or allocate failure")
    return int(found)


def handle(column: str, cell: str) -> int:
    """Return the address or the stream handle in a cell."""
    text = cell.strip()
    if text.lower() in ("(nil)", "nil", "null", "nullptr"):
        return 0
    if not (match := _HEX.fullmatch(text)):
        if (whole := _WHOLE.fullmatch(text)) and not whole[1].strip("0"):
            return 0
        raise ValueError(f"{column} is {quote(cell)}, not a hexadecimal number of 64 bits")
    return int(match[1], 16)


class Sizes:
    """A reader of one file's sizes. It refuses 800.000 until the file has shown what "." means."""

    def __init__(self, delimiter: str) -> None:
        self._separators = set(" '\u2019\u00a0\u202f" + ("," if delimiter == "," else ""))

    def read(self, cell: str) -> int:
        text = cell.strip()
        if len(text) < 30 and (match := _WHOLE.fullmatch(text)):
            return int(match[1])
        if len(text) < 30 and (match := _GROUPED.fullmatch(text)):
            if text.count(match[1]) > 1:
                self._separators.add(match[1])
            if match[1] in self._separators:
                return int(text.replace(match[1], ""))
            problem = f"in which {match[1]!r} may mark thousands or decimals"
        elif _SCIENTIFIC.fullmatch(text):
            problem = "which a spreadsheet may have rounded"
        else:
            problem = "not a whole number of bytes"
        raise ValueError(f"Size is {quote(cell)}, {problem}: write it in plain digits")


def stack(cell: str) -> Stack:
    try:
        filename, line, name = json.loads(cell)
    except (ValueError, TypeError, RecursionError):
        filename = line = name = None
    if not (isinstance(filename, str) and isinstance(line, int) and isinstance(name, str)):
        raise ValueError(f'the call site is {quote(cell)}, not ["file", line, "function"]')
    return (Frame(filename, line, name),)


def time(cell: str) -> int:
    """Return microseconds since midnight. Only a chart needs them, so a bad cell is NO_TIME."""
    if not (match := _TIME.search(cell)):
        return NO_TIME
    seconds = int(match[1]) * 3600 + int(match[2]) * 60 + int(match[3])
    return seconds * 10**6 + int((match[4] or "").ljust(6, "0")[:6])
