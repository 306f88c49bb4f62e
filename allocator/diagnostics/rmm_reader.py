"""Reads an RMM log, also one that went through a spreadsheet. `docs/formats.md` has the rules."""

import csv
from array import array
from collections.abc import Callable, Iterator
from itertools import chain, islice

import numpy as np

from allocator.core.events import EVENT, Action, Events
from allocator.core.frames import Stack
from allocator.diagnostics import rmm_cells as cells
from allocator.diagnostics.csv_lines import Lines
from allocator.diagnostics.files import BadInput, Progress, Source, quote
from allocator.diagnostics.rmm_writer import HEADER, SITE_COLUMN
from allocator.diagnostics.trace import MOST_EVENTS, MOST_LIVE, Contradiction, Trace, pair

_NEEDED = ("action", "pointer", "size")
_SITE = cells.word(SITE_COLUMN)
_KNOWN = (*_NEEDED, "time", "stream", _SITE)
_TITLE_LINES = 100
_BATCH = 1 << 14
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
            cut, (requests, orphans) = parser.lines[-1], pair(events[:-1])
    except Contradiction as error:
        raise BadInput(
            f"line {parser.lines[error.event]}: {error}. Rows may be missing, repeated or out of "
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
    def __init__(self, headings: list[str], delimiter: str, header_line: int) -> None:
        self.stacks: list[Stack] = [()]
        self.lines = array("I")
        """Where each event is."""
        self._headings = headings
        self._width = max(i for i, heading in enumerate(headings) if heading) + 1
        self._column = {name: headings.index(name) for name in _KNOWN if name in headings}
        self._delimiter = delimiter
        self._header_line = header_line
        self._sizes = cells.Sizes(delimiter)
        self._actions: dict[str, int] = {}
        self._streams: dict[str, int] = {}
        self._sites = {"": 0}
        self._batches: list[Events] = [np.zeros(0, EVENT)]

    @property
    def ends_in_a_number(self) -> bool:
        return self._headings[self._width - 1] in ("pointer", "size")

    def events(self) -> Events:
        events, self._batches = np.concatenate(self._batches), []
        time = events["time"]
        if (time == cells.NO_TIME).any():
            time[:] = 0
        time[1:] += np.cumsum(np.diff(time) < -_DAY // 2) * _DAY  # past midnight
        return events

    def parse(self, lines: Iterator[str], text: Lines) -> int:
        """Read every row, and return the number of a line that was cut off, or 0."""
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        found: list[int] = []
        times: list[str] = []
        at_time = self._column.get("time", self._column["action"])
        line = self._header_line
        try:
            for row in reader:
                line, previous = self._header_line + reader.line_num, line
                try:
                    event = self._event(row, text.unterminated)
                    if line > previous + 1 and any("\n" in row[i] for i in self._column.values()):
                        raise ValueError("a quote is not closed")
                except (ValueError, IndexError) as error:
                    if text.unterminated and line == previous + 1:
                        return line
                    raise BadInput(f"line {previous + 1}: {error}") from None
                if event:
                    found += event
                    times.append(row[at_time])
                    self.lines.append(line)
                    if len(times) == _BATCH:
                        self._flush(found, times)
        except csv.Error as error:
            raise BadInput(f"line {line + 1}: a quote may not be closed ({error})") from None
        finally:
            self._flush(found, times)
        return 0

    def _flush(self, found: list[int], times: list[str]) -> None:
        batch = np.zeros(len(times), EVENT)
        columns = np.array(found, np.uint64).reshape(-1, 5).T
        for name, column in zip(_FIELDS, columns, strict=True):
            batch[name] = column
        batch["time"] = cells.times(times)
        self._batches.append(batch)
        found.clear()
        times.clear()

    def _event(self, row: list[str], may_be_cut: bool) -> tuple[int, ...] | None:
        """The row's `_FIELDS`, or None if it holds no event."""
        column = self._column
        if len(row) != self._width or (action := self._actions.get(row[column["action"]])) is None:
            if not "".join(row).strip() or self._is_header(row):
                return None
            if len(row) < self._width or "".join(row[self._width :]).strip():
                raise ValueError(f"it has {len(row)} cells, but the header has {self._width}")
            action = self._actions[row[column["action"]]] = cells.action(row[column["action"]])

        cell = row[column["size"]]
        if cell.isdigit() and cell.isascii() and len(cell) < 13:
            size = int(cell)
        else:
            size = self._size(cell, action)
        cell = row[column["pointer"]]
        if action == _FAIL:
            address = 0
        elif cell.startswith("0x") and len(cell) <= 18 and cell.isalnum():
            try:
                address = int(cell, 16)
            except ValueError:
                address = cells.handle("Pointer", cell)
        else:
            address = cells.handle("Pointer", cell)
        if action != _FAIL and not (address and size):
            if not size and (action == _ALLOCATE or not address or row[column["size"]].strip()):
                return None  # An empty array takes no memory.
            if not address:
                raise ValueError(f"Pointer is {quote(cell)}, but the allocation did not fail")

        stream = site = 0
        if "stream" in column:
            cell = row[column["stream"]]
            stream = self._streams.get(cell) or self._stream(cell, may_be_cut)
        if _SITE in column and action != _FREE:
            cell = row[column[_SITE]]
            site = self._sites.get(cell) or self._site(cell)
        return action, address, size, stream, site

    def _is_header(self, row: list[str]) -> bool:
        return len(row) >= self._width and all(
            cells.word(row[i]) == name for name, i in self._column.items()
        )

    def _size(self, cell: str, action: int) -> int:
        if action == _FREE and not cell.strip():
            return 0
        size = self._sizes.read(cell)
        if size > MOST_LIVE and action != _FAIL:
            raise ValueError(f"Size is {quote(cell)}, which is over the limit of 16 TiB")
        return min(size, (1 << 63) - 1)

    def _stream(self, cell: str, may_be_cut: bool) -> int:
        if cell not in self._streams:
            is_prefix = may_be_cut and any(known.startswith(cell) for known in self._streams)
            if is_prefix and (cell != "0" or "0x0" in self._streams):  # RMM's default stream is 0.
                raise ValueError("Stream is cut short")
            self._streams[cell] = cells.handle("Stream", cell) & ((1 << 63) - 1)
        return self._streams[cell]

    def _site(self, cell: str) -> int:
        if not cell.strip():
            return 0
        self.stacks.append(cells.stack(cell))
        self._sites[cell] = len(self.stacks) - 1
        return self._sites[cell]


_FIELDS = ("action", "address", "size", "stream", "site")
_ALLOCATE, _FREE, _FAIL = int(Action.ALLOCATE), int(Action.FREE), int(Action.FAIL)
