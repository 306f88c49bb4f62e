"""Says in plain words why memory ran out or where it went, and what would help."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from allocator.report import advice, causes
from allocator.report.advice import WORTH_SAYING
from allocator.report.blame import Share
from allocator.report.case import Case, Failure
from allocator.report.trends import Growth, growth_to_peak, trend_at
from allocator.report.wording import counted, site_name
from allocator.support.call_sites import blame
from allocator.support.sizes import format_size

_MOST_HOLDERS = 3


class Diagnosis(NamedTuple):
    """What the report says in words. The headline is the cause, and what to do about it."""

    headline: str
    findings: list[str]
    advice: list[str]

    def __str__(self) -> str:
        return "\n".join([self.headline, *self.findings, *self.advice])


def diagnose(case: Case, shares: list[Share]) -> Diagnosis:
    if case.failure:
        return _of_failure(case, case.failure, shares)
    stats, timeline = case.final.stats, case.timeline
    live = max(int(timeline.live.max()), stats.peak_requested_bytes)
    reserved = max(int(timeline.reserved.max()), stats.peak_reserved_bytes)
    if not live:
        return Diagnosis("No array was ever live.", _findings(case, shares, None, ""), [])
    if stats.peak_host_bytes:
        peak = (
            f"At their peaks, {format_size(reserved)} was reserved on the device and "
            f"{format_size(stats.peak_host_bytes)} on the host, for {format_size(live)} of live "
            "arrays."
        )
        tips = [*advice.after_overflow(case)]
    else:
        peak = (
            f"At its peak, {format_size(reserved)} was reserved for {format_size(live)} of live "
            f"arrays ({reserved / live:.2f} times)."
        )
        tips = [*advice.after_success(case, live, reserved)]
    cause = causes.needless_memory(case, live, growth := growth_to_peak(case))
    cause = cause or causes.frozen_apart(case)
    findings = _findings(case, shares, growth, cause or "")
    if cause:
        return Diagnosis(f"Memory is high because {cause}.", [peak, *findings], tips)
    return Diagnosis(peak, findings, tips)


def _of_failure(case: Case, failure: Failure, shares: list[Share]) -> Diagnosis:
    trend = trend_at(case, failure)
    is_provable = failure.is_whole or not trend.is_rising
    saved_by = advice.settings_that_get_past(case, failure) if is_provable else []
    cause = causes.cause_of(case, failure, trend, saved_by)
    site = f" at {site_name(blame(failure.frames))}" if failure.frames else ""
    where = " in the replay," if failure.in_replay else ""
    request = f"Memory ran out{where} asking for {format_size(failure.size)}{site}."
    outcome = "caught an error and went on, but had run" if case.was_caught else "ran"
    return Diagnosis(
        f"The job {outcome} out of memory because {cause}.",
        [request, *_findings(case, shares, trend.growth, cause)],
        [*advice.after_failure(case, failure, trend, saved_by)],
    )


def _findings(case: Case, shares: list[Share], growth: Growth | None, cause: str) -> list[str]:
    """What the cause has said already is left out."""
    when = "" if case.snapshot is case.final else "At the end, "
    holders = [
        when + str(each if case.failure or each.kind != "cache" else replace(each, kind="variable"))
        for each in case.holders[:_MOST_HOLDERS]
        if not (each.name in cause and format_size(each.size) in cause)
    ]
    grows = [causes.describe_growth(growth, case.holders)] if growth else []
    return [
        *(f"Meanwhile, {text}." for text in grows if text not in cause),
        *_where_it_went(case),
        *_what_left_the_device(case),
        *holders,
        *_who_is_to_blame(case, shares),
        *_what_is_counted(case),
    ]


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


def _who_is_to_blame(case: Case, shares: list[Share]) -> Iterator[str]:
    named = [share for share in shares if share.site]
    if named and named[0].live + named[0].held:
        top = named[0]
        size = format_size(top.live + top.held)
        yield f"{site_name(top.site)} held the most: {size} in {counted(top.blocks, 'block')}."
    worst = max(named, key=lambda share: share.stranded, default=None)
    if worst and worst.stranded >= max(WORTH_SAYING * case.snapshot.stats.reserved_bytes, 1):
        yield (
            f"{site_name(worst.site)} stranded the most: its {format_size(worst.live + worst.held)}"
            f" kept {format_size(int(worst.stranded))} of free memory from being released."
        )
    if not named and case.trace.peak_live and not case.trace.events["site"].any():
        yield (
            "No call sites were recorded. To see which lines are to blame, use allocator run "
            "--report, or record_events(call_sites=True)."
        )


def _what_is_counted(case: Case) -> Iterator[str]:
    if case.is_pytorchs and len(case.final._events):
        ours = [
            case.player.play({**case.options, "growth": growth, "limit": 0}).stats
            for growth in ("chunks", "virtual")
        ]
        chunks, virtual = (format_size(stats.peak_reserved_bytes) for stats in ours)
        yield (
            f"The reserved figures here are PyTorch's own, and peak at "
            f"{format_size(int(case.timeline.reserved.max()))}. In a replay this allocator would "
            f'reserve {chunks}, or {virtual} with growth="virtual".'
        )
    elif case.is_pytorchs:
        yield "The reserved figures here are PyTorch's own."
    if case.trace.earlier and len(case.final._events):
        yield (
            f"The peak of {format_size(case.trace.peak_live)} live counts "
            f"{counted(case.trace.earlier, 'block')} older than the events, as allocator replay "
            "--include-earlier does. Without that flag it leaves them out, and gives "
            f"{format_size(case.final._trace(with_earlier=False).peak_live)}."
            + (
                " More events, as by --max-events, would show how those came to be."
                * (not case.is_pytorchs)
            )
        )
