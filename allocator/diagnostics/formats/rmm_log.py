"""Writes and reads RMM's log, a CSV file with a row for each allocation, free and failure.

A log is often written by a job that gets killed, so each write leaves a whole file behind, gzipped
or not. The heap's compiled code formats the rows.

A log is often read after a trip through a spreadsheet, so the reader looks for the header below any
title rows, takes the delimiter from it, and finds the columns by name. `_rmm_parser` turns the rows
into events, with `rmm_cells` for unusual spellings. `docs/formats.md` has the rules.

The reader never guesses. It leaves out only a last line that was cut off and the frees of blocks
older than the log, each with a warning. Anything else that is wrong is refused, with its line.

A writer or a reader belongs to one thread at a time, and takes no lock.
"""

import csv
import io
import json
import time
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import IO

import numpy as np

from allocator.diagnostics.files import BadInput, InputFile, PathLike, Progress, Warn, packed_for
from allocator.diagnostics.formats import rmm_cells as cells
from allocator.diagnostics.formats._rmm_parser import Parser
from allocator.diagnostics.trace import MOST_EVENTS, Contradiction, RequestTrace, pair
from allocator.heap._heap import format_rows
from allocator.heap.events import EVENT, Events
from allocator.support.call_sites import Stack, blame
from allocator.support.sizes import MiB

HEADER = "Thread,Time,Action,Pointer,Size,Stream"
_SITE_COLUMN = "CallSite.v1"
_BATCH = 1 << 16

_NEEDED = cells.COLUMNS[:3]
_TITLE_LINES = 100
_LONGEST_LINE = 1 << 16
_DAY = 86400 * 10**6


class LogWriter:
    """The writer of one log. Each write leaves a whole file, in case the program is killed."""

    def __init__(self, file: IO[bytes], path: PathLike, stacks: Sequence[Stack] | None) -> None:
        """With `stacks`, which may grow, each row names its call site."""
        self.file = file
        self._path = path
        self._stacks = stacks
        self._endings: dict[int, bytes] = {}
        self._put((HEADER + ("\n" if stacks is None else f",{_SITE_COLUMN}\n")).encode())

    def write(self, events: Events) -> None:
        for start in range(0, len(events), _BATCH):
            batch = events[start : start + _BATCH].copy()
            if self._stacks is None:
                sites, batch["site"] = np.zeros(1, int), 0
            else:
                sites, batch["site"] = np.unique(batch["site"], return_inverse=True)
            endings = [self._ending(site) for site in sites.tolist()]
            starts = np.cumsum([0, *map(len, endings)], dtype=np.int64)
            offset = time.localtime().tm_gmtoff
            self._put(format_rows(batch.tobytes(), offset, b"".join(endings), starts))

    def _ending(self, site: int) -> bytes:
        """Return what follows the standard columns in a row from this call site."""
        if self._stacks is None:
            return b"\n"
        if site not in self._endings:
            # As JSON, a name can hold anything and a spreadsheet never takes it for a formula.
            frame = blame(self._stacks[site])
            cell = json.dumps(frame).replace('"', '""') if frame else ""
            self._endings[site] = f',"{cell}"\n'.encode() if cell else b",\n"
        return self._endings[site]

    def _put(self, rows: bytes) -> None:
        self.file.write(packed_for(self._path, rows))
        self.file.flush()


def read_log(source: InputFile, warn: Warn, progress: Progress) -> RequestTrace:
    """Read an RMM log as a trace, or raise `BadInput` with the line that is wrong."""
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
    return RequestTrace(requests, parser.stacks)


def _find_header(lines: Iterator[str]) -> tuple[list[str], str, int]:
    """Return the headings, the delimiter, and the number of the header's line."""
    nearest = None
    for number, line in enumerate(islice(lines, _TITLE_LINES), start=1):
        for delimiter in ",;\t|":
            plain = line.replace("\0", "")
            headings = [cells.word(x) for x in next(csv.reader([plain], delimiter=delimiter), [])]
            missing = [name for name in _NEEDED if name not in headings]
            if not missing:
                for name in cells.COLUMNS:
                    if headings.count(name) > 1:
                        raise BadInput(f"line {number}: there are two {name.title()} columns")
                last = max(i for i, heading in enumerate(headings) if heading)
                return headings[: last + 1], delimiter, number
            if len(missing) == 1:
                nearest = nearest or f"line {number}: there is no {missing[0].title()} column"
    raise BadInput(
        nearest or f"line 1: it is not a snapshot, and does not start with a header like {HEADER}"
    )


class _Text:
    """The lines of a log. A file past the limits is refused before any of it is parsed."""

    def __init__(self, source: InputFile, progress: Progress) -> None:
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
            self._progress("Reading", done / (self._count + 1))
            if last is not None:
                self.unterminated = True
                yield [last.rstrip("\0\x1a\ufffd")]  # padding, DOS's end mark, or half a character


def _too_long(line: int) -> BadInput:
    return BadInput(f"line {line}: it is longer than the limit of {_LONGEST_LINE:,} characters")
