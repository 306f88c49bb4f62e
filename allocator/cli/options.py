"""Options that several commands share."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from allocator.cache.settings import Growth, Release
from allocator.diagnostics.files import writable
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

Input = Annotated[
    Path, typer.Argument(metavar="FILE", help="An RMM log or a PyTorch snapshot, plain or gzip.")
]
Device = Annotated[
    int | None,
    typer.Option(help="Which of a snapshot's devices. By default, the one that reserves most."),
]
DeviceMemory = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="The size of the replay's device. By default 80GiB, or twice the peak if larger.",
    ),
]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each allocator setting, and those that are used as `settings`."""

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
