"""Says in plain words why memory ran out or where it went, and what would help.

A diagnosis has three parts:

1. The headline names one cause, with its remedy. `_cause_of` lists the causes in order of
   preference, beginning with memory that the program need not keep.
2. The findings, from `findings.py`, say what the memory was at the report's moment.
3. The advice comes from replaying the trace under other settings and limits.

A user acts on the headline, so that says only what the evidence shows. A trace ends at its failure,
and a replay has no graphs. So a setting is recommended only for a job that had been repeating the
work which failed, and a snapshot with no events is said to show one moment.

A *clause* is a part of a sentence that can follow "because". Nothing here takes a lock.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from allocator.cache.host_budget import SLOWNESS
from allocator.diagnostics.records import REMEDIES, ArrayHolder, counted
from allocator.report.case import Case, Failure, Share
from allocator.report.findings import findings
from allocator.report.replay import VARIANTS, Outcome, Player, ReplayOptions, smallest_limit
from allocator.report.trends import (
    SiteGrowth,
    Trend,
    growth_to_peak,
    is_in_a_model,
    is_kept_by_autograd,
    keeper_of,
    may_be_layers,
    trend_at,
)
from allocator.report.wording import EXPANDABLE_SEGMENTS, OURS, PYTORCHS, place_of, site_name
from allocator.support.sizes import GiB, MiB, format_size, round_up

_LARGE_SHARE = 0.2
"""A cause is worth a headline if it accounts for this share of the live bytes."""
_LEAST_FROZEN = 16 * MiB
_ROOMY = 2 / 3
"""A job that needed under this share of the memory had room to grow, but for what was stranded."""
_WORTH_SAYING = 0.1
_LEAST_WASTE = 16 * MiB
_WORTH_TRYING = [each for each in VARIANTS if each["release"] in ("adaptive", "before_growth")]
_DEFAULTS = VARIANTS[0]
_CHUNK_OPTIONS = ("chunk_size", "small_chunk_size", "preallocate", "small_preallocate", "padding")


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
    live, reserved = stats.requested_bytes, stats.reserved_bytes
    if case.has_history:
        live = max(int(timeline.live.max()), stats.peak_requested_bytes)
        reserved = max(int(timeline.reserved.max()), stats.peak_reserved_bytes)
    state = _state_of(case, live, reserved)
    if not (live or stats.frozen_bytes):
        return Diagnosis(state, _findings(case, shares, None, ""), [])
    if case.has_history and stats.peak_host_bytes:
        tips = [*_advice_after_overflow(case)]
    else:
        tips = [*_advice_after_success(case, live, reserved)]
    cause = _needless_memory(case, live, growth := growth_to_peak(case))
    cause = cause or _frozen_apart(case)
    found = _findings(case, shares, growth, cause or "")
    if cause:
        return Diagnosis(f"Memory is high because {cause}.", [state, *found], tips)
    return Diagnosis(state, found, tips)


def _state_of(case: Case, live: int, reserved: int) -> str:
    """Return a sentence on the peak of a job that did not fail, or else on its one known moment."""
    arrays = f"{format_size(live)} of live arrays"
    amounts = f"{format_size(reserved)} was reserved" + (
        f" for {arrays} ({reserved / live:.2f} times)" if live else ", and no array was live"
    )
    if not case.has_history:
        return f"The snapshot shows one moment, at which {amounts}."
    if not live:
        return "No array was live during the recorded events."
    if on_host := case.final.stats.peak_host_bytes:
        return (
            f"At their peaks, {format_size(reserved)} was reserved on the device and "
            f"{format_size(on_host)} on the host, for {arrays}."
        )
    # Our own snapshots have counted the peak since the start. PyTorch's know only their events.
    is_partial = case.is_pytorchs and case.trace.earlier
    peak = "the peak of the recorded events" if is_partial else "its peak"
    return f"At {peak}{' in a replay' if case.replayed else ''}, {amounts}."


def _of_failure(case: Case, failure: Failure, shares: list[Share]) -> Diagnosis:
    trend = trend_at(case, failure)
    is_worth_trying = failure.is_whole or not trend.is_rising
    saved_by = _settings_that_get_past(case, failure) if is_worth_trying else []
    cause = _cause_of(case, failure, trend, saved_by)
    where = " in the replay," if failure.in_replay else ""
    size, place = format_size(failure.size), place_of(failure.frames)
    outcome = "caught an error and went on, but had run" if case.was_caught else "ran"
    return Diagnosis(
        f"The job {outcome} out of memory because {cause}.",
        [
            f"Memory ran out{where} asking for {size}{place}.",
            *_findings(case, shares, trend.growth, cause),
        ],
        [*_advice_after_failure(case, failure, trend, saved_by)],
    )


def _findings(case: Case, shares: list[Share], growth: SiteGrowth | None, cause: str) -> list[str]:
    grows = [_describe_growth(growth, case.holders)] if growth else []
    return [*(f"Meanwhile, {x}." for x in grows if x not in cause), *findings(case, shares, cause)]


def _describe_growth(growth: SiteGrowth, holders: tuple[ArrayHolder, ...]) -> str:
    who = site_name(growth.site) if growth.site else "live memory"
    who += f", called from {site_name(growth.caller)}," if growth.caller else ""
    keeper = keeper_of(growth, holders)
    return (
        f"{who} grows by {format_size(growth.per_step)} a step, "
        f"{format_size(growth.total)} in {counted(growth.steps, 'step')}"
        + (f", kept by {keeper.name}" if keeper else "")
    )


def _needless_memory(case: Case, live: int, growth: SiteGrowth | None) -> str | None:
    """Return a clause about arrays that the program need not keep, with its remedy.

    Beside a line that grows, mending a holder that does not would only put the failure off.
    """
    holders, keeper = case.holders, growth and keeper_of(growth, case.holders)
    if growth:
        holders = tuple(h for h in holders if h is keeper or 2 * h.arrays > growth.steps)
    views = max(holders, key=lambda holder: holder.behind_views, default=None)
    least = min(_LARGE_SHARE * live, growth.total / 2 if growth else live)
    if views and sum(each.behind_views - each.in_views for each in holders) >= least:
        site = f" from {site_name(views.site)}" if views.site else ""
        return (
            f"views keep their whole arrays alive: {views.name} holds "
            f"{format_size(views.behind_views)}{site} for only {format_size(views.in_views)} of "
            f"views, so give it a `{views.copy_call}` of each view instead"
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
        remedy = (
            f"drop what each step leaves, or {(PYTORCHS if case.is_pytorchs else OURS).to_host}"
        )
        if not keeper and may_be_layers(case, growth.first):
            remedy += (
                ", unless the steps are a model's layers, which need a smaller batch, "
                "`torch.no_grad()` or activation checkpointing"
            )
        elif is_kept_by_autograd(case, growth.first, growth.total):
            remedy = (
                "look for a kept loss or output, since autograd's graph probably holds it, and "
                "use `.item()`, `.detach()` or `torch.no_grad()`"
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
    frozen = case.frozen_bytes
    if needless := _needless_memory(case, failure.live, trend.growth):
        return needless
    if ceiling and need <= ceiling < need + frozen:
        return _frozen(case, frozen)
    if trend.too_large:
        return trend.too_large
    if trend.has_steps:
        return (
            f"its steps keep needing more, and this one {format_size(need)}: bound what sets the "
            "arrays' sizes, or work in smaller batches"
        )
    if ceiling and need <= ceiling and not (failure.is_whole and case.player.need > ceiling):
        return _fragmentation(case, failure, trend, saved_by)
    if trend.spike_above is not None:
        return (
            f"of a spike to at least {format_size(need)}, from a usual "
            f"{format_size(trend.spike_above)}: {_remedy_for_spike(case, failure)}"
        )
    if ceiling and failure.size > ceiling:
        return (
            f"one array of {format_size(failure.size)} can never fit: check its shape, or split it"
        )
    there = (
        f"there was {format_size(ceiling)}" if ceiling else "the file does not say what there was"
    )
    return (
        f"its working set does not fit: at least {format_size(need)} was needed at once, and "
        f"{there}, so {_how_to_need_less(case, failure)}"
    )


def _how_to_need_less(case: Case, failure: Failure) -> str:
    if is_in_a_model(failure.frames):
        return "use a smaller batch or model, `torch.no_grad()` or activation checkpointing"
    # A single array is most often an operand of the call that failed.
    large = [h for h in case.holders if h.arrays > 1 and h.size >= _LARGE_SHARE * failure.live]
    largest = f", starting with {large[0].name}" if large else ""
    return f"work in smaller batches, or keep fewer arrays alive{largest}"


def _fragmentation(case: Case, failure: Failure, trend: Trend, saved_by: list[str]) -> str:
    """Return a clause for a request that would have fitted, if all free memory could serve it."""
    need, ceiling, stats = failure.live + failure.size, failure.ceiling or 0, case.snapshot.stats
    unusable = f"{format_size(stats.free_bytes)} of free memory could not be used"
    remedy = "make long-lived arrays before temporaries, or copy them once those are gone"
    if case.is_pytorchs and not any(chunk.paged for chunk in case.snapshot.chunks):
        remedy = f"try {EXPANDABLE_SEGMENTS}"
    elif saved_by:
        remedy = f"try {saved_by[0]}"
    if trend.is_settled or (failure.is_whole and saved_by):
        return f"{unusable}: {remedy}"
    if need <= _ROOMY * ceiling and not failure.is_whole:
        return f"{unusable}: {remedy}, though the rest of the job may need more"
    so_far = f"it already needed {format_size(need)} of {format_size(ceiling)} part-way through"
    if stats.stranded_bytes < _WORTH_SAYING * ceiling:
        return f"its working set does not fit: {so_far}, so {_how_to_need_less(case, failure)}"
    return (
        f"{so_far}, with {format_size(stats.stranded_bytes)} stranded, and it may need more, "
        f"whatever the setting: {_how_to_need_less(case, failure)}"
    )


def _remedy_for_spike(case: Case, failure: Failure) -> str:
    if case.is_pytorchs:
        return "split the largest batches, or leave them out"
    return (
        f"set {_overflow_for(case, failure)}, so that the spike goes on in host memory, "
        f"{SLOWNESS}, or split the largest batches"
    )


def _overflow_for(case: Case, failure: Failure) -> str:
    """Return an `overflow` setting with room to spare.

    A budget costs nothing until it is used, and a trace may not show the top of the spike.
    """
    need = case.trace.peak_live if failure.in_replay else failure.live + failure.size
    least = max(need - (failure.ceiling or failure.live), 0) + failure.size
    least += case.final.stats.overflow_limit_bytes
    return f'`overflow="{1 << ((4 * least - 1) // GiB).bit_length()}GiB"`'


def _settings_that_get_past(case: Case, failure: Failure) -> list[str]:
    """Return each least set of changes under which a replay gets past, in the same memory."""
    player, ceiling, saved = _player(case, failure), failure.ceiling, list[str]()
    if ceiling is None or player.need + case.frozen_bytes > ceiling:
        return saved
    roomy = replace(player, device_memory=max(player.capacity, ceiling))
    enough: list[set[tuple[str, object]]] = []
    for name, options in _alternatives(case):
        changes = options.items() - {**_DEFAULTS, **case.options}.items()
        if any(each <= changes for each in enough):
            continue
        if roomy.play({**options, "limit": ceiling - case.frozen_bytes}, f"Trying {name}").finished:
            saved.append(name)
            enough.append(changes)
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
            "that any limit or setting would let it finish."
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
            yield f"A replay {goal} with {_as_limit(case, limit + frozen)}."
    if not (failure.is_whole or case.was_caught or trend.is_settled):
        yield (
            "The trace ends there, so that is the least that the job needs, and nothing shows that "
            "it would finish."
        )


def _advice_after_overflow(case: Case) -> Iterator[str]:
    stats = case.final.stats
    has_overflowed = stats.overflow_limit_bytes and stats.retries and len(case.final._events)
    if has_overflowed and (limit := smallest_limit(case.player, case.options)):
        yield (
            f"Some memory overflowed to the host, {SLOWNESS}. A replay keeps everything on the "
            f"device with {_as_limit(case, limit)}."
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
    if not case.has_history:
        record = (PYTORCHS if case.is_pytorchs else OURS).record_events
        yield f"Record events with {record}, and this page can say which settings need less."
        return
    outcomes: dict[str, Outcome] = {
        name: outcome
        for name, options in _alternatives(case)
        if (outcome := case.player.play(options, f"Trying {name}")).finished
    }
    if case.is_pytorchs and not any(chunk.paged for chunk in case.final.chunks):
        yield f"PyTorch's own remedy for free memory that it cannot use is {EXPANDABLE_SEGMENTS}."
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


def _as_limit(case: Case, size: int) -> str:
    return _as_code(case, {"limit": f"{round_up(size, MiB) // MiB}MiB"})


def _as_code(case: Case, settings: ReplayOptions) -> str:
    """Spell settings as keywords, or for a program of PyTorch's as the command that gives them."""
    if case.is_pytorchs:
        return f"`allocator run --torch{''.join(f' --{k} {v}' for k, v in settings.items())}`"
    return " and ".join(f'`{name}="{value}"`' for name, value in settings.items())


def _alternatives(case: Case) -> Iterator[tuple[str, ReplayOptions]]:
    """Yield each policy worth trying, at default chunk sizes, after the changes that it needs."""
    current = {**_DEFAULTS, **case.options}
    tuned = [name for name in _CHUNK_OPTIONS if current.get(name) not in (None, 0)]
    if "chunk_size" in tuned and current.get("small_chunk_size") == current["chunk_size"]:
        tuned.remove("small_chunk_size")  # It has only followed the other.
    kept = {name: value for name, value in current.items() if name not in _CHUNK_OPTIONS}
    for policy in _WORTH_TRYING:
        changes = {name: value for name, value in policy.items() if current[name] != value}
        names = [_as_code(case, changes), *(f"the default `{name}`" for name in tuned)]
        if any(names):
            yield " and ".join(filter(None, names)), {**kept, **policy}
