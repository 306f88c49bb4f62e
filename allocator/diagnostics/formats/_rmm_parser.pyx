# cython: boundscheck=False, wraparound=False
"""Parses the rows of an RMM log into events.

A log can have millions of rows, and parsing them in Python takes twice as long. This module reads
only cells that are spelled as RMM writes them, and hands any other spelling to `rmm_cells`.

A parser belongs to one thread, and takes no lock.
"""

from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from allocator.heap._heap cimport DEALLOCATE, FAIL, EventRecord

from allocator.diagnostics.files import quote
from allocator.diagnostics.formats import rmm_cells as cells
from allocator.diagnostics.trace import MOST_LIVE
from allocator.support.sizes import LARGEST_SIZE

cdef extern from "Python.h":
    const char* PyUnicode_AsUTF8AndSize(object text, Py_ssize_t* size) except NULL


cdef inline uint64_t plain_number(cell, int base, Py_ssize_t most_digits) except? 0:
    """0 unless the cell is only digits, after "0x" in base 16."""
    cdef Py_ssize_t size, i, start = 2 if base == 16 else 0
    cdef const char* text = PyUnicode_AsUTF8AndSize(cell, &size)
    cdef uint64_t value = 0
    if not start < size <= start + most_digits or (start and (text[0] != c"0" or text[1] != c"x")):
        return 0
    for i in range(start, size):
        if c"0" <= text[i] <= c"9":
            value = value * base + text[i] - c"0"
        elif start and c"a" <= text[i] | 32 <= c"f":
            value = value * base + (text[i] | 32) - c"a" + 10
        else:
            return 0
    return value


cdef int64_t microseconds(cell) except? -1:
    cdef const char* radixes = b"::_6:_6:_::::::"  # for HH:MM:SS.ffffff, where ":" follows "9"
    cdef Py_ssize_t size, i
    cdef const char* text = PyUnicode_AsUTF8AndSize(cell, &size)
    cdef int64_t value = 0
    if size != 15 or text[2] != c":" or text[5] != c":" or text[8] not in b".,":
        return cells.time(cell)
    for i in range(size):
        if radixes[i] != c"_":
            if not c"0" <= text[i] < radixes[i]:
                return cells.time(cell)
            value = value * (radixes[i] - c"0") + text[i] - c"0"
    return value


cdef inline append(bytearray buffer, const void* item, Py_ssize_t size):
    PyByteArray_Resize(buffer, len(buffer) + size)
    memcpy(PyByteArray_AS_STRING(buffer) + len(buffer) - size, item, size)


cdef class Parser:
    """Turns rows into `events`, and notes in `lines` where each began, counting from the header."""

    cdef readonly bytearray events, lines
    cdef readonly list stacks
    cdef readonly uint32_t line  # where the row that is being read begins
    cdef list headings, used
    cdef dict actions, streams, sites
    cdef object sizes
    cdef Py_ssize_t action, pointer, size, time, stream, site  # columns, or -1

    def __init__(self, list headings, str delimiter):
        """The last heading is not empty."""
        columns = [headings.index(name) if name in headings else -1 for name in cells.COLUMNS]
        self.action, self.pointer, self.size, self.time, self.stream, self.site = columns
        self.headings, self.used = headings, [column for column in columns if column >= 0]
        self.events, self.lines, self.stacks, self.line = bytearray(), bytearray(), [()], 1
        self.actions, self.streams, self.sites = {}, {}, {"": 0}
        self.sizes = cells.Sizes(delimiter)

    def parse(self, reader, text):
        """Read every row of a `csv.reader`. A ValueError says what is wrong at `line`."""
        cdef EventRecord event
        cdef uint32_t last
        for row in reader:
            last = reader.line_num
            if self.read(row, &event, text):
                if last != self.line and any(["\n" in row[column] for column in self.used]):
                    raise ValueError("a quote is not closed")
                append(self.events, &event, sizeof(EventRecord))
                append(self.lines, &self.line, sizeof(uint32_t))
            self.line = last + 1

    cdef bint read(self, list row, EventRecord* event, text) except -1:
        """False if the row holds no event."""
        cdef Py_ssize_t width = len(self.headings)
        action = self.actions.get(row[self.action]) if len(row) == width else None
        if action is None:
            if not "".join(row).strip():
                return False
            if len(row) < width or "".join(row[width:]).strip():
                raise ValueError(f"it has {len(row)} cells, but the header has {width}")
            if (action := self.actions.get(row[self.action])) is None:
                if all([cells.word(row[i]) == self.headings[i] for i in self.used]):
                    return False
                action = self.actions[row[self.action]] = cells.action(row[self.action])
        event.action, event.address, event.thread = action, 0, 0
        event.size = plain_number(row[self.size], 10, 12)
        cdef bint unknown = not event.size and action == DEALLOCATE and not row[self.size].strip()
        if not event.size and not unknown:
            event.size = min(self.sizes.read(row[self.size]), LARGEST_SIZE)
        if event.action != FAIL:
            event.address = plain_number(row[self.pointer], 16, 16)
            if not event.address:
                event.address = cells.handle("Pointer", row[self.pointer])
            if not event.size and not (unknown and event.address):
                return False  # An empty array takes no memory.
            if not event.address:
                raise ValueError(f"Pointer is {quote(row[self.pointer])}, but the row did not fail")
            if event.size >> 40 and event.size > MOST_LIVE:
                raise ValueError(f"Size is {quote(row[self.size])}, over the limit of 16 TiB")
        event.stream = 0 if self.stream < 0 else self.stream_in(row[self.stream], text)
        event.time = 0 if self.time < 0 else microseconds(row[self.time])
        event.site = 0 if self.site < 0 else self.site_in(row[self.site])
        return True

    cdef stream_in(self, cell, text):
        if (stream := self.streams.get(cell)) is None:
            is_prefix = text.unterminated and any([each.startswith(cell) for each in self.streams])
            if is_prefix and (cell != "0" or "0x0" in self.streams):  # RMM's default stream is 0.
                raise ValueError("Stream is cut short")
            stream = self.streams[cell] = cells.handle("Stream", cell) & LARGEST_SIZE
        return stream

    cdef site_in(self, cell):
        if cell not in self.sites:
            self.stacks.append(cells.stack(cell) if cell.strip() else ())
            self.sites[cell] = len(self.stacks) - 1
        return self.sites[cell]
