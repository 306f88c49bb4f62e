"""Chooses the one cause that the report leads with, and says what to do about it."""

from allocator.diagnostics.records import REMEDIES, Holder
from allocator.report import training
from allocator.report.case import Case, Failure
from allocator.report.trends import Growth, Trend
from allocator.report.wording import counted, site_name
from allocator.support.sizes import GiB, MiB, format_size

_LARGE_SHARE = 0.2
"""Of the live bytes."""
_LEAST_FROZEN = 16 * MiB
_NEARLY_FULL = 0.9
"""Past this share of the memory, a job that was still rising gains little by stranding less."""
_ABSURD = 4
"""One array of this many times all the memory is taken for a mistake, and not for a spike."""


def describe_growth(growth: Growth, holders: tuple[Holder, ...]) -> str:
    who = site_name(growth.site) if growth.site else "live memory"
    who += f", called from {site_name(growth.caller)}," if growth.caller else ""
    keeper = _keeper_of(growth, holders)
    return (
        f"{who} grows by {format_size(growth.per_step)} a step, "
        f"{format_size(growth.total)} in {counted(growth.steps, 'step')}"
        + (f", kept by {keeper.name}" if keeper else "")
    )


def _keeper_of(growth: Growth, holders: tuple[Holder, ...]) -> Holder | None:
    """That which has about as much from the same site."""
    alike = [each for each in holders if each.site == growth.site and each.size > growth.total / 2]
    return min(alike, key=lambda holder: abs(holder.size - growth.total), default=None)


def needless_memory(case: Case, live: int, growth: Growth | None) -> str | None:
    """A clause about arrays that the program need not keep, with its remedy.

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
        if not keeper and training.may_be_layers(case, growth.first):
            remedy += (
                ", unless the steps are a model's layers, which need a smaller batch, "
                "torch.no_grad() or activation checkpointing"
            )
        elif training.is_kept_by_autograd(case, growth.first, growth.total):
            remedy = (
                "look for a kept loss or output, since autograd's graph probably holds it, and "
                "use .item(), .detach() or torch.no_grad()"
            )
        return f"{describe_growth(growth, holders)}: {doubt}{remedy}"
    return None


def frozen_apart(case: Case) -> str | None:
    """A clause, for a job that had enough memory, if much of it went to graphs that share none."""
    stats, graphs = case.final.stats, case.final.graphs
    pools = {(graph.pool_id, graph.pool_id is None and graph.id) for graph in graphs}
    is_large = stats.frozen_bytes >= max(_LARGE_SHARE * stats.peak_reserved_bytes, _LEAST_FROZEN)
    return _frozen(stats.frozen_bytes) if is_large and len(pools) > 1 else None


def _frozen(size: int) -> str:
    return (
        f"graphs had frozen {format_size(size)}: close those that are no longer needed, or "
        "capture them with one pool id"
    )


def cause_of(case: Case, failure: Failure, trend: Trend, saved_by: list[str]) -> str:
    """A clause. `saved_by` are the settings under which a replay got past the failure."""
    need, ceiling = failure.live + failure.size, failure.ceiling
    frozen, stats = case.frozen_bytes, case.snapshot.stats
    if needless := needless_memory(case, failure.live, trend.growth):
        return needless
    if ceiling and need <= ceiling < need + frozen:
        return _frozen(frozen)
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
            f"{format_size(trend.spike_above)}: set {overflow_for(case, failure)}, so that the "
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


def overflow_for(case: Case, failure: Failure) -> str:
    """A budget costs nothing until it is used, and a trace may not show the top of the spike."""
    need = case.trace.peak_live if failure.in_replay else failure.live + failure.size
    least = max(need - (failure.ceiling or failure.live), 0) + failure.size
    least += case.final.stats.overflow_limit_bytes
    return f'overflow="{1 << ((4 * least - 1) // GiB).bit_length()}GiB"'
