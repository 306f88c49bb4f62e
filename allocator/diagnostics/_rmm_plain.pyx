# cython: boundscheck=False, wraparound=False
"""Takes the rows of an RMM log that need no judgement, which is nearly all of them."""

from libc.stdint cimport int64_t, uint32_t, uint64_t

from allocator.core._events cimport FAIL, Event

cdef extern from "Python.h":
    const char* PyUnicode_AsUTF8AndSize(object text, Py_ssize_t* size) except NULL

cdef enum:
    BATCH = 1 << 14


cdef uint64_t number(cell, int base, Py_ssize_t most_digits) except? 0:
    """0 unless the cell is plain digits, after "0x" in base 16."""
    cdef Py_ssize_t size, i, start = 2 if base == 16 else 0
    cdef const char* text = PyUnicode_AsUTF8AndSize(cell, &size)
    cdef uint64_t value = 0
    if not start < size <= start + most_digits or (
            start and (text[0] != c"0" or text[1] | 32 != c"x")):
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
    """-1 unless the cell is HH:MM:SS.ffffff."""
    cdef const char* radixes = b"::_6:_6:_::::::"  # ":" follows "9", so it stands for 10.
    cdef Py_ssize_t size, i
    cdef const char* text = PyUnicode_AsUTF8AndSize(cell, &size)
    cdef int64_t value = 0
    if size != 15 or text[2] != c":" or text[5] != c":" or text[8] not in b".,":
        return -1
    for i in range(size):
        if radixes[i] != c"_":
            if not c"0" <= text[i] < radixes[i]:
                return -1
            value = value * (radixes[i] - c"0") + text[i] - c"0"
    return value


cdef class PlainRows:
    """A row is plain if its numbers are, and its other cells are in the parser's dicts."""

    cdef readonly Py_ssize_t line  # The reader's last line before the row that was returned.
    cdef object parser
    cdef Event[BATCH] events
    cdef uint32_t[BATCH] lines

    def __init__(self, parser):
        self.parser = parser

    def odd_rows(self, reader):
        """Yield the rows that are not plain, and give the others to `parser.add` in order."""
        cdef dict column = self.parser.column, actions = self.parser.actions
        cdef dict streams = self.parser.streams, sites = self.parser.sites
        cdef Py_ssize_t width = self.parser.width, count = 0
        cdef Py_ssize_t at_action = column["action"], at_pointer = column["pointer"]
        cdef Py_ssize_t at_size = column["size"], at_time = column.get("time", -1)
        cdef Py_ssize_t at_stream = column.get("stream", -1), at_site = column.get("site", -1)
        cdef Event* event
        cdef list row
        for row in reader:
            plain = len(row) == width and reader.line_num == self.line + 1
            if plain:
                event = &self.events[count]
                action = actions.get(row[at_action], FAIL)
                stream = 0 if at_stream < 0 else streams.get(row[at_stream])
                site = 0 if at_site < 0 else sites.get(row[at_site])
                event.address = number(row[at_pointer], 16, 16)
                event.size = number(row[at_size], 10, 12)
                plain = (action != FAIL and stream is not None and site is not None
                         and event.address != 0 and event.size != 0)
            if plain:
                event.action, event.stream, event.site = action, stream, site
                event.time = 0 if at_time < 0 else microseconds(row[at_time])
                if event.time < 0:
                    event.time = self.parser.time_of(row)
                self.lines[count] = self.line + 1
                count += 1
            if count == BATCH or not plain:
                self.flush(count)
                count = 0
            if row and not plain:
                yield row
            self.line = reader.line_num
        self.flush(count)

    cdef flush(self, Py_ssize_t count):
        if count:
            self.parser.add((<char*>self.events)[:count * sizeof(Event)],
                            (<char*>self.lines)[:count * sizeof(uint32_t)])
