"""Replays a case under other settings, and says what that shows and what it cannot."""

from collections.abc import Iterator
from dataclasses import replace

from allocator.replay.player import Options, Outcome, Player
from allocator.replay.policies import VARIANTS, smallest_limit
from allocator.report.case import Case, Failure
from allocator.report.trends import Trend
from allocator.report.wording import counted
from allocator.support.sizes import MiB, format_size, round_up

WORTH_SAYING = 0.1
_LEAST_WASTE = 16 * MiB
_WORTH_TRYING = [each for each in VARIANTS if each["release"] in ("adaptive", "before_growth")]
_DEFAULTS = VARIANTS[0]
_CHUNK_OPTIONS = ("chunk_size", "small_chunk_size", "preallocate", "small_preallocate", "padding")


def settings_that_get_past(case: Case, failure: Failure) -> list[str]:
    """Each is the fewest changes under which a replay does, with the same memory."""
    player, ceiling, saved = _player(case, failure), failure.ceiling, list[str]()
    if ceiling is None or player.need + case.frozen_bytes > ceiling:
        return saved
    roomy = replace(player, device_memory=max(player.capacity, ceiling))
    for name, options in _alternatives(case):
        if any(set(each.split(" and ")) <= set(name.split(" and ")) for each in saved):
            continue
        if roomy.play({**options, "limit": ceiling - case.frozen_bytes}, f"Trying {name}").finished:
            saved.append(name)
    return saved


def after_failure(case: Case, failure: Failure, trend: Trend, saved: list[str]) -> Iterator[str]:
    player, frozen, ceiling = _player(case, failure), case.frozen_bytes, failure.ceiling
    need, goal = player.need, "finishes" if failure.is_whole else "gets past that request"
    needed = f"The live arrays {'peak at' if failure.in_replay else 'and the request come to'}"
    needed += f" {format_size(need if failure.in_replay else failure.live + failure.size)}"
    if ceiling is not None:
        bound = "the limit was" if failure.is_limit else "the device could give"
        needed += f", and {bound} {format_size(ceiling)}"
    if trend.is_rising and not failure.is_whole:
        yield (
            f"{needed}. The job was still growing where its trace ends, so the trace cannot show "
            "that any limit or setting would let it finish. More memory may only buy more steps."
        )
        return
    if ceiling is None:
        yield f"{needed}. The file does not say how much was available."
    elif need > ceiling:
        yield f"{needed}, so no policy could have saved the run."
    elif need + frozen > ceiling:
        yield f"Without the {format_size(frozen)} that graphs froze there was room."
    elif saved:
        yield f"{needed}. A replay {goal} with {', or with '.join(saved)}."
    else:
        yield f"{needed}. No other policy would have saved the run."
    if ceiling is None or failure.is_limit:
        limit = smallest_limit(player, case.options)
        if limit is None:
            yield f"That does not fit on a device of {format_size(player.capacity)}."
        elif limit + frozen > (ceiling or 0):
            yield f"A replay {goal} with {_as_limit(limit + frozen)}."
    if not (failure.is_whole or case.was_caught) and need > player.trace.peak_live:
        yield (
            "The job had never needed that much, and its trace ends there. So that is the least "
            "that it needs, and the trace cannot show that it would finish."
        )


def after_overflow(case: Case) -> Iterator[str]:
    stats = case.final.stats
    has_overflowed = stats.overflow_limit_bytes and stats.retries and len(case.final._events)
    if has_overflowed and (limit := smallest_limit(case.player, case.options)):
        yield (
            "Kernels are far slower on host memory. A replay keeps everything on the device "
            f"with {_as_limit(limit)}."
        )


def after_success(case: Case, live: int, reserved: int) -> Iterator[str]:
    stats = case.final.stats
    unpooled = sum(graph.pool_id is None for graph in case.final.graphs)
    if unpooled > 1 and stats.frozen_bytes >= WORTH_SAYING * stats.reserved_bytes:
        yield f"{unpooled} graphs have no pool id. With one id, they would share their scratch."
    if case.was_stopped:  # Replays could also outlast the time that a scheduler leaves.
        yield "The job was stopped, so its trace cannot show what settings it would finish with."
        return
    if case.frozen_bytes >= max(WORTH_SAYING * reserved, _LEAST_WASTE):
        yield "A replay has no graphs, so it cannot show what other settings would need."
        return
    if reserved - live < max(WORTH_SAYING * live, _LEAST_WASTE):
        yield "Little is wasted, so only smaller or fewer arrays would need much less."
        return
    if not case.replayed and not len(case.final._events):
        yield "Record events with the snapshot, and this page can say which settings need less."
        return
    outcomes: dict[str, Outcome] = {
        name: outcome
        for name, options in _alternatives(case)
        if (outcome := case.player.play(options, f"Trying {name}")).finished
    }
    # A replay sees only the recorded events and no graphs, so it is compared with another.
    if not case.replayed and case.final.settings:
        reserved = case.player.play(case.options).stats.peak_reserved_bytes
    most = (1 - WORTH_SAYING / 2) * reserved
    better = {name: run for name, run in outcomes.items() if run.stats.peak_reserved_bytes < most}
    for name in sorted(better, key=lambda name: better[name].stats.peak_reserved_bytes):
        yield (
            f"A replay with {name} peaks at {format_size(better[name].stats.peak_reserved_bytes)}"
            f", and makes {counted(better[name].stats.driver_calls, 'driver call')}."
        )
    if not better:
        yield "No other policy needs much less in a replay."


def _player(case: Case, failure: Failure) -> Player:
    return replace(case.player, trace=failure.requests, retry_failures=not failure.in_replay)


def _as_limit(size: int) -> str:
    return f'limit="{round_up(size, MiB) // MiB}MiB"'


def _alternatives(case: Case) -> Iterator[tuple[str, Options]]:
    """Each policy worth trying, at default chunk sizes, with what the user would have to change."""
    current = {**_DEFAULTS, **case.options}
    tuned = [name for name in _CHUNK_OPTIONS if current.get(name) not in (None, 0)]
    kept = {name: value for name, value in current.items() if name not in _CHUNK_OPTIONS}
    for policy in _WORTH_TRYING:
        changes = [f'{name}="{value}"' for name, value in policy.items() if current[name] != value]
        changes += [f"the default {name}" for name in tuned]
        if changes or case.is_pytorchs:
            yield " and ".join(changes) or "this allocator's defaults", {**kept, **policy}
