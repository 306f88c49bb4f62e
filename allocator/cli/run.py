"""The `run` command."""

import atexit
import sys
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from allocator.cli.ending import Ending
from allocator.cli.options import outputs, with_settings
from allocator.cli.program import Program
from allocator.cli.terminal import plain_errors
from allocator.cli.termination import before_termination
from allocator.diagnostics.recorder import Recorder
from allocator.installation import install
from allocator.replay.player import Options
from allocator.runtime import preallocates_at_once, runtime_of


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
    debug: Annotated[
        bool, typer.Option("--debug", help="Catch overruns and uses after free, and fail for them.")
    ] = False,
    backend: Annotated[str, typer.Option(help="cuda, or host to run without a GPU.")] = "cuda",
) -> None:
    """Run an unmodified program under the allocator, and keep its exit status."""
    with plain_errors(ImportError, RuntimeError):
        script = None if is_module else command[0]
        trace, report, snapshot = outputs(script, trace=trace, report=report, snapshot=snapshot)
        program = Program(command[0], command[1:], is_module)
        # The program may choose its devices, or fork, before it uses CUDA.
        context = copy_context()
        context.run(preallocates_at_once.set, False)
        pool = context.run(install, backend=backend, overflow=overflow, debug=debug, **settings)
        ending = Ending(pool, program, report, snapshot)
        if trace or report or snapshot:
            looks = bool(report or snapshot)
            arguments = trace, max_events, call_sites or looks, ending.failed if looks else None
            make = partial(Recorder, *arguments, sites_in_file=call_sites)
            ending.recorder = runtime_of(pool).observe(make)
            before_termination(partial(ending.finish, is_terminated=True))
    # This then runs after the program's own threads and exit handlers.
    atexit.register(ending.finish)
    sys.exit(program.run())
