"""Says in plain words why memory ran out or where it went, and what would help.

A diagnosis has three parts, and so does this module:

1. The findings say what the memory was at the report's moment, and who held it.
2. The headline names one cause, with its remedy. `_cause_of` lists the causes in order of
   preference, beginning with memory that the program need not keep.
3. The advice comes from replaying the trace under other settings and limits.

The advice claims only what a replay has shown. A trace ends at its failure, and a replay has no
graphs. So where a job was still growing or had frozen much, the advice says what cannot be known.

A *clause* is a part of a sentence that can follow "because". Nothing here takes a lock.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from allocator.diagnostics.records import REMEDIES, ArrayHolder, counted
from allocator.report.case import Case, Failure, Share
from allocator.report.replay import VARIANTS, Outcome, Player, ReplayOptions, smallest_limit
from allocator.report.trends import (
    SiteGrowth,
    Trend,
    growth_to_peak,
    is_kept_by_autograd,
    may_be_layers,
    trend_at,
)
from allocator.support.call_sites import Frame, blame
from allocator.support.sizes import GiB, MiB, format_size, round_up

_MOST_HOLDERS = 3

_LARGE_SHARE = 0.2
"""A cause is worth a headline if it accounts for this share of the live bytes."""
_LEAST_FROZEN = 16 * MiB
_NEARLY_FULL = 0.9
"""Past this share of the memory, a job that was still rising gains little by stranding less."""
_ABSURD = 4
"""One array of this many times all the memory is taken for a mistake, and not for a spike."""
_WORTH_SAYING = 0.1
_LEAST_WASTE = 16 * MiB
_WORTH_TRYING = [each for each in VARIANTS if each["release"] in ("adaptive", "before_growth")]
_DEFAULTS = VARIANTS[0]
_CHUNK_OPTIONS = ("chunk_size", "small_chunk_size", "preallocate", "small_preallocate", "padding")
_LONGEST_PATH, _LONGEST_NAME = 48, 200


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
        tips = [*_advice_after_overflow(case)]
    else:
        peak = (
            f"At its peak, {format_size(reserved)} was reserved for {format_size(live)} of live "
            f"arrays ({reserved / live:.2f} times)."
        )
        tips = [*_advice_after_success(case, live, reserved)]
    cause = _needless_memory(case, live, growth := growth_to_peak(case))
    cause = cause or _frozen_apart(case)
    findings = _findings(case, shares, growth, cause or "")
    if cause:
        return Diagnosis(f"Memory is high because {cause}.", [peak, *findings], tips)
    return Diagnosis(peak, findings, tips)


def _of_failure(case: Case, failure: Failure, shares: list[Share]) -> Diagnosis:
    trend = trend_at(case, failure)
    is_provable = failure.is_whole or not trend.is_rising
    saved_by = _settings_that_get_past(case, failure) if is_provable else []
    cause = _cause_of(case, failure, trend, saved_by)
    site = f" at {site_name(blame(failure.frames))}" if failure.frames else ""
    where = " in the replay," if failure.in_replay else ""
    request = f"Memory ran out{where} asking for {format_size(failure.size)}{site}."
    outcome = "caught an error and went on, but had run" if case.was_caught else "ran"
    return Diagnosis(
        f"The job {outcome} out of memory because {cause}.",
        [request, *_findings(case, shares, trend.growth, cause)],
        [*_advice_after_failure(case, failure, trend, saved_by)],
    )


def _findings(case: Case, shares: list[Share], growth: SiteGrowth | None, cause: str) -> list[str]:
    """Return the sentences below the headline, without what the `cause` has said already."""
    when = "" if case.snapshot is case.final else "At the end, "
    holders = [
        when + str(each if case.failure or each.kind != "cache" else replace(each, kind="variable"))
        for each in case.holders[:_MOST_HOLDERS]
        if not (each.name in cause and format_size(each.size) in cause)
    ]
    grows = [_describe_growth(growth, case.holders)] if growth else []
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
    if worst and worst.stranded >= max(_WORTH_SAYING * case.snapshot.stats.reserved_bytes, 1):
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
    """Yield warnings about figures that a reader might compare with the wrong ones."""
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
        hint = " More events, as by --max-events, would show how those came to be."
        yield (
            f"The peak of {format_size(case.trace.peak_live)} live counts "
            f"{counted(case.trace.earlier, 'block')} older than the events, as allocator replay "
            "--include-earlier does. Without that flag it leaves them out, and gives "
            f"{format_size(case.final._trace(with_earlier=False).peak_live)}."
            + ("" if case.is_pytorchs else hint)
        )


def _describe_growth(growth: SiteGrowth, holders: tuple[ArrayHolder, ...]) -> str:
    who = site_name(growth.site) if growth.site else "live memory"
    who += f", called from {site_name(growth.caller)}," if growth.caller else ""
    keeper = _keeper_of(growth, holders)
    return (
        f"{who} grows by {format_size(growth.per_step)} a step, "
        f"{format_size(growth.total)} in {counted(growth.steps, 'step')}"
        + (f", kept by {keeper.name}" if keeper else "")
    )


def _keeper_of(growth: SiteGrowth, holders: tuple[ArrayHolder, ...]) -> ArrayHolder | None:
    """Return the holder that has about as much from the growing site, if there is one."""
    alike = [each for each in holders if each.site == growth.site and each.size > growth.total / 2]
    return min(alike, key=lambda holder: abs(holder.size - growth.total), default=None)


def _needless_memory(case: Case, live: int, growth: SiteGrowth | None) -> str | None:
    """Return a clause about arrays that the program need not keep, with its remedy.

    Beside a line that grows, mending a holder that does not would only put the failure off.
    """
    holders, keeper = case.holders, growth and _keeper_of(growth, case.holders)
    if growth:
        holders = tuple(h for h in holders if h is keeper or 2 * h.arrays > growth.steps)
    views = max(holders, key=lambda holder: holder.behind_views, default=None)
    least = min(_LARGE_SHARE * live, growth.total / 2 if growth else live)
    if views and sum(each.behind_views - each.in_views for each in holders) >= least:
        site = f" from {site_name(views.site)}" if views.site else ""
        return (
            f"views keep their whole arrays alive: {views.name} holds "
            f"{format_size(views.behind_views)}{site} for only {format_size(views.in_views)} of "
            f"views, so give it a {views.copy_call} of each view instead"
        )
    for holder in holders:
        is_suspect = holder.kind != "cache" or case.failure or holder is keeper
        size = sum(each.size for each in holders if each.kind == holder.kind)
        if (remedy := REMEDIES[holder.kind]) and is_suspect and size >= least:
            return (
                f"{format_size(holder.size)} in {counted(holder.arrays, 'array')} is held by "
                f"{holder.name}: {remedy[0].lower()}{remedy[1:-1]}"
            )
    if growth:
        doubt = "" if case.failure else "if that is not meant, "
        remedy = "drop what each step leaves, or move it to the host"
        if not keeper and may_be_layers(case, growth.first):
            remedy += (
                ", unless the steps are a model's layers, which need a smaller batch, "
                "torch.no_grad() or activation checkpointing"
            )
        elif is_kept_by_autograd(case, growth.first, growth.total):
            remedy = (
                "look for a kept loss or output, since autograd's graph probably holds it, and "
                "use .item(), .detach() or torch.no_grad()"
            )
        return f"{_describe_growth(growth, holders)}: {doubt}{remedy}"
    return None


def _frozen_apart(case: Case) -> str | None:
    """Return a clause if a job that did not fail gave much memory to graphs that share none."""
    stats = case.final.stats
    is_large = stats.frozen_bytes >= max(_LARGE_SHARE * stats.peak_reserved_bytes, _LEAST_FROZEN)
    return _frozen(case, stats.frozen_bytes) if is_large and _has_several_pools(case) else None


def _has_several_pools(case: Case) -> bool:
    return len({(each.pool_id, each.pool_id is None and each.id) for each in case.final.graphs}) > 1


def _frozen(case: Case, size: int) -> str:
    clause = f"graphs had frozen {format_size(size)}: close those that are no longer needed"
    return f"{clause}, or capture them with one pool id" if _has_several_pools(case) else clause


def _cause_of(case: Case, failure: Failure, trend: Trend, saved_by: list[str]) -> str:
    """Return a clause for a failure. `saved_by` has the settings that got a replay past it."""
    need, ceiling = failure.live + failure.size, failure.ceiling
    frozen, stats = case.frozen_bytes, case.snapshot.stats
    if needless := _needless_memory(case, failure.live, trend.growth):
        return needless
    if ceiling and need <= ceiling < need + frozen:
        return _frozen(case, frozen)
    if trend.too_large:
        return trend.too_large
    if trend.has_steps:
        return (
            f"each step needs more than the last, and this one {format_size(need)}: bound what "
            "sets the arrays' sizes, or work in smaller batches"
        )
    if saved_by:
        return (
            f"{format_size(stats.free_bytes)} of free memory could not be used: try {saved_by[0]}"
        )
    if trend.spike_above is not None and failure.size < _ABSURD * (ceiling or failure.size):
        return (
            f"of a spike to at least {format_size(need)}, from a usual "
            f"{format_size(trend.spike_above)}: set {_overflow_for(case, failure)}, so that the "
            "spike goes on in host memory"
        )
    if ceiling and need <= ceiling * (_NEARLY_FULL if trend.is_rising else 1):
        return (
            f"{format_size(stats.stranded_bytes)} of free memory was stranded beside live arrays: "
            "make long-lived arrays before temporaries, or copy them once those are gone"
        )
    if ceiling is None:
        return (
            f"{format_size(need)} was needed at once, and the file does not say how much there was"
        )
    largest = "".join(f", starting with {holder.name}" for holder in case.holders[:1])
    if failure.size > ceiling:
        return (
            f"one array of {format_size(failure.size)} can never fit: check its shape, or split it"
        )
    return (
        f"{format_size(need)} was needed at once, and there was {format_size(ceiling)}: work in "
        f"smaller batches, or keep fewer arrays alive{largest}"
    )


def _overflow_for(case: Case, failure: Failure) -> str:
    """Return an `overflow` setting with room to spare.

    A budget costs nothing until it is used, and a trace may not show the top of the spike.
    """
    need = case.trace.peak_live if failure.in_replay else failure.live + failure.size
    least = max(need - (failure.ceiling or failure.live), 0) + failure.size
    least += case.final.stats.overflow_limit_bytes
    return f'overflow="{1 << ((4 * least - 1) // GiB).bit_length()}GiB"'


def _settings_that_get_past(case: Case, failure: Failure) -> list[str]:
    """Return each least set of changes under which a replay gets past, in the same memory."""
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


def _advice_after_failure(
    case: Case, failure: Failure, trend: Trend, saved: list[str]
) -> Iterator[str]:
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


def _advice_after_overflow(case: Case) -> Iterator[str]:
    stats = case.final.stats
    has_overflowed = stats.overflow_limit_bytes and stats.retries and len(case.final._events)
    if has_overflowed and (limit := smallest_limit(case.player, case.options)):
        yield (
            "Kernels are far slower on host memory. A replay keeps everything on the device "
            f"with {_as_limit(limit)}."
        )


def _advice_after_success(case: Case, live: int, reserved: int) -> Iterator[str]:
    stats = case.final.stats
    unpooled = sum(graph.pool_id is None for graph in case.final.graphs)
    if unpooled > 1 and stats.frozen_bytes >= _WORTH_SAYING * stats.reserved_bytes:
        yield f"{unpooled} graphs have no pool id. With one id, they would share their scratch."
    if case.was_stopped:  # Replays could also outlast the time that a scheduler leaves.
        yield "The job was stopped, so its trace cannot show what settings it would finish with."
        return
    if case.frozen_bytes >= max(_WORTH_SAYING * reserved, _LEAST_WASTE):
        yield "A replay has no graphs, so it cannot show what other settings would need."
        return
    if reserved - live < max(_WORTH_SAYING * live, _LEAST_WASTE):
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
    most = (1 - _WORTH_SAYING / 2) * reserved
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


def _alternatives(case: Case) -> Iterator[tuple[str, ReplayOptions]]:
    """Yield each policy worth trying, at default chunk sizes, after the changes that it needs."""
    current = {**_DEFAULTS, **case.options}
    tuned = [name for name in _CHUNK_OPTIONS if current.get(name) not in (None, 0)]
    kept = {name: value for name, value in current.items() if name not in _CHUNK_OPTIONS}
    for policy in _WORTH_TRYING:
        changes = [f'{name}="{value}"' for name, value in policy.items() if current[name] != value]
        changes += [f"the default {name}" for name in tuned]
        if changes or case.is_pytorchs:
            yield " and ".join(changes) or "this allocator's defaults", {**kept, **policy}


def site_name(site: Frame | None) -> str:
    """Name a call site. A long path keeps its last folders, or those within its package."""
    if site is None:
        return "not recorded"
    if not site.line and "::" in site.name:  # A C++ function, whose parameters only add length.
        return site.name.replace("(anonymous namespace)", "").partition("(")[0][:_LONGEST_NAME]
    path = site.filename.rpartition("-packages/")[2]
    while len(path) > _LONGEST_PATH and "/" in path:
        path = path.partition("/")[2]
    path = path[-_LONGEST_NAME:]
    cut = "" if path == site.filename else "…/"
    return str(Frame(cut + path, site.line, site.name[:_LONGEST_NAME]))
