"""The `run` command."""

import atexit
import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from allocator.backends.cupy_types import current_allocator
from allocator.cli.options import outputs, with_settings
from allocator.cli.program import Program
from allocator.cli.terminal import plain_errors, progress_bar, say
from allocator.diagnostics.recorder import Recorder
from allocator.diagnostics.snapshot import Snapshot
from allocator.facade import Allocator
from allocator.integrations.cupy import install
from allocator.memory.stats import Stats
from allocator.replay.player import Options
from allocator.report.case import from_snapshot, from_trace
from allocator.report.page import write_report
from allocator.runtime import runtime_of
from allocator.support.sizes import format_size


@with_settings
def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]...", help="What follows it is the program's own."),
    ],
    settings: Options,
    is_module: Annotated[bool, typer.Option("-m", help="SCRIPT is a module's name.")] = False,
    trace: Annotated[Path | None, typer.Option(help="Stream every event to an RMM log.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML report.")] = None,
    snapshot: Annotated[Path | None, typer.Option(help="Save a snapshot.")] = None,
    call_sites: Annotated[
        bool, typer.Option("--call-sites", help="Put call sites in the trace too.")
    ] = False,
    max_events: Annotated[
        int, typer.Option(help="How many of the latest events the report and snapshot cover.")
    ] = 1_000_000,
    overflow: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Host memory to go on in when the device is full, such as 32GiB or 50%.",
            rich_help_panel="Allocator settings",
        ),
    ] = None,
    backend: Annotated[str, typer.Option(help="cuda, or host to run without a GPU.")] = "cuda",
) -> None:
    """Run an unmodified program under the allocator, and keep its exit status."""
    with plain_errors(ImportError, RuntimeError):
        script = None if is_module else command[0]
        trace, report, snapshot = outputs(script, trace=trace, report=report, snapshot=snapshot)
        program = Program(command[0], command[1:], is_module)
        pool = install(backend=backend, overflow=overflow, **settings)
        ending = _Ending(pool, program, report, snapshot)
        if trace or report or snapshot:
            looks = bool(report or snapshot)
            arguments = trace, max_events, call_sites or looks, ending.failed if looks else None
            make = partial(Recorder, *arguments, sites_in_file=call_sites)
            ending.recorder = runtime_of(pool).observe(make)
    # This then runs after the program's own threads and exit handlers.
    atexit.register(ending.finish)
    sys.exit(program.run())


class _Ending:
    """Writes the summary and the files once the program has ended."""

    def __init__(
        self, pool: Allocator, program: Program, report: Path | None, saved: Path | None
    ) -> None:
        self.recorder: Recorder | None = None
        self._pool = pool
        self._program = program
        self._report = report
        self._saved = saved
        self._at_failure: Snapshot | None = None
        self._process = os.getpid()

    def failed(self, snapshot: Snapshot) -> None:
        self._at_failure = snapshot

    def finish(self) -> None:
        """A step that fails says why, and changes neither the others nor the exit status."""
        if os.getpid() != self._process:
            return
        for step in (self._summarise, self._stop, self._save, self._write_report):
            with suppress(typer.Exit), plain_errors(RuntimeError):
                step()

    def _summarise(self) -> None:
        every = [cache.stats() for cache in runtime_of(self._pool).open_caches()]
        used = [stats for stats in every if stats.allocs or stats.failures]
        for stats in used:
            say(_summary(stats))
        if not used:
            say("allocator: nothing was allocated")
        if current_allocator() is not self._pool:
            say("allocator: the program gave CuPy another allocator, whose memory is not counted")

    def _stop(self) -> None:
        if self.recorder:
            self.recorder.stop()

    def _snapshot(self) -> Snapshot:
        if self.recorder and self.recorder._last:
            return self._at_failure or self.recorder.snapshot()
        return self._at_failure or self._pool.snapshot()

    def _save(self) -> None:
        if self._saved:
            self._snapshot().save(self._saved)

    def _write_report(self) -> None:
        if not self._report:
            return
        snapshot = self._snapshot()
        capacity = runtime_of(self._pool).cache(snapshot.device).settings.capacity
        with progress_bar() as progress:
            case = from_snapshot(snapshot, {}, capacity, progress)
            trace = case.player.trace
            emptied = 2 * snapshot.stats.requested_bytes < trace.peak_live
            if emptied and not (
                self._at_failure or snapshot.graphs or snapshot.stats.peak_host_bytes
            ):
                # Little is left to see at the end, so show the peak.
                case = from_trace(trace, {**case.options, "limit": 0}, capacity, progress)
            diagnosis = write_report(case, self._program.target, [], self._report)
        say(f"{diagnosis}\nWrote {self._report}")


def _summary(stats: Stats) -> str:
    failures = f", {stats.failures:,} out of memory" if stats.failures else ""
    on_host = f", and {format_size(size)} on the host" if (size := stats.peak_host_bytes) else ""
    return (
        f"allocator: device {stats.device}: peak {format_size(stats.peak_requested_bytes)} live "
        f"and {format_size(stats.peak_reserved_bytes)} reserved{on_host}; "
        f"{stats.allocs:,} allocations, {stats.driver_calls:,} driver calls{failures}"
    )
