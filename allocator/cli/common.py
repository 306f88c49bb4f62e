"""The flags, messages and exit statuses that the commands share.

Every command but `demo` takes the allocator's settings as flags. They are passed on as text, so
that `Allocator` checks them, and the command line accepts exactly what Python does.

Messages and progress go to stderr, so that stdout holds only results and can be piped. Bad input
ends in one line and status 2, and never in a traceback. Names from a user's file reach the terminal
only through `printable`.

Nothing here takes a lock.
"""

import functools
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from rich.console import Console
from rich.progress import Progress as Bar

from allocator.cache.settings import Growth, Release
from allocator.diagnostics.files import Progress, quietly, writable
from allocator.support.sizes import parse_size

_SETTINGS = {
    "growth": f"How memory is taken from the driver: {' or '.join(get_args(Growth))}.",
    "limit": "A cap on reserved bytes, such as 512MiB, 2GB or 80%.",
    "release": f"When idle memory goes back: {', '.join(get_args(Release))}.",
    "chunk_size": "The least growth. 0 grows by exactly the request.",
    "small_chunk_size": "The least growth for small blocks.",
    "small_threshold": "Blocks up to this size are small.",
    "preallocate": "A first chunk for large blocks.",
    "small_preallocate": "A first chunk for small blocks.",
    "page_size": "The largest page in virtual growth.",
    "alignment": "What sizes and addresses are multiples of.",
    "padding": "Extra bytes after each block.",
}

FileArgument = Annotated[
    Path, typer.Argument(metavar="FILE", help="An RMM log or a PyTorch snapshot, plain or gzip.")
]
DeviceOption = Annotated[
    int | None,
    typer.Option(help="Which of a snapshot's devices. By default, the one that reserves most."),
]
DeviceMemoryOption = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="The size of the replay's device. By default 80GiB, or twice the peak if larger.",
    ),
]

OUT_OF_MEMORY, MISUSE, BAD_INPUT = 1, 1, 2
_PATIENCE, _PERIOD = 0.3, 0.1


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each allocator setting, and pass it those given as `settings`."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in _SETTINGS}
        command(settings={k: v for k, v in given.items() if v is not None}, **arguments)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=typer.Option(
                None,
                metavar="NAME" if name in ("growth", "release") else "SIZE",
                help=text,
                rich_help_panel="Allocator settings",
            ),
            annotation=str,
        )
        for name, text in _SETTINGS.items()
    ]
    wrapper.__signature__ = inspect.Signature(own + flags)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in own + flags}
    return wrapper


def device_bytes(text: str | None) -> int | None:
    size = None if text is None else parse_size("--device-memory", text)
    if size is None or (isinstance(size, int) and 0 < size <= 1 << 46):
        return size
    raise ValueError(f"--device-memory must be a size from 1 B to 64 TiB, got {text!r}")


def outputs(source: str | Path | None, **paths: Path | None) -> list[Path | None]:
    """Check, before any work, that each flag's file can be written and replaces no other."""
    checked, taken = [], {os.path.realpath(source): "the input"} if source else {}
    for name, path in paths.items():
        checked.append(path and writable(f"--{name}", path))
        if path and (other := taken.setdefault(os.path.realpath(path), f"--{name}")) != f"--{name}":
            raise ValueError(f"--{name} would overwrite {other}: {path}")
    return checked


def printable(text: str) -> str:
    """Escape control codes, which a name from a file must not send to a terminal."""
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
    """Yield a `Progress` that shows a bar only on a terminal, and once the work has proved long."""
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
