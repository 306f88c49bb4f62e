"""The commands `replay` and `report`, which read a trace or a snapshot and need no GPU.

`replay` prints what the requests would need under some settings, as a table or as JSON. Both are
made from one dict, so they cannot disagree. `report` writes a page, and prints its diagnosis.

A snapshot's events may begin after some of its blocks were allocated. `report` counts those blocks,
and `replay` does so only if asked, or to retry a recorded failure. Each says which it did, since
their peaks then differ.

Warnings are held until the progress bar has gone. Nothing here takes a lock.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from allocator.cli.common import (
    OUT_OF_MEMORY,
    DeviceMemoryOption,
    DeviceOption,
    FileArgument,
    device_bytes,
    outputs,
    plain_errors,
    printable,
    progress_bar,
    say,
    with_settings,
)
from allocator.diagnostics.files import BadInput, Warn
from allocator.diagnostics.loading import load
from allocator.diagnostics.snapshot import Snapshot
from allocator.diagnostics.trace import RequestTrace
from allocator.report.case import from_snapshot, from_trace
from allocator.report.page import write_report
from allocator.report.replay import VARIANTS, Player, ReplayOptions, smallest_limit
from allocator.support import tables
from allocator.support.sizes import format_size


@with_settings
def replay(
    file: FileArgument,
    settings: ReplayOptions,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    compare: Annotated[bool, typer.Option("--compare", help="Also try every policy.")] = False,
    min_limit: Annotated[
        bool, typer.Option("--min-limit", help="Find the smallest limit at which it finishes.")
    ] = False,
    retry_failures: Annotated[
        bool, typer.Option("--retry-failures", help="Also make the requests that failed.")
    ] = False,
    include_earlier: Annotated[
        bool,
        typer.Option("--include-earlier", help="Count a snapshot's blocks older than its events."),
    ] = False,
    device: DeviceOption = None,
    device_memory: DeviceMemoryOption = None,
) -> None:
    """Replay a trace without a GPU, under any settings."""
    notes: list[str] = []
    with plain_errors(), progress_bar() as progress:
        capacity = ceiling = device_bytes(device_memory)
        trace, counts = load(file, device, notes.append, progress), None
        if isinstance(trace, Snapshot):
            if retry_failures and not capacity:
                ceiling = trace._ceiling(with_limit=False)
                settings = {"limit": trace.stats.limit_bytes, **settings} if ceiling else settings
            # A failure is the same only beside the blocks that were live then.
            include_earlier |= ceiling != capacity
            trace, counts = _requests(file, trace, include_earlier, notes.append)
        if retry_failures and len(trace.failures) and not (ceiling or "limit" in settings):
            notes.append(
                "it does not say how much memory there was at its failure, so give --device-memory"
            )
        player = Player(trace, ceiling, retry_failures, progress)
        roomy = replace(player, device_memory=capacity) if min_limit else None
        result = _result(player, settings, roomy) | {"counts": counts}
        result["device_memory_is_recorded"] = ceiling != capacity
        if compare:
            result["policies"] = [_result(player, {**settings, **p}, roomy) for p in VARIANTS]
    for note in notes:
        say(f"warning: {file}: {note}")
    print(json.dumps(result | {"warnings": notes}, indent=2) if as_json else _as_text(result))
    if not result["finished"]:
        say(f"Memory ran out at event {result['failed_at']:,}. {result['error']}")
        raise typer.Exit(OUT_OF_MEMORY)


def _requests(
    file: Path, snapshot: Snapshot, with_earlier: bool, warn: Warn
) -> tuple[RequestTrace, str]:
    """Return the requests of a snapshot to replay, and a sentence on what they count."""
    traced, whole = snapshot._trace(with_earlier=False), snapshot._trace(with_earlier=True)
    if not with_earlier and not len(traced.events) and snapshot.stats.requested_bytes:
        raise BadInput(
            f"{file}: it has no events. Record some, or pass --include-earlier to replay its live "
            "blocks."
        )
    if not whole.earlier:
        return whole, "Every block was allocated during the events."
    if with_earlier:
        return whole, (
            f"This counts {whole.earlier:,} blocks that are older than the events, as report does. "
            f"Without --include-earlier, or a recorded failure to retry, the peak is "
            f"{format_size(traced.peak_live)} live."
        )
    warn(
        f"it starts in mid-run, and {whole.earlier:,} older blocks are left out (see "
        "--include-earlier)"
    )
    return traced, (
        "This counts only the blocks that were allocated during the events. With "
        f"--include-earlier, as in report, the peak is {format_size(whole.peak_live)} live."
    )


def _result(player: Player, options: ReplayOptions, roomy: Player | None) -> dict[str, Any]:
    """Replay under one policy. `roomy`, if given, is the player that finds the least limit."""
    policy = {name: options.get(name, default) for name, default in VARIANTS[0].items()}
    outcome = player.play(options, f"Replaying ({', '.join(policy.values())})")
    return {
        **policy,
        "limit": outcome.stats.limit_bytes,
        "device_memory": player.capacity,
        "events": len(player.trace.events),
        "recorded_failures": len(player.trace.failures),
        "retried_failures": player.retry_failures,
        "finished": outcome.finished,
        "failed_at": None if outcome.failed_at is None else outcome.failed_at + 1,
        "error": outcome.message or None,
        "peak_live": outcome.stats.peak_requested_bytes,
        "peak_reserved": outcome.stats.peak_reserved_bytes,
        "driver_calls": outcome.stats.driver_calls,
        "device_waits": outcome.stats.device_waits,
        **({"min_limit": smallest_limit(roomy, options)} if roomy else {}),
    }


def _cells(result: dict[str, Any]) -> dict[str, str]:
    live, reserved = result["peak_live"], result["peak_reserved"]
    cells = {
        "policy": f"{result['growth']}, {result['release']}",
        "finished": "yes" if result["finished"] else "no",
        "peak reserved": format_size(reserved),
        "reserved / live": f"{reserved / live:.3f}" if live else "-",
        "driver calls": f"{result['driver_calls']:,}",
    }
    if "min_limit" in result:
        limit = result["min_limit"]
        cells["smallest limit"] = "none" if limit is None else f"{limit} ({format_size(limit)})"
    return cells


def _as_text(result: dict[str, Any]) -> str:
    facts = {"events": f"{result['events']:,}", "peak live": format_size(result["peak_live"])}
    origin = "as recorded" if result["device_memory_is_recorded"] else "in the replay"
    facts[f"device memory, {origin}"] = format_size(result["device_memory"])
    if result["limit"]:
        facts["limit"] = format_size(result["limit"])
    if result["recorded_failures"]:
        skipped = "" if result["retried_failures"] else ", skipped without --retry-failures"
        facts["failures in the trace"] = f"{result['recorded_failures']:,}{skipped}"
    shown = [[list(pair) for pair in (facts | _cells(result)).items()]]
    if rows := [_cells(each) for each in result.get("policies", ())]:
        shown.append([list(rows[0]), *(list(row.values()) for row in rows)])
    return "\n".join(filter(None, [tables.as_text(shown), result["counts"]]))


@with_settings
def report(
    file: FileArgument,
    settings: ReplayOptions,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML page to write.")],
    device: DeviceOption = None,
    device_memory: DeviceMemoryOption = None,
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
