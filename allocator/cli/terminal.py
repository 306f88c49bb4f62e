"""Messages and progress, which go to stderr so that stdout holds only results."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import typer
from rich.console import Console
from rich.progress import Progress as Bar

from allocator.diagnostics.files import Progress, quietly

OUT_OF_MEMORY, MISUSE, BAD_INPUT = 1, 1, 2
_PATIENCE, _PERIOD = 0.3, 0.1


def printable(text: str) -> str:
    """Names from a file must not reach a terminal as control codes."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)


@contextmanager
def plain_errors(*also: type[Exception]) -> Iterator[None]:
    """Turn bad input into a message and a status."""
    expected: tuple[type[Exception], ...] = (ValueError, OSError, MemoryError, *also)
    try:
        yield
    except expected as error:
        reason = str(error)
        if isinstance(error, OSError) and error.filename:
            reason = f"{error.filename}: {error.strerror}"
        say(f"error: {reason or 'this machine ran out of memory'}")
        raise typer.Exit(BAD_INPUT) from None


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """It shows only on a terminal, and once the work has proved long."""
    if not sys.stderr.isatty():
        yield quietly
        return
    # With no thread of its own, it works while the interpreter is exiting.
    bar = Bar(console=Console(stderr=True), transient=True, auto_refresh=False)
    task = bar.add_task("", total=1)
    due = time.monotonic() + _PATIENCE

    def show(description: str, done: float) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _PERIOD
            bar.start()
            bar.update(task, description=description, completed=min(done, 0.99), refresh=True)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
