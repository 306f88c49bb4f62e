"""Opens the files that users give us within stated limits, and replaces files whole.

An input may be gzipped, may be a pipe, and may have been cut off when its job was killed.
`InputFile` hides those differences, and can be read more than once, so that a reader can refuse a
file that is too large before it holds any of it.

An output is checked by `writable` before the work begins, so that a long job does not end in a
mistyped path. `replacing` writes beside the target and then renames, so the target is always either
the old file or the whole new one.

Nothing here takes a lock.
"""

import gzip
import io
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

from allocator.support.sizes import GiB, MiB, format_size

MOST_BYTES = 2 * GiB

PathLike = str | os.PathLike[str]
Progress = Callable[[str, float], None]
"""A function that is told what is being done, and what share of it is finished."""
Warn = Callable[[str], object]

_FOREIGN = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"BZh": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}


class BadInput(ValueError):
    """A file cannot be read without guessing. The message says where and why."""


def quietly(task: str, done: float) -> None:
    """Show no progress."""


def quote(value: object) -> str:
    """Return a value from a file in a form that is short and safe for a message."""
    if isinstance(value, str):
        return repr(value if len(value) <= 60 else value[:60] + "...")
    plain = value is None or isinstance(value, float)
    small = isinstance(value, int) and value.bit_length() < 100
    return repr(value) if plain or small else f"a {type(value).__name__}"


class InputFile:
    """A file's bytes, decompressed, which can be read more than once."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.truncated = False
        """Whether the compressed stream stopped short."""
        file.seek(0)
        self._compressed = file.read(2) == b"\x1f\x8b"
        self.head = next(self.blocks(), b"")
        for magic, kind in _FOREIGN.items():
            if self.head.startswith(magic):
                raise BadInput(f"it is {kind}: give a CSV file or a pickle, plain or gzip")

    def open(self) -> IO[bytes]:
        """Return a reader from the start. Closing the reader leaves the file open."""
        self._file.seek(0)
        file = gzip.GzipFile(fileobj=self._file, mode="rb") if self._compressed else self._file
        return io.BufferedReader(_Tolerant(cast(io.BufferedIOBase, file), self), MiB)

    def blocks(self, most: int = MOST_BYTES) -> Iterator[bytes]:
        """Yield the bytes a piece at a time, and refuse a file that has more than `most`."""
        if self._file.seek(0, os.SEEK_END) > most:
            raise _too_large(most)
        file, total = self.open(), 0
        while block := file.read(MiB):
            total += len(block)
            if total > most:
                raise _too_large(most)
            yield block


class _Tolerant(io.RawIOBase):
    """A reader that ends where gzip data is cut off, so that all before the cut can be read."""

    def __init__(self, file: io.BufferedIOBase, source: InputFile) -> None:
        self._file, self._source = file, source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._file.readinto1(buffer)
        except EOFError:
            self._source.truncated = True
            return 0
        except (gzip.BadGzipFile, zlib.error) as error:
            raise BadInput(f"its gzip data is damaged ({error})") from None


def _too_large(most: int) -> BadInput:
    return BadInput(f"it holds more than the limit of {format_size(most)}")


@contextmanager
def opened(path: PathLike) -> Iterator[InputFile]:
    """Open a user's file. A `BadInput` that is raised in the `with` block gets the file's name."""
    try:
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(open(path, "rb"))
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                while file.tell() <= MOST_BYTES and file.write(pipe.read(MiB)):
                    pass
            yield InputFile(file)
    except BadInput as error:
        raise BadInput(f"{os.fspath(path)}: {error}") from None


def writable(name: str, path: object) -> Path:
    """Return an absolute path at which a file can be written later. Errors call it `name`."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a file's path, got {path!r}")
    target = Path(path).absolute()
    if target.is_dir():
        raise IsADirectoryError(f"{name} is a folder: {target}")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{name} is in a folder that does not exist: {target}")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise PermissionError(f"{name} cannot be written: {target}")
    return target


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """Write a file, leaving the old one as it was unless all of the new one is written."""
    target = writable("path", path)
    if target.exists() and not target.is_file():
        with open(target, "wb") as file:
            yield file
        return
    target = target.resolve()
    partial = target.with_name(f".{os.urandom(6).hex()}.part")
    try:
        with open(partial, "xb") as file:
            yield file
        partial.replace(target)
    finally:
        with suppress(FileNotFoundError):
            partial.unlink()


def packed_for(path: PathLike, data: bytes) -> bytes:
    """Return `data`, as a gzip member if the name asks for that. Members can follow one another."""
    return gzip.compress(data, compresslevel=1) if os.fspath(path).endswith(".gz") else data
