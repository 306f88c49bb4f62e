"""The lines of a text file, whatever Windows or a spreadsheet did to its encoding."""

import codecs
import io
from collections.abc import Iterator

from allocator.diagnostics.files import BadInput, Progress, Source

LONGEST_LINE = 1 << 16


class Lines:
    def __init__(self, source: Source, most: int, progress: Progress) -> None:
        """Refuses a file past the limits before any time goes into parsing it."""
        self.unterminated = False
        """Whether the file's last line has been reached, and has no line ending."""
        self._source = source
        self._progress = progress
        self._size = count = 0
        for block in source.blocks():
            self._size += len(block)
            endings = block.count(b"\n") or block.count(b"\r")
            if not endings and len(block) > 4 * LONGEST_LINE:
                raise _too_long(count + 1)
            count += endings
            if count > most:
                raise BadInput(f"it has more than the limit of {most:,} lines")

    def batches(self) -> Iterator[list[str]]:
        decoder = codecs.getincrementaldecoder(_encoding(self._source.head))("replace")
        rest, count, done = "", 0, 0
        for block in self._source.blocks():
            lines = io.StringIO(rest + decoder.decode(block), newline="").readlines()
            if max(map(len, lines), default=0) > LONGEST_LINE:
                raise _too_long(count + 1 + [len(x) > LONGEST_LINE for x in lines].index(True))
            rest = lines.pop() if lines else ""
            yield lines
            count, done = count + len(lines), done + len(block)
            self._progress("Reading", done / self._size)
        self.unterminated = not rest.endswith(("\n", "\r"))
        yield [rest.rstrip("\0\x1a")]


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for start, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if head[start:16:2] == bytes(8):
            return encoding
    return "utf-8-sig"


def _too_long(line: int) -> BadInput:
    return BadInput(f"line {line}: it is longer than the limit of {LONGEST_LINE:,} characters")
