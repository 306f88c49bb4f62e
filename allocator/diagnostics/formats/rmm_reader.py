"""Reads an RMM log, also one that went through a spreadsheet. `docs/formats.md` has the rules."""

import csv
import io
import json
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from allocator.diagnostics.files import BadInput, Progress, Source, Warn
from allocator.diagnostics.formats import rmm_cells as cells
from allocator.diagnostics.formats._rmm_parser import Parser
from allocator.diagnostics.formats.rmm_writer import HEADER
from allocator.diagnostics.trace import MOST_EVENTS, Contradiction, Trace, pair
from allocator.heap.events import EVENT
from allocator.support.sizes import MiB

_NEEDED = cells.COLUMNS[:3]
_TITLE_LINES = 100
_LONGEST_LINE = 1 << 16
_DAY = 86400 * 10**6


def read_log(source: Source, warn: Warn, progress: Progress) -> Trace:
    text = _Text(source, progress)
    lines = chain.from_iterable(text.batches())
    headings, delimiter, header = _find_header(lines)
    parser, cut = Parser(headings, delimiter), 0
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        parser.parse(reader, text)
    except csv.Error as error:
        problem = f"a quote may not be closed ({error})"
        raise BadInput(f"line {header + parser.line}: {problem}") from None
    except BadInput:
        raise
    except ValueError as error:
        cut = header + parser.line
        if not text.unterminated or reader.line_num != parser.line:
            raise BadInput(f"line {cut}: {error}") from None
    events, starts = np.frombuffer(parser.events, EVENT), np.frombuffer(parser.lines, np.uint32)
    time = events["time"]
    if (time == cells.NO_TIME).any():
        time[:] = 0
    time[1:] += np.cumsum(np.diff(time) < -_DAY // 2) * _DAY  # The clock wraps at midnight.
    try:
        try:
            requests, orphans = pair(events)
        except Contradiction as error:
            if cut or not text.unterminated or error.event < len(events) - 1:
                raise
            cut, (requests, orphans) = header + int(starts[-1]), pair(events[:-1])
    except Contradiction as error:
        raise BadInput(
            f"line {header + int(starts[error.event])}: {error}. Rows may be missing, repeated or "
            "out of order, or be from several runs."
        ) from None
    if cut:
        warn(f"line {cut} was cut off, and is left out")
    elif source.truncated:
        warn("the gzip data was cut off, so later events may be missing")
    elif text.unterminated and headings[-1] in ("pointer", "size"):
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
            for name in () if missing else cells.COLUMNS:
                if headings.count(name) > 1:
                    raise BadInput(f"line {number}: there are two {name.title()} columns")
            if not missing:
                last = max(i for i, heading in enumerate(headings) if heading)
                return headings[: last + 1], delimiter, number
            if len(missing) == 1:
                nearest = nearest or f"line {number}: there is no {missing[0].title()} column"
    raise BadInput(
        nearest or f"line 1: it is not a snapshot, and does not start with a header like {HEADER}"
    )


class _Text:
    """A log's lines. A file past the limits is refused before any time goes into parsing it."""

    def __init__(self, source: Source, progress: Progress) -> None:
        self.unterminated = False
        """Whether the last line has been reached, and has no line ending."""
        self._source = source
        self._progress = progress
        self._count = 0
        for block in source.blocks():
            endings = block.count(b"\n") or block.count(b"\r")
            if not endings and len(block) > 4 * _LONGEST_LINE:
                raise _too_long(self._count + 1)
            self._count += endings
            if self._count > MOST_EVENTS:
                raise BadInput(f"it has more than the limit of {MOST_EVENTS:,} lines")

    def batches(self) -> Iterator[list[str]]:
        encoding, done = json.detect_encoding(self._source.head), 0
        file = io.TextIOWrapper(self._source.open(), encoding, errors="replace", newline="")
        while lines := file.readlines(MiB):
            if max(map(len, lines)) > _LONGEST_LINE:
                raise _too_long(done + 1 + [len(x) > _LONGEST_LINE for x in lines].index(True))
            last = None if lines[-1].endswith(("\n", "\r")) else lines.pop()
            yield lines
            done += len(lines)
            self._progress("ScanResult", done / (self._count + 1))
            if last is not None:
                self.unterminated = True
                yield [last.rstrip("\0\x1a\ufffd")]  # padding, DOS's end mark, or half a character


def _too_long(line: int) -> BadInput:
    return BadInput(f"line {line}: it is longer than the limit of {_LONGEST_LINE:,} characters")
