"""Says in plain words where the memory went, which line is to blame, and what would help."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from allocator.replay.player import Options, Outcome
from allocator.replay.policies import VARIANTS, smallest_limit
from allocator.report.blame import Share, shares_at_peak
from allocator.report.case import Case, Failure
from allocator.support.call_sites import Frame, blame
from allocator.support.sizes import MiB, format_size, round_up

_WORTH_SAYING = 0.1
_LEAST_WASTE = 16 * MiB
_LONGEST_NAME = 200
_WORTH_TRYING = [each for each in VARIANTS if each["release"] in ("adaptive", "before_growth")]
_DEFAULTS = VARIANTS[0]
_CHUNK_OPTIONS = ("chunk_size", "small_chunk_size", "preallocate", "small_preallocate", "padding")


class Diagnosis(NamedTuple):
    """What the report says in words."""

    headline: str
    findings: list[str]
    advice: list[str]

    def __str__(self) -> str:
        return "\n".join([self.headline, *self.findings, *self.advice])


def site_name(site: Frame | None) -> str:
    if site is None:
        return "not recorded"
    filename = site.filename[-_LONGEST_NAME:]
    cut = "…" * (filename != site.filename)
    return str(Frame(cut + filename, site.line, site.name[:_LONGEST_NAME]))


def diagnose(case: Case, shares: list[Share]) -> Diagnosis:
    findings = [
        *_where_it_went(case),
        *_what_left_the_device(case),
        *_who_is_to_blame(case, shares),
    ]
    if failure := case.failure:
        site = f" at {site_name(blame(failure.frames))}" if failure.frames else ""
        where = " in the replay," if failure.in_replay else ""
        headline = f"Memory ran out{where} asking for {format_size(failure.size)}{site}."
        return Diagnosis(headline, findings, [*_what_would_have_saved(case, failure)])
    live, reserved = _peaks(case)
    if not live:
        return Diagnosis("No array was ever live.", findings, [])
    if case.snapshot.stats.peak_host_bytes:
        on_host = format_size(case.snapshot.stats.peak_host_bytes)
        headline = (
            f"At their peaks, {format_size(reserved)} was reserved on the device and {on_host} on "
            f"the host, for {format_size(live)} of live arrays."
        )
        return Diagnosis(headline, findings, [*_what_would_avoid_overflow(case)])
    headline = (
        f"At its peak, {format_size(reserved)} was reserved for {format_size(live)} of live "
        f"arrays ({reserved / live:.2f} times)."
    )
    return Diagnosis(headline, findings, [*_what_would_help(case, live, reserved)])


def _peaks(case: Case) -> tuple[int, int]:
    stats, timeline = case.snapshot.stats, case.timeline
    live, reserved = int(timeline.live.max()), int(timeline.reserved.max())
    return max(live, stats.peak_requested_bytes), max(reserved, stats.peak_reserved_bytes)


def _where_it_went(case: Case) -> Iterator[str]:
    stats = case.snapshot.stats
    parts = {
        "live": stats.requested_bytes,
        "lost to rounding": stats.rounding_bytes,
        "frozen by graphs": stats.frozen_bytes,
        "pending": stats.pending_bytes,
        "free but stranded beside other blocks": stats.stranded_bytes,
        "free and ready to be trimmed": stats.free_bytes - stats.stranded_bytes,
    }
    listed = ", ".join(f"{format_size(size)} {name}" for name, size in parts.items() if size)
    reserved = f"{case.moment.capitalize()}, {format_size(stats.reserved_bytes)} was reserved"
    yield f"{reserved}: {listed}." if listed else f"{reserved}."
    if case.failure and stats.free_bytes >= case.failure.size > stats.largest_free_block:
        largest = format_size(stats.largest_free_block)
        yield f"Enough was free in all, but the largest free block was only {largest}."


def _what_left_the_device(case: Case) -> Iterator[str]:
    stats = case.snapshot.stats
    if stats.host_bytes:
        overflowed = min(stats.overflow_bytes, stats.host_bytes)
        why = f", of which {format_size(overflowed)} had overflowed" if overflowed else ""
        yield f"Another {format_size(stats.host_bytes)} was on the host{why}."
    if stats.discarded_bytes:
        yield f"{format_size(stats.discarded_bytes)} had been discarded, and needs restore()."


def _what_would_avoid_overflow(case: Case) -> Iterator[str]:
    stats = case.snapshot.stats
    has_overflowed = stats.overflow_limit_bytes and stats.retries and len(case.snapshot._events)
    if has_overflowed and (limit := smallest_limit(case.player, case.options)):
        yield (
            "Kernels are far slower on host memory. A replay keeps everything on the device "
            f'with limit="{round_up(limit, MiB) // MiB}MiB".'
        )


def _who_is_to_blame(case: Case, shares: list[Share]) -> Iterator[str]:
    stats, trace = case.snapshot.stats, case.player.trace
    named = [share for share in shares if share.site]
    if named and named[0].live + named[0].held:
        top = named[0]
        size = format_size(top.live + top.held)
        yield f"{site_name(top.site)} held the most: {size} in {_count(top.blocks, 'block')}."
    worst = max(named, key=lambda share: share.stranded, default=None)
    if worst and worst.stranded >= _WORTH_SAYING * stats.reserved_bytes:
        yield (
            f"{site_name(worst.site)} stranded the most: its {format_size(worst.live + worst.held)}"
            f" kept {format_size(int(worst.stranded))} of free memory from being released."
        )
    if trace.peak_live > (1 + _WORTH_SAYING) * stats.requested_bytes:
        for top in [share for share in shares_at_peak(trace) if share.site][:1]:
            yield (
                f"At the peak of {format_size(trace.peak_live)} live, {site_name(top.site)} held "
                f"the most: {format_size(top.live)}."
            )
    if not named and not trace.events["site"].any():
        yield (
            "No call sites were recorded. To see which lines are to blame, use allocator run "
            "--report, or record_events(call_sites=True)."
        )


def _what_would_have_saved(case: Case, failure: Failure) -> Iterator[str]:
    player = replace(case.player, trace=failure.requests, retry_failures=not failure.in_replay)
    goal = "finishes" if failure.in_replay else "gets past that request"
    frozen = 0 if case.replayed else case.snapshot.stats.frozen_bytes  # A replay has no graphs.
    need, ceiling = player.need, failure.ceiling
    needed = f"The live arrays {'peak at' if failure.in_replay else 'and the request come to'}"
    bound = "the limit was" if failure.is_limit else "the device could give"
    if ceiling is None:
        yield f"{needed} {format_size(need)}. The file does not say how much was available."
    elif need > ceiling:
        yield (
            f"{needed} {format_size(need)}, and {bound} {format_size(ceiling)}, so no policy could "
            "have saved the run. Keep fewer arrays alive, or work in smaller batches."
        )
    elif need + frozen > ceiling:
        yield (
            f"Without the {format_size(frozen)} that graphs froze there was room. Close graphs "
            "that are no longer needed, or capture them with one pool id."
        )
    else:
        roomy = replace(player, device_memory=max(player.capacity, ceiling))
        saved: list[str] = []
        for name, options in _alternatives(case):
            if any(set(each.split(" and ")) <= set(name.split(" and ")) for each in saved):
                continue  # Fewer changes would do.
            if roomy.play({**options, "limit": ceiling - frozen}, f"Trying {name}").finished:
                saved.append(name)
        yield f"{needed} {format_size(need)}, and {bound} {format_size(ceiling)}. " + (
            f"A replay {goal} with {', or with '.join(saved)}."
            if saved
            else "No other policy would have saved the run. Make long-lived arrays before "
            "temporaries, so that they strand less."
        )
    if ceiling is None or failure.is_limit:
        limit = smallest_limit(player, case.options)
        if limit is None:
            yield f"That does not fit on a device of {format_size(player.capacity)}."
        elif limit + frozen > (ceiling or 0):
            limit = round_up(limit + frozen, MiB) // MiB
            yield f'A replay {goal} with limit="{limit}MiB".'


def _what_would_help(case: Case, live: int, reserved: int) -> Iterator[str]:
    stats = case.snapshot.stats
    unpooled = sum(graph.pool_id is None for graph in case.snapshot.graphs)
    if unpooled > 1 and stats.frozen_bytes >= _WORTH_SAYING * stats.reserved_bytes:
        yield f"{unpooled} graphs have no pool id. With one id, they would share their scratch."
    if reserved - live < max(_WORTH_SAYING * live, _LEAST_WASTE):
        yield "Little is wasted, so only smaller or fewer arrays would need much less."
        return
    if not case.replayed and not len(case.snapshot._events):
        yield "Record events with the snapshot, and this page can say which settings need less."
        return
    outcomes: dict[str, Outcome] = {
        name: outcome
        for name, options in _alternatives(case)
        if (outcome := case.player.play(options, f"Trying {name}")).finished
    }
    # A replay sees only the recorded events and no graphs, so it is compared with another.
    if not case.replayed and case.snapshot.settings:
        reserved = case.player.play(case.options).stats.peak_reserved_bytes
    most = (1 - _WORTH_SAYING / 2) * reserved
    better = {name: run for name, run in outcomes.items() if run.stats.peak_reserved_bytes < most}
    for name in sorted(better, key=lambda name: better[name].stats.peak_reserved_bytes):
        yield (
            f"A replay with {name} peaks at {format_size(better[name].stats.peak_reserved_bytes)}"
            f", and makes {_count(better[name].stats.driver_calls, 'driver call')}."
        )
    if not better:
        yield "No other policy needs much less in a replay."


def _alternatives(case: Case) -> Iterator[tuple[str, Options]]:
    """Each policy worth trying, at default chunk sizes, with what the user would have to change."""
    current = {**_DEFAULTS, **case.options}
    tuned = [name for name in _CHUNK_OPTIONS if current.get(name) not in (None, 0)]
    kept = {name: value for name, value in current.items() if name not in _CHUNK_OPTIONS}
    for policy in _WORTH_TRYING:
        changes = [f'{name}="{value}"' for name, value in policy.items() if current[name] != value]
        changes += [f"the default {name}" for name in tuned]
        if changes or not (case.replayed or case.snapshot.settings):
            yield " and ".join(changes) or "this allocator's defaults", {**kept, **policy}


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
