"""Reads an RMM log, also one that went through a spreadsheet. `docs/formats.md` has the rules."""

import csv
from array import array
from collections.abc import Callable, Iterator
from itertools import chain, islice

import numpy as np

from allocator.core.events import EVENT, Action, Events
from allocator.core.frames import Stack
from allocator.core.sizes import LARGEST_SIZE
from allocator.diagnostics import rmm_cells as cells
from allocator.diagnostics._rmm_plain import PlainRows
from allocator.diagnostics.csv_lines import Lines
from allocator.diagnostics.files import BadInput, Progress, Source, quote
from allocator.diagnostics.rmm_writer import HEADER, SITE_COLUMN
from allocator.diagnostics.trace import MOST_EVENTS, MOST_LIVE, Contradiction, Trace, pair

_NEEDED = ("action", "pointer", "size")
_KNOWN = {name: name for name in (*_NEEDED, "time", "stream")} | {cells.word(SITE_COLUMN): "site"}
_TITLE_LINES = 100
_DAY = 86400 * 10**6

Warn = Callable[[str], object]


def read_log(source: Source, warn: Warn, progress: Progress) -> Trace:
    text = Lines(source, MOST_EVENTS, progress)
    lines = chain.from_iterable(text.batches())
    parser = _Parser(*_find_header(lines))
    cut = parser.parse(lines, text)
    events = parser.events()
    try:
        try:
            requests, orphans = pair(events)
        except Contradiction as error:
            if cut or not text.unterminated or error.event < len(events) - 1:
                raise
            cut, (requests, orphans) = parser.line_of(-1), pair(events[:-1])
    except Contradiction as error:
        raise BadInput(
            f"line {parser.line_of(error.event)}: {error}. Rows may be missing, repeated or out of "
            "order, or be from several runs."
        ) from None
    if cut:
        warn(f"line {cut} was cut off, and is left out")
    elif source.truncated:
        warn("the gzip data was cut off, so later events may be missing")
    elif text.unterminated and parser.ends_in_a_number:
        warn("the last line has no line ending, so its last number may be cut short")
    if len(orphans):
        warn(
            f"the log starts in mid-run: {len(orphans):,} of its frees have no allocation, and "
            "are left out"
        )
    return Trace(requests, parser.stacks)


def _find_header(lines: Iterator[str]) -> tuple[list[str], str, int]:
    """The headings, the delimiter, and the number of the line."""
    nearest = None
    for number, line in enumerate(islice(lines, _TITLE_LINES), start=1):
        for delimiter in ",;\t|":
            plain = line.replace("\0", "")
            headings = [cells.word(x) for x in next(csv.reader([plain], delimiter=delimiter), [])]
            missing = [name for name in _NEEDED if name not in headings]
            for name in () if missing else _KNOWN:
                if headings.count(name) > 1:
                    raise BadInput(f"line {number}: there are two {name.title()} columns")
            if not missing:
                return headings, delimiter, number
            if len(missing) == 1:
                nearest = nearest or f"line {number}: there is no {missing[0].title()} column"
    raise BadInput(
        nearest or f"line 1: it is not a snapshot, and does not start with a header like {HEADER}"
    )


class _Parser:
    """`PlainRows` reads its attributes, and hands over the events of ordinary rows."""

    def __init__(self, headings: list[str], delimiter: str, header_line: int) -> None:
        self.width = max(i for i, heading in enumerate(headings) if heading) + 1
        self.column = {
            name: headings.index(word) for word, name in _KNOWN.items() if word in headings
        }
        self.actions: dict[str, int] = {}
        self.streams: dict[str, int] = {}
        self.sites = {"": 0}
        self.stacks: list[Stack] = [()]
        self._headings = headings
        self._delimiter = delimiter
        self._header_line = header_line
        self._sizes = cells.Sizes(delimiter)
        self._events = bytearray()
        self._lines = array("I")
        """Where each event is, counting from the header."""

    @property
    def ends_in_a_number(self) -> bool:
        return self._headings[self.width - 1] in ("pointer", "size")

    def line_of(self, event: int) -> int:
        return self._header_line + self._lines[event]

    def events(self) -> Events:
        events = np.frombuffer(self._events, EVENT)
        time = events["time"]
        if (time == cells.NO_TIME).any():
            time[:] = 0
        time[1:] += np.cumsum(np.diff(time) < -_DAY // 2) * _DAY  # past midnight
        return events

    def add(self, events: bytes, lines: bytes) -> None:
        self._events += events
        self._lines.frombytes(lines)

    def time_of(self, row: list[str]) -> int:
        return cells.time(row[self.column["time"]]) if "time" in self.column else 0

    def parse(self, lines: Iterator[str], text: Lines) -> int:
        """Read every row, and return the number of a line that was cut off, or 0."""
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        plain = PlainRows(self)
        try:
            for row in plain.odd_rows(reader):
                one_line = reader.line_num == plain.line + 1
                try:
                    if event := self._event(row, text.unterminated):
                        if not one_line and any("\n" in row[i] for i in self.column.values()):
                            raise ValueError("a quote is not closed")
                        self._events += np.array(event, EVENT).tobytes()
                        self._lines.append(plain.line + 1)
                except ValueError as error:
                    line = self._header_line + plain.line + 1
                    if text.unterminated and one_line:
                        return line
                    raise BadInput(f"line {line}: {error}") from None
        except csv.Error as error:
            line = self._header_line + plain.line + 1
            raise BadInput(f"line {line}: a quote may not be closed ({error})") from None
        return 0

    def _event(self, row: list[str], may_be_cut: bool) -> tuple[int, ...] | None:
        """The row as an EVENT, or None if it holds none."""
        if not "".join(row).strip():
            return None
        if len(row) < self.width or "".join(row[self.width :]).strip():
            raise ValueError(f"it has {len(row)} cells, but the header has {self.width}")
        cell = {name: row[i] for name, i in self.column.items()}
        if cell["action"] not in self.actions:
            if all(cells.word(row[i]) == self._headings[i] for i in self.column.values()):
                return None
            self.actions[cell["action"]] = cells.action(cell["action"])
        action = self.actions[cell["action"]]
        unknown = action == Action.FREE and not cell["size"].strip()
        size = 0 if unknown else min(self._sizes.read(cell["size"]), LARGEST_SIZE)
        address = 0
        if action != Action.FAIL:
            address = cells.handle("Pointer", cell["pointer"])
            if not size and not (unknown and address):
                return None  # An empty array takes no memory.
            if not address:
                raise ValueError(f"Pointer is {quote(cell['pointer'])}, but the row did not fail")
            if size > MOST_LIVE:
                raise ValueError(f"Size is {quote(cell['size'])}, over the limit of 16 TiB")
        stream = self._stream(cell["stream"], may_be_cut) if "stream" in cell else 0
        return self.time_of(row), address, size, stream, 0, self._site(cell.get("site", "")), action

    def _stream(self, cell: str, may_be_cut: bool) -> int:
        if cell not in self.streams:
            is_prefix = may_be_cut and any(known.startswith(cell) for known in self.streams)
            if is_prefix and (cell != "0" or "0x0" in self.streams):  # RMM's default stream is 0.
                raise ValueError("Stream is cut short")
            self.streams[cell] = cells.handle("Stream", cell) & LARGEST_SIZE
        return self.streams[cell]

    def _site(self, cell: str) -> int:
        if cell not in self.sites:
            self.stacks.append(cells.stack(cell) if cell.strip() else ())
            self.sites[cell] = len(self.stacks) - 1
        return self.sites[cell]
