"""The `run` command, which runs an unmodified program under the allocator.

The program must behave as it does under `python`: the same `sys.argv`, `sys.path`, tracebacks and
exit status. Only a finding of the debug mode changes that status. CUDA is not started before the
program starts it, since the program may choose its devices or fork.

`UserProgram` runs the script, and keeps its globals alive so that a snapshot shows their arrays.
`ExitSteps` then prints a summary, and writes the trace, the report and the snapshot. It runs as an
exit handler, after the program's own threads and handlers.

A scheduler ends a job with SIGTERM, which runs no exit handler. So a run that records also runs
those steps on that signal, and then dies of it. A lock lets only one thread do that.
"""

import atexit
import ctypes
import os
import runpy
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from types import TracebackType
from typing import Annotated, Any

import typer

from allocator import installation
from allocator.cache.stats import Stats
from allocator.cli.common import MISUSE, outputs, plain_errors, progress_bar, say, with_settings
from allocator.cupy_types import current_allocator
from allocator.debug.cache import findings_in
from allocator.debug.findings import MemoryMisuseError
from allocator.diagnostics.holders import find_holders
from allocator.diagnostics.recorder import Recorder, start_recording
from allocator.diagnostics.records import counted
from allocator.diagnostics.snapshot import Snapshot
from allocator.integrations import torch
from allocator.pool import Allocator
from allocator.report.case import from_snapshot, shares
from allocator.report.diagnosis import diagnose
from allocator.report.page import write_report
from allocator.report.replay import ReplayOptions
from allocator.runtime import preallocates_at_once, runtime_of
from allocator.support.imports import when_imported
from allocator.support.sizes import format_size

_INTERRUPTED = 130
_READ_AT_IMPORT = (
    "CUPY_ACCELERATORS",
    "CUPY_CUDA_ARRAY_INTERFACE_SYNC",
    "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM",
    "CUPY_ENABLE_UMP",
)
"""CuPy reads these variables as it is imported, which is before the program starts."""
_GRACE = 1  # seconds


@with_settings
def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]...", help="What follows it is the program's own."),
    ],
    settings: ReplayOptions,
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
    idle_timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="Give back free memory that has gone unused for this long.",
            rich_help_panel="Allocator settings",
        ),
    ] = None,
    with_torch: Annotated[
        bool, typer.Option("--torch", help="Give the allocator to PyTorch too.")
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Catch overruns and uses after free, and fail for them.")
    ] = False,
    backend: Annotated[
        str | None, typer.Option(help="cuda, the default, or host to run without a GPU.")
    ] = None,
) -> None:
    """Run an unmodified program under the allocator, and keep its exit status."""
    with plain_errors(ImportError, RuntimeError):
        script = None if is_module else command[0]
        trace, report, snapshot = outputs(script, trace=trace, report=report, snapshot=snapshot)
        program = UserProgram(command[0], command[1:], is_module)
        # The program may choose its devices, or fork, before it uses CUDA.
        context = copy_context()
        context.run(preallocates_at_once.set, False)
        given = {"overflow": overflow, "idle_timeout": idle_timeout, "backend": backend, **settings}
        flags = {name: value for name, value in given.items() if value is not None}
        flags |= {"debug": True} if debug else {}
        pool = context.run(installation.install, **flags)
        ending = ExitSteps(pool, program, report, snapshot)
        if with_torch:
            _serve_torch(pool)
        else:
            installation.make_allocator = partial(_programs_own_allocator, ending, flags)
        if trace or report or snapshot:
            looks = bool(report or snapshot)
            arguments = trace, max_events, call_sites or looks, ending.failed if looks else None
            ending.record(partial(Recorder, *arguments, sites_in_file=call_sites))
            _before_termination(partial(ending.finish, is_terminated=True))
    # This then runs after the program's own threads and exit handlers.
    atexit.register(ending.finish)
    sys.exit(program.run())


def _programs_own_allocator(
    ending: "ExitSteps", flags: dict[str, Any], /, **options: Any
) -> Allocator:
    """Make the allocator for a program's `install`. If it comes first, the command follows it."""
    if not ending.can_follow:
        return Allocator(**options)
    ending.follow(pool := Allocator(**options | flags))
    return pool


def _serve_torch(pool: Allocator) -> None:
    """Give PyTorch the allocator as the program imports it, after any variables that it sets."""
    if not find_spec("torch"):
        raise ImportError("--torch needs PyTorch, which is not installed")
    installation.shared_pool(
        pool, "PyTorch"
    )  # This refuses the host backend before the program starts.
    when_imported("torch", lambda _: torch.install_torch(pool))


class UserProgram:
    """A script or a module, with its arguments."""

    def __init__(self, target: str, arguments: list[str], is_module: bool) -> None:
        self.target = target
        self._arguments = arguments
        self._is_module = is_module
        self.status: int | str | None = None
        self.variables: dict[str, object] = {}
        """The program's globals. They stay alive, so that a snapshot shows their arrays."""
        self._error: BaseException | None = None
        folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
        sys.path[:1] = [folder] + [path for path in sys.path[:1] if _is_library(path)]
        if not is_module:
            os.stat(target)
        elif not target or target.startswith(".") or not find_spec(target.partition(".")[0]):
            raise ValueError(f"there is no module named {target!r}")

    def run(self) -> int | str | None:
        """Run the program, and return its exit status."""
        sys.argv = [self.target, *self._arguments]
        try:
            if self._is_module:
                self.variables = runpy.run_module(self.target, run_name="__main__", alter_sys=True)
            else:
                self.variables = runpy.run_path(self.target, run_name="__main__")
            self.status = 0
        except BaseException as error:
            self._error = error.with_traceback(_its_own(error.__traceback__))
            self.variables = error.__traceback__.tb_frame.f_globals if error.__traceback__ else {}
            if isinstance(error, SystemExit):
                self.status = error.code or 0
            else:
                self.status = _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
                sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
                sys.excepthook(type(error), error, error.__traceback__)
        return self.status

    def let_go(self) -> None:
        """Drop the globals. Left to the collector, a file that is open could lose its buffer."""
        self.variables, self._error = {}, None
        sys.last_value = sys.last_traceback = None


def _is_library(path: str) -> bool:
    """Say whether the first entry of `sys.path` is a library's, and not the command's own folder.

    Python puts the command's own folder first on the path, unless told not to.
    """
    return os.path.abspath(path) not in (os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0])))


def _its_own(traceback: TracebackType | None) -> TracebackType | None:
    """Return a traceback without the frames that started the program."""
    while traceback and traceback.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        traceback = traceback.tb_next
    return traceback


class ExitSteps:
    """What `run` says and writes once its program has ended.

    A step that fails says why, and changes neither the other steps nor the exit status.
    """

    def __init__(
        self, pool: Allocator, program: UserProgram, report: Path | None, saved: Path | None
    ) -> None:
        self.recorder: Recorder | None = None
        self._make_recorder: Callable[..., Recorder] | None = None
        self._pool = pool
        self._runtime = runtime_of(pool)
        self._program = program
        self._report = report
        self._saved = saved
        self._at_failure: Snapshot | None = None
        self._process = os.getpid()
        self._environment = {name: os.environ.get(name) for name in _READ_AT_IMPORT}

    @property
    def can_follow(self) -> bool:
        """Whether this is the command's own process, and its allocator is still unused."""
        every = (cache.stats() for cache in self._runtime.open_caches())
        return os.getpid() == self._process and not any(s.allocs or s.failures for s in every)

    def record(self, make_recorder: Callable[..., Recorder]) -> None:
        self._make_recorder = make_recorder
        self.recorder = start_recording(self._runtime, make_recorder)

    def follow(self, pool: Allocator) -> None:
        """Report on another allocator from now on."""
        self._stop()
        self._pool, self._runtime = pool, runtime_of(pool)
        if self._make_recorder:
            self.record(self._make_recorder)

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
        if not is_terminated:
            steps.insert(0, self._check)
        for step in steps:
            with suppress(typer.Exit), plain_errors(RuntimeError):
                step()
        self._program.let_go()

    def _check(self) -> None:
        """Report the debug mode's findings, and fail a program that has any."""
        if not any(cache.guard for cache in self._runtime.open_caches()):
            return
        while True:  # Each device raises its own findings.
            try:
                self._pool.check()
                break
            except MemoryMisuseError as error:
                say(f"allocator: {error}")
        count = findings_in(self._runtime.open_caches())
        say(f"allocator: the debug mode made {counted(count, 'finding')}")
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
            say(
                "allocator: the program gave CuPy another allocator, whose memory is not counted. "
                "Remove that call to have it counted"
            )
        for name, value in self._environment.items():
            if os.environ.get(name) != value:
                say(f"allocator: the program set {name} too late for CuPy. Set it in the shell")
        if torch.is_on_its_own():
            say(
                "allocator: PyTorch used its own allocator, whose memory is not counted. Add "
                "--torch to put its tensors on this one"
            )

    def _stop(self) -> None:
        if self.recorder:
            self.recorder.stop()

    @cached_property
    def _snapshot(self) -> Snapshot:
        """The memory at the last failure, or else now."""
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


def _before_termination(finish: Callable[[], object]) -> None:
    """Call `finish` on SIGTERM, and then die of that signal.

    A handler of the program's own replaces this one. A second SIGTERM ends the job at once.
    """
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return
    once, (woken, wake) = threading.Lock(), os.pipe()

    def terminate(*_: object) -> None:
        ctypes.CDLL(None).signal(signal.SIGTERM, None)  # Python's function is the main thread's.
        with once:
            try:
                finish()
                with suppress(OSError, ValueError):
                    sys.stdout.flush()
            finally:
                os.kill(os.getpid(), signal.SIGTERM)

    def watch() -> None:
        """Terminate from this thread, as the main one runs no handler while it waits for a GPU."""
        while os.read(woken, 1)[0] != signal.SIGTERM or not is_ours():
            pass
        time.sleep(_GRACE)
        terminate()

    def is_ours() -> bool:
        return signal.getsignal(signal.SIGTERM) is terminate

    def in_child() -> None:
        if (other := signal.set_wakeup_fd(-1)) != wake:
            signal.set_wakeup_fd(other)
        if is_ours():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    os.set_blocking(wake, False)
    signal.signal(signal.SIGTERM, terminate)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=in_child)
    threading.Thread(target=watch, name="allocator.run", daemon=True).start()
