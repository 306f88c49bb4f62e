"""The `replay` command."""

import json
from typing import Annotated, Any

import typer

from allocator.cli.options import Device, DeviceMemory, Input, device_bytes, with_settings
from allocator.cli.terminal import OUT_OF_MEMORY, plain_errors, progress_bar, say
from allocator.diagnostics.files import BadInput
from allocator.diagnostics.loading import load
from allocator.diagnostics.snapshot import Snapshot
from allocator.replay.player import Options, Player
from allocator.replay.policies import VARIANTS, smallest_limit
from allocator.support import tables
from allocator.support.sizes import format_size


@with_settings
def replay(
    file: Input,
    settings: Options,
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
    device: Device = None,
    device_memory: DeviceMemory = None,
) -> None:
    """Replay a trace without a GPU, under any settings."""
    notes: list[str] = []
    with plain_errors(), progress_bar() as progress:
        capacity = device_bytes(device_memory)
        trace = load(file, device, notes.append, progress)
        if isinstance(trace, Snapshot):
            snapshot, trace = trace, trace._trace(with_earlier=include_earlier)
            if not len(trace.events) and snapshot.stats.requested_bytes:
                raise BadInput(
                    f"{file}: it has no events. Record some, or pass --include-earlier to replay "
                    "its live blocks."
                )
            if older := snapshot._trace(with_earlier=True).allocations - trace.allocations:
                notes.append(
                    f"it starts in mid-run, and {older:,} older blocks are left out (see "
                    "--include-earlier)"
                )
        player = Player(trace, capacity, retry_failures, progress)
        result = _result(player, settings, min_limit)
        if compare:
            result["policies"] = [_result(player, {**settings, **p}, min_limit) for p in VARIANTS]
    for note in notes:
        say(f"warning: {file}: {note}")
    print(json.dumps(result | {"warnings": notes}, indent=2) if as_json else _as_text(result))
    if not result["finished"]:
        say(f"Memory ran out at event {result['failed_at']:,}. {result['error']}")
        raise typer.Exit(OUT_OF_MEMORY)


def _result(player: Player, options: Options, min_limit: bool) -> dict[str, Any]:
    policy = {name: options.get(name, default) for name, default in VARIANTS[0].items()}
    outcome = player.play(options, f"Replaying ({', '.join(policy.values())})")
    return {
        **policy,
        "limit": outcome.stats.limit_bytes,
        "events": len(player.trace.events),
        "recorded_failures": len(player.trace.failures),
        "finished": outcome.finished,
        "failed_at": None if outcome.failed_at is None else outcome.failed_at + 1,
        "error": outcome.message or None,
        "peak_live": outcome.stats.peak_requested_bytes,
        "peak_reserved": outcome.stats.peak_reserved_bytes,
        "driver_calls": outcome.stats.driver_calls,
        "device_waits": outcome.stats.device_waits,
        **({"min_limit": smallest_limit(player, options)} if min_limit else {}),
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
    if result["recorded_failures"]:
        facts["failures in the trace"] = f"{result['recorded_failures']:,}"
    shown = [[list(pair) for pair in (facts | _cells(result)).items()]]
    if rows := [_cells(each) for each in result.get("policies", ())]:
        shown.append([list(rows[0]), *(list(row.values()) for row in rows)])
    return tables.as_text(shown)
