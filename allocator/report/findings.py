"""The sentences below a report's headline: what the memory was at its moment, and who held it.

Each states a measurement, and gives no advice. One that accounts for too little of the memory to
matter is left out.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from allocator.diagnostics.records import counted
from allocator.report.case import Case, Share
from allocator.report.wording import OURS, PYTORCHS, site_name
from allocator.support.call_sites import BACKWARD_PASS
from allocator.support.sizes import MiB, format_size

_MOST_HOLDERS = 3
_LEAST_PART, _LEAST_SHARE, _LEAST_STRANDED_SHARE = 0.01, 0.05, 0.1
"""The least that is worth saying of the reserved bytes, of a holder, and of what a site strands."""
_LEAST_STRANDED = 16 * MiB


def findings(case: Case, shares: list[Share], cause: str) -> list[str]:
    """Return the findings, without what the headline's `cause` has said already."""
    when = "" if case.snapshot is case.final else "At the end, "
    holders = [
        when + str(each if case.failure or each.kind != "cache" else replace(each, kind="variable"))
        for each in case.holders[:_MOST_HOLDERS]
        if each.size >= _LEAST_SHARE * case.final.stats.requested_bytes
        and not (each.name in cause and format_size(each.size) in cause)
    ]
    return [
        *_where_it_went(case),
        *_what_left_the_device(case),
        *holders,
        *_who_holds_the_most(case, shares),
        *_who_strands_the_most(case, shares),
        *_what_is_counted(case),
    ]


def _where_it_went(case: Case) -> Iterator[str]:
    stats, calls = case.snapshot.stats, PYTORCHS if case.is_pytorchs else OURS
    parts = {
        "live": stats.requested_bytes,
        "lost to rounding": stats.rounding_bytes,
        "frozen by graphs": stats.frozen_bytes,
        "pending": stats.pending_bytes,
        "free but stranded beside other blocks": stats.stranded_bytes,
        f"free, which {calls.trim} would release": stats.free_bytes - stats.stranded_bytes,
    }
    least = max(_LEAST_PART * stats.reserved_bytes, 1)
    listed = ", ".join(f"{format_size(n)} {name}" for name, n in parts.items() if n >= least)
    reserved = f"{case.moment.capitalize()}, {format_size(stats.reserved_bytes)} was reserved"
    if listed == f"{format_size(stats.reserved_bytes)} live":
        yield f"{reserved}, and all of it was live."
    else:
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
        yield f"{format_size(stats.discarded_bytes)} had been discarded, and needs `restore()`."


def _who_holds_the_most(case: Case, shares: list[Share]) -> Iterator[str]:
    """Name the largest call site, and say how much has none, since that may be far more."""
    total, calls = sum(share.size for share in shares), PYTORCHS if case.is_pytorchs else OURS
    unknown = sum(share.size for share in shares if share.site is None)
    nodes = [share for share in shares if share.site and share.site.filename == BACKWARD_PASS]
    top = next((share for share in shares if share.site and share not in nodes), Share())
    backward = sum(share.size for share in nodes)
    least, most = max(_LEAST_SHARE * total, 1), max(top.size, backward)
    if unknown >= least:
        yield (
            f"The call site of {format_size(unknown)}, {unknown / total:.0%} of the memory in use, "
            f"is unknown. To see which lines are to blame, use {calls.record_sites}."
        )
    if most < least:
        return
    among = " of the rest" if unknown > most else ""
    if backward > top.size:
        blocks = counted(sum(share.blocks for share in nodes), "block")
        node = next((share for share in nodes if share.site and share.site.name), None)
        part = (
            f", {format_size(node.size)} of it in `{node.site.name}`" if node and node.site else ""
        )
        yield f"The backward pass held the most{among}: {format_size(backward)} in {blocks}{part}."
    else:
        yield (
            f"{site_name(top.site)} held the most{among}: {format_size(top.size)} in "
            f"{counted(top.blocks, 'block')}.{_under(top)}"
        )


def _under(share: Share) -> str:
    """Return a sentence on the libraries' functions that allocated the most under a line."""
    large = Counter({f: n for f, n in share.by_function.items() if n >= _LEAST_SHARE * share.size})
    parts = [f"{site_name(f)} allocated {format_size(n)}" for f, n in large.most_common(2)]
    return f" Under that line, {', and '.join(parts)}." if parts else ""


def _who_strands_the_most(case: Case, shares: list[Share]) -> Iterator[str]:
    worst = max((each for each in shares if each.site), key=lambda s: s.stranded, default=Share())
    least = max(_LEAST_STRANDED_SHARE * case.snapshot.stats.reserved_bytes, _LEAST_STRANDED)
    if worst.stranded >= least:
        yield (
            f"{site_name(worst.site)} stranded the most: its {format_size(worst.size)} kept "
            f"{format_size(int(worst.stranded))} of free memory from being released."
        )


def _what_is_counted(case: Case) -> Iterator[str]:
    """Yield warnings about figures that a reader might compare with the wrong ones."""
    if not case.has_history:
        if case.is_pytorchs:
            yield "The reserved figures here are PyTorch's own."
        return
    if case.is_pytorchs:
        ours = [
            case.player.play({**case.options, "growth": growth, "limit": 0}).stats
            for growth in ("chunks", "virtual")
        ]
        chunks, virtual = (format_size(stats.peak_reserved_bytes) for stats in ours)
        yield (
            f"The reserved figures here are PyTorch's own, and peak at "
            f"{format_size(int(case.timeline.reserved.max()))}. In a replay, `allocator run "
            f"--torch` would reserve {chunks}, or {virtual} with `--growth virtual`."
        )
    if not case.trace.earlier:
        return
    later, peak = case.final._trace(with_earlier=False), case.trace.peak_live
    if peak - later.peak_live >= _LEAST_PART * peak:
        without = (
            f"gives {format_size(later.peak_live)}" if len(later.events) else "has no requests"
        )
        hint = " More events, as by `--max-events`, would show how those came to be."
        yield (
            f"The peak of {format_size(peak)} live counts {counted(case.trace.earlier, 'block')} "
            "older than the events, as `allocator replay --include-earlier` does. Without that "
            f"flag it leaves them out, and {without}.{'' if case.is_pytorchs else hint}"
        )
