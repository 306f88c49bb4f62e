"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

from allocator.cli.options import Device, DeviceMemory, Input, device_bytes, outputs, with_settings
from allocator.cli.terminal import plain_errors, printable, progress_bar, say
from allocator.diagnostics.loading import load
from allocator.diagnostics.snapshot import Snapshot
from allocator.replay.player import Options
from allocator.report.case import from_snapshot, from_trace
from allocator.report.page import write_report


@with_settings
def report(
    file: Input,
    settings: Options,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML page to write.")],
    device: Device = None,
    device_memory: DeviceMemory = None,
) -> None:
    """Write one page that says where the memory went, and what would help."""
    notes: list[str] = []
    with plain_errors(), progress_bar() as progress:
        outputs(file, output=output)
        capacity = device_bytes(device_memory)
        loaded = load(file, device, notes.append, progress)
        if isinstance(loaded, Snapshot):
            case = from_snapshot(loaded, settings, capacity, progress)
        else:
            case = from_trace(loaded, settings, capacity, progress)
        diagnosis = write_report(case, file.name, notes, output)
    for note in notes:
        say(f"warning: {file}: {note}")
    print(printable(f"{diagnosis}\nWrote {output}"))
