"""Finds how live memory was changing as a trace reached its failure or its peak.

The right advice depends on what would have come next. More memory cures a spike, but only puts off
the failure of a job that leaks. `trend_at` looks for these patterns, in this order:

1. A part of a PyTorch training step failed the first time that it ran.
2. One call site's live bytes grew steadily, step after step.
3. The peak kept rising, though no one site grew.
4. The request was a spike above what the same work usually needs.

A trace ends at its failure. It shows what the job would need next only if the job had been
repeating the work that failed, so a pipeline's next stage or a first batch is no spike.

A false report of a leak misleads more than none. A model's layers look like the steps of a loop,
and so do the activations that a backward pass will free, so several tests here only rule those out.

These are heuristics over an immutable trace, and take no lock.
"""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allocator.diagnostics.records import ArrayHolder
from allocator.diagnostics.trace import RequestTrace, change_in_live
from allocator.heap.events import Action
from allocator.report.case import Case, Failure
from allocator.support.call_sites import IN_BACKWARD, Frame, Stack, blame
from allocator.support.sizes import MiB

_NOTICEABLE_SHARE, _LEAST_SHARE = 0.1, 0.01
"""These are shares of the live bytes."""
_LEAST_GROWTH = 16 * MiB
_FEWEST_STEPS = 4
_MOST_SITES = 20
_MOST_LAYERS = 500
_OUTLIER = 2
"""A request that is this many times any like it is no part of the loop before it."""
_USUAL = 0.8
"""A request is a spike if what came before it stayed under this share of its need."""

_LEAST_USUAL = 0.25
"""Earlier work that needed less than this share was only a set-up or a trial."""
_LITTLE_MORE = 1.1

_IN_A_MODULE = re.compile(r"torch[/\\]nn[/\\]")
_IN_AN_OPTIMIZER = re.compile(r"torch[/\\]optim[/\\]")
_TOO_LARGE = {
    IN_BACKWARD: "the first backward pass did not fit beside the model and its activations: use a "
    "smaller batch or model, lower precision, or activation checkpointing",
    _IN_AN_OPTIMIZER: "the optimizer's first step did not fit beside the model and its gradients: "
    "use a smaller model, lower precision, or an optimizer that keeps less state",
}


class SiteGrowth(NamedTuple):
    """A call site whose live bytes kept rising."""

    site: Frame | None
    per_step: int
    steps: int
    total: int
    first: int
    """The event of the first step."""
    caller: Frame | None = None
    """The line that called the site's function, if other lines call that too."""


class Trend(NamedTuple):
    """What the requests up to a failure say about the ones that would have followed."""

    growth: SiteGrowth | None = None
    is_rising: bool = False
    spike_above: int | None = None
    """The bytes that the job usually needs, if the failure was a spike."""
    has_steps: bool = False
    """Whether memory fell back between its rising peaks, which it does not in one long pass."""
    too_large: str | None = None
    """A clause for the headline, if part of a PyTorch training step failed at its first run."""
    is_settled: bool = False
    """Whether the job had long been repeating this work, and had needed about as much before."""


def trend_at(case: Case, failure: Failure) -> Trend:
    trace, need = case.trace, failure.live + failure.size
    if clause := _first_step_too_large(trace, failure.event):  # Each layer would look like a step.
        return Trend(is_rising=True, too_large=clause)
    # A program that catches the error goes on at about the same level, and grows no more.
    alike = trace.failures[trace.live[trace.failures] >= (1 - _NOTICEABLE_SHARE) * failure.live]
    first = int(alike.min(initial=failure.event))
    growth = _growth_at(trace, failure.event) or _growth_at(trace, first)
    shortfall = need - (failure.ceiling or need)
    # Growth is the cause if it made the difference, or if it is more than what lay unused.
    least = min(
        abs(shortfall) or need, need * (_NOTICEABLE_SHARE if shortfall > 0 else _LEAST_SHARE)
    )
    if growth and growth.total >= least and not _is_one_calls_work(case, growth, failure.event):
        return Trend(growth, is_rising=True)
    if _is_rising_at(trace, failure.event, need):
        has_steps = _falls_back(trace, failure.event) and _has_run_often(trace, failure.event)
        return Trend(is_rising=True, has_steps=has_steps)
    usual = _usual_peak_before(trace, failure.event, need)
    is_lasting = failure.in_replay and not _is_seldom_above(trace, failure.ceiling or 0)
    if not (failure.is_whole or _repeats_earlier_work(trace, failure.event)):
        return Trend()
    is_settled = need <= _LITTLE_MORE * trace.live[: failure.event].max(initial=0)
    return Trend(spike_above=None if is_lasting else usual, is_settled=bool(is_settled))


def keeper_of(growth: SiteGrowth, holders: tuple[ArrayHolder, ...]) -> ArrayHolder | None:
    """Return the holder that has about as much from the growing site, if there is one."""
    alike = [each for each in holders if each.site == growth.site and each.size > growth.total / 2]
    return min(alike, key=lambda holder: abs(holder.size - growth.total), default=None)


def _is_one_calls_work(case: Case, growth: SiteGrowth, moment: int) -> bool:
    """Say whether the steps are only the layers or stages of one unfinished call to a library.

    A line that runs again makes its first request again. A library's own loop shows itself by its
    length, or by a container that has what it made.
    """
    trace, sites = case.trace, case.trace.blamed[1]
    requests = np.flatnonzero(trace.events["action"][: moment + 1] != Action.FREE)
    last_elsewhere = requests[sites[requests] != sites[moment]].max(initial=-1)
    stacks = trace.origins[requests[requests > last_elsewhere]]
    if growth.first <= last_elsewhere or (stacks == stacks[0]).sum() >= _FEWEST_STEPS:
        return False
    is_kept = keeper_of(growth, case.holders) and not is_in_a_model(trace.stacks[stacks[-1]])
    return not is_kept and bool((stacks == stacks[-1]).sum() <= _MOST_LAYERS)


def _has_run_often(trace: RequestTrace, moment: int) -> bool:
    """Say whether the request's own stack had asked for memory in several earlier steps."""
    stacks = _stacks_of_requests(trace, 0, moment)
    return bool((stacks == stacks[-1]).sum() > _FEWEST_STEPS)


def is_in_a_model(stack: Stack) -> bool:
    return _passes_through(stack, _IN_A_MODULE)


def _repeats_earlier_work(trace: RequestTrace, moment: int) -> bool:
    """Say whether the request's stack had been making and freeing arrays for most of the trace."""
    own = trace.origins[trace.earlier : moment] == trace.origins[moment]
    freed = np.flatnonzero(own & (trace.events["action"][trace.earlier : moment] == Action.FREE))
    return len(freed) >= _FEWEST_STEPS and 2 * int(freed[0]) <= len(own)


def growth_to_peak(case: Case) -> SiteGrowth | None:
    """Return the growth that went on for much of a job that did not fail, if there was any."""
    trace = case.trace
    growth = _growth_at(trace, peak := int(trace.live.argmax())) if trace.peak_live else None
    if growth and growth.total >= max(_NOTICEABLE_SHARE * trace.peak_live, _LEAST_GROWTH):
        is_long = peak - growth.first >= len(trace.events) / 4
        # A loop does other work between its steps. Without any, the job is only making its data.
        is_a_loop = peak - growth.first > growth.steps
        return growth if is_long and is_a_loop and not _is_used_up(trace, growth, peak) else None
    return None


def _is_used_up(trace: RequestTrace, growth: SiteGrowth, peak: int) -> bool:
    """Say whether the job went on and freed most of the growth, as a backward pass does."""
    numbers, made = trace.blamed[1], np.flatnonzero(trace.events["action"] == Action.ALLOCATE)
    during, after = ((made >= growth.first) & (made <= peak)).sum(), (made > peak).sum()
    later = slice(peak + 1, made[-1])
    own = change_in_live(trace.events)[later][numbers[later] == numbers[growth.first]]
    return bool(4 * after >= during and np.cumsum(own).min(initial=0) < -growth.total / 2)


def _growth_at(trace: RequestTrace, moment: int) -> SiteGrowth | None:
    """Return what had grown the most, of all that was still growing at that request.

    That is one stack, unless a site grew far more through several.
    """
    by_site = _largest_growth(trace, moment, trace.blamed[1])
    by_stack = _largest_growth(trace, moment, trace.origins)
    if not by_stack or (by_site and by_site.total > 1.5 * by_stack.total):
        return by_site
    origins, sites = trace.origins, trace.blamed[1]
    own = trace.stacks[origins[by_stack.first]]
    others = [trace.stacks[each] for each in np.unique(origins[sites == sites[by_stack.first]])]
    if (site := by_stack.site) in own:
        # Only the frames outside the site count. A deep stack may have lost its outermost ones.
        callers, *theirs = (stack[stack.index(site) :] for stack in (own, *others) if site in stack)
        for depth, frame in enumerate(callers):
            if any(depth < len(other) and other[depth] != frame for other in theirs):
                return by_stack._replace(caller=blame(callers[depth:]))
    return by_stack


def _largest_growth(
    trace: RequestTrace, moment: int, numbers: NDArray[np.intp]
) -> SiteGrowth | None:
    """Return the largest growth of any group of events. `numbers` gives each event's group."""
    changes, numbers = change_in_live(trace.events[: moment + 1]), numbers[: moment + 1]
    made = trace.events["action"][: moment + 1] == Action.ALLOCATE
    found = []
    for number in np.argsort(-np.bincount(numbers, changes))[:_MOST_SITES]:
        own = numbers == number
        site = blame(trace.stacks[trace.origins[own.argmax()]])
        growth = _growth_of(site, own, changes, made, trace.earlier)
        if growth and _is_like_earlier_ones(trace, growth.first, moment):
            found.append(growth)
    return max(found, key=lambda growth: growth.total, default=None)


def _growth_of(
    site: Frame | None,
    own: NDArray[np.bool_],
    changes: NDArray[np.int64],
    requests: NDArray[np.bool_],
    start: int,
) -> SiteGrowth | None:
    """Return a site's steady growth. A step is a rise that its live bytes never fell back from."""
    events = np.flatnonzero(own & (changes != 0))
    live = np.cumsum(changes[events])
    rises = np.diff(np.minimum.accumulate(live[::-1])[::-1], prepend=0)
    places = np.flatnonzero((rises > 0) & (events >= start))
    # Rises with no other site's request between them are one step, if that leaves enough steps.
    _, firsts = np.unique(np.cumsum(requests & ~own)[events[places]], return_index=True)
    firsts = firsts if len(firsts) >= _FEWEST_STEPS else np.arange(len(places))
    if len(firsts) < _FEWEST_STEPS:
        return None
    # The first step may begin with a large array, and the last may hold temporaries.
    sizes = np.add.reduceat(rises[places], firsts)[1:-1]
    usual = np.median(sizes)
    per_step = int(usual if (sizes == usual).mean() > 0.8 else sizes.mean())
    total, steps = per_step * len(firsts), events[places[firsts]]
    gaps = np.diff(np.cumsum(requests)[np.append(steps, len(own) - 1)])
    early, _, late = np.array_split(live[places[0] :], 3)
    is_steady = late.mean() - early.mean() > 0.4 * total
    # A forward pass keeps an array for each layer, but has held as many before and let them go.
    counts = np.cumsum(np.sign(changes[events]))
    has_fallen_before = counts[: places[0]].max(initial=0) - counts[places[0]] > len(steps) / 2
    if not is_steady or has_fallen_before or gaps[-1] > 2 * gaps[:-1].max():
        return None
    return SiteGrowth(site, per_step, len(steps), total, int(steps[0]))


def _is_like_earlier_ones(trace: RequestTrace, first: int, moment: int) -> bool:
    """Say whether the request belongs to the loop that has run since the event `first`."""
    events, numbers = trace.events[first:moment], trace.blamed[1]
    alike = (numbers[first:moment] == numbers[moment]) & (events["action"] == Action.ALLOCATE)
    return bool(trace.events["size"][moment] <= _OUTLIER * events["size"][alike].max(initial=0))


def _is_rising_at(trace: RequestTrace, moment: int, need: int) -> bool:
    """Say whether the peak kept being passed, as by temporaries that are larger at each step."""
    made = np.flatnonzero(trace.events["action"][:moment] == Action.ALLOCATE)[trace.earlier :]
    if len(made) < 2 * _FEWEST_STEPS or not _is_like_earlier_ones(trace, int(made[0]), moment):
        return False
    quarters = [made[len(made) * quarter // 4 - 1] for quarter in (1, 2, 3)]
    peaks = np.append(np.maximum.accumulate(trace.live[:moment])[quarters], need)
    return bool((np.diff(peaks) > 0.005 * need).all())


def _falls_back(trace: RequestTrace, moment: int) -> bool:
    """Say whether memory was ever lower in the last quarter than at its peak in the first half.

    Only the latest attempt counts, since a program that catches the error begins again.
    """
    made = np.flatnonzero(trace.events["action"][:moment] == Action.ALLOCATE)
    start = trace.failures[trace.failures < made[-1]].max(initial=trace.earlier)
    if len(made := made[made >= start]) < 2 * _FEWEST_STEPS:
        return False
    lowest = trace.live[made[3 * len(made) // 4 - 1] : moment].min()
    return bool(lowest < trace.live[made[: len(made) // 2]].max())


def _usual_peak_before(trace: RequestTrace, moment: int, need: int) -> int | None:
    """Return the peak of the steps before that event, if the need at the event is a spike."""
    if not len(live := trace.live[trace.earlier : moment]):
        return None
    calm = trace.earlier + int(np.flatnonzero(live <= np.median(live))[-1]) + 1
    frees = (trace.events["action"][:calm] == Action.FREE).sum()
    usual = int(trace.live[:calm].max())
    return usual if frees >= _FEWEST_STEPS and _LEAST_USUAL <= usual / need <= _USUAL else None


def _is_seldom_above(trace: RequestTrace, ceiling: int) -> bool:
    made = trace.events["action"] == Action.ALLOCATE
    return bool((trace.live[made] > ceiling).mean() <= 0.25)


def _first_step_too_large(trace: RequestTrace, moment: int) -> str | None:
    """Return a clause if the request was in the first backward pass or optimizer step."""
    numbers = _stacks_of_requests(trace, 0, moment)
    for pattern, clause in _TOO_LARGE.items():
        own = [n for n in np.unique(numbers) if _passes_through(trace.stacks[n], pattern)]
        if (inside := np.isin(numbers, own))[inside.argmax() :].all():
            return clause
    return None


def may_be_layers(case: Case, first: int) -> bool:
    """Say whether the steps since the event `first` may be the layers of a model.

    Stacks cannot tell one forward pass from many, if nothing is allocated between them.
    """
    trace = case.trace
    last = case.failure.event if case.failure else int(trace.live.argmax())
    numbers = np.unique(_stacks_of_requests(trace, first, last))
    return all(is_in_a_model(trace.stacks[number]) for number in numbers)


def is_kept_by_autograd(case: Case, first: int, size: int) -> bool:
    """Say whether a module made the growth since the event `first`, and variables hold far less."""
    trace, found = case.trace, sum(holder.size for holder in case.holders)
    is_a_modules = is_in_a_model(trace.stacks[trace.origins[first]])
    return is_a_modules and 0 < found < size / 2


def _stacks_of_requests(trace: RequestTrace, first: int, last: int) -> NDArray[np.uint32]:
    events = trace.events[first : last + 1]
    numbers: NDArray[np.uint32] = events["site"][events["action"] != Action.FREE]
    return numbers


def _passes_through(stack: Stack, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(frame.filename) or pattern.search(frame.name) for frame in stack)
