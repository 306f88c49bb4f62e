"""What `run` says and writes once its program has ended."""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import typer

from allocator.cache.stats import Stats
from allocator.cli.program import Program
from allocator.cli.terminal import MISUSE, plain_errors, progress_bar, say
from allocator.cupy_types import current_allocator
from allocator.debug.cache import findings_in
from allocator.debug.findings import MemoryMisuseError
from allocator.diagnostics.holders import find_holders
from allocator.diagnostics.recorder import Recorder
from allocator.diagnostics.snapshot import Snapshot
from allocator.integrations import torch
from allocator.pool import Allocator
from allocator.report.blame import shares
from allocator.report.case import from_snapshot
from allocator.report.diagnosis import diagnose
from allocator.report.page import write_report
from allocator.runtime import runtime_of
from allocator.support.sizes import format_size

_READ_AT_IMPORT = (
    "CUPY_ACCELERATORS",
    "CUPY_CUDA_ARRAY_INTERFACE_SYNC",
    "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM",
    "CUPY_ENABLE_UMP",
)
"""CuPy reads these as it is imported, which is before the program starts."""


class Ending:
    """A step that fails says why, and changes neither the others nor the exit status."""

    def __init__(
        self, pool: Allocator, program: Program, report: Path | None, saved: Path | None
    ) -> None:
        self.recorder: Recorder | None = None
        self._pool = pool
        self._runtime = runtime_of(pool)
        self._program = program
        self._report = report
        self._saved = saved
        self._at_failure: Snapshot | None = None
        self._process = os.getpid()
        self._environment = {name: os.environ.get(name) for name in _READ_AT_IMPORT}

    def failed(self, snapshot: Snapshot) -> None:
        self._at_failure = snapshot

    def finish(self, *, is_terminated: bool = False) -> None:
        if os.getpid() != self._process:
            return
        steps: list[Callable[[], None]] = [
            self._summarise,
            self._stop,
            partial(self._diagnose, is_terminated),
            self._save,
        ]
        for step in steps if is_terminated else [self._check, *steps]:
            with suppress(typer.Exit), plain_errors(RuntimeError):
                step()
        self._program.let_go()

    def _check(self) -> None:
        if not any(cache.guard for cache in self._runtime.open_caches()):
            return
        while True:  # Each device raises its own findings.
            try:
                self._pool.check()
                break
            except MemoryMisuseError as error:
                say(f"allocator: {error}")
        count = findings_in(self._runtime.open_caches())
        say(f"allocator: the debug mode made {count:,} finding{'s' * (count != 1)}")
        if count and not self._program.status:
            # Python has chosen its status by now. This changes it after files have been flushed.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(MISUSE), None)

    def _summarise(self) -> None:
        every = [cache.stats() for cache in self._runtime.open_caches()]
        used = [stats for stats in every if stats.allocs or stats.failures]
        for stats in used:
            say(_summary(stats))
        if not used:
            say("allocator: nothing was allocated")
        if current_allocator() is not self._pool:
            say("allocator: the program gave CuPy another allocator, whose memory is not counted")
        for name, value in self._environment.items():
            if os.environ.get(name) != value:
                say(f"allocator: the program set {name} too late for CuPy. Set it in the shell")
        if torch.is_on_its_own():
            say(
                "allocator: PyTorch used its own allocator, whose memory is not counted. Begin the "
                "program with allocator.install_torch() to cover its tensors"
            )

    def _stop(self) -> None:
        if self.recorder:
            self.recorder.stop()

    @cached_property
    def _snapshot(self) -> Snapshot:
        """At the last failure, or else now."""
        source = self.recorder if self.recorder and self.recorder._last else self._pool
        snapshot = self._at_failure or source.snapshot()
        error = getattr(sys, "last_value", None)
        if snapshot.holders or (self._at_failure and not isinstance(error, MemoryError)):
            return snapshot
        cache, others = self._runtime.cache(snapshot.device), self._program.variables
        return replace(snapshot, holders=find_holders(cache, error, others, is_last=True))

    def _save(self) -> None:
        if self._saved:
            self._snapshot.save(self._saved)

    def _diagnose(self, is_terminated: bool) -> None:
        if not (self._report or self._at_failure):
            return
        capacity = self._runtime.cache(self._snapshot.device).settings.capacity
        with progress_bar() as progress:
            case = from_snapshot(self._snapshot, {}, capacity, progress)
            case = replace(case, was_stopped=is_terminated)
            if self._at_failure and not isinstance(getattr(sys, "last_value", None), MemoryError):
                later = self._pool.stats(self._snapshot.device).allocs - self._snapshot.stats.allocs
                case = replace(case, was_caught=later > 0 or self._program.status == 0)
            if self._report:
                diagnosis = write_report(case, self._program.target, [], self._report)
            else:
                diagnosis = diagnose(case, shares(case.snapshot))
        say(str(diagnosis))
        if self._report:
            say(f"Wrote {self._report}")


def _summary(stats: Stats) -> str:
    failures = f", {stats.failures:,} out of memory" if stats.failures else ""
    on_host = f", and {format_size(size)} on the host" if (size := stats.peak_host_bytes) else ""
    return (
        f"allocator: device {stats.device}: peak {format_size(stats.peak_requested_bytes)} live "
        f"and {format_size(stats.peak_reserved_bytes)} reserved{on_host}; "
        f"{stats.allocs:,} allocations, {stats.driver_calls:,} driver calls{failures}"
    )
