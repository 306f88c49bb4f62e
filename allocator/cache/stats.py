"""The figures that describe one device's memory. `docs/statistics.md` defines each of them.

Most figures are sums over the table of blocks in `survey.py`, so the allocating path keeps no
counter for them, and they cannot disagree with a snapshot. The rest are `COUNTERS`: the peaks and
the counts of calls, which the cache keeps and a saved snapshot stores.

In every `Usage`, reserved = allocated + frozen + pending + free. Each `by_` mapping of a `Stats`
puts every block in exactly one group, so its groups add up to the total.

`Stats` and `Usage` are immutable, and can be pickled to another process that runs the same release.
The form to store is `to_dict()`.

Nothing here takes a lock. The cache copies the table and the counters together, under its own.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allocator.cache.inventory import Location
from allocator.cache.survey import Rows
from allocator.heap import State
from allocator.heap.events import NO_STREAM
from allocator.support import tables
from allocator.support.sizes import format_size

_DERIVED = ("rounding_bytes", "fragmentation")
_LABELS = {"fragmentation": "fragmentation of what is free"}
_COLUMNS = ("reserved", "allocated", "frozen", "pending", "free", "stranded")
_RARE = [
    f"{name}_bytes"
    for name in (
        "host",
        "discarded",
        "peak_host",
        "kept_host",
        "overflow",
        "overflow_limit",
        "library",
    )
]
"""The printed table leaves these figures out while they are 0."""


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The figures for some of a device's memory. Reserved = allocated + frozen + pending + free."""

    __module__ = "allocator"  # Pickles then name the public path, which never changes.

    reserved_bytes: int = 0
    """The bytes that were taken from the driver."""
    allocated_bytes: int = 0
    """The bytes in live arrays, after padding and rounding."""
    requested_bytes: int = 0
    """The bytes that the live arrays asked for."""
    frozen_bytes: int = 0
    """The bytes that are held only for graphs."""
    pending_bytes: int = 0
    """The freed bytes that wait for a stream, or for the end of an open capture."""
    free_bytes: int = 0
    stranded_bytes: int = 0
    """The free bytes in chunks or pages that cannot be released."""
    largest_free_block: int = 0
    free_blocks: int = 0
    host_bytes: int = 0
    """The bytes in pages on the host, which no figure above counts."""
    discarded_bytes: int = 0
    """The bytes in pages that have no memory until they are restored."""

    @property
    def rounding_bytes(self) -> int:
        """The bytes that alignment and padding waste."""
        return self.allocated_bytes - self.requested_bytes

    @property
    def fragmentation(self) -> float:
        """The ratio 1 - largest free block / free bytes, or 0 with nothing free."""
        return 1 - self.largest_free_block / self.free_bytes if self.free_bytes else 0.0

    def to_dict(self) -> dict[str, Any]:
        """Return every figure, in types that survive a trip through JSON."""
        names = [each.name for each in fields(Usage)]
        return {name: getattr(self, name) for name in (*names, *_DERIVED)}


@dataclass(frozen=True, kw_only=True)
class Stats(Usage):
    """One device's figures at one instant. Each `by_` mapping divides all of its reserved bytes."""

    __module__ = "allocator"

    device: int
    limit_bytes: int = 0
    """The cap on reserved bytes and `library_bytes` together, or 0."""
    library_bytes: int = 0
    """The bytes in the library handles that captures have made, which come straight from the
    driver.
    """
    peak_reserved_bytes: int = 0
    peak_allocated_bytes: int = 0
    peak_requested_bytes: int = 0
    allocs: int = 0
    frees: int = 0
    cache_misses: int = 0
    """The number of allocations that needed the driver."""
    retries: int = 0
    """The number of requests that found no room at first."""
    failures: int = 0
    """The number of requests that ended in OutOfMemoryError."""
    driver_allocs: int = 0
    driver_frees: int = 0
    page_moves: int = 0
    """The number of times that a free page was mapped at a new address."""
    device_waits: int = 0
    """The number of waits for the device, so that memory could change streams or be unmapped."""
    peak_host_bytes: int = 0
    kept_host_bytes: int = 0
    """The part of `host_bytes` that `restore(keep_host=True)` has kept. No `by_` group has it."""
    overflow_bytes: int = 0
    """The host bytes of all the allocator's devices that count against `overflow`."""
    overflow_limit_bytes: int = 0
    by_size: dict[str, Usage] = field(hash=False)
    """The figures for "small" and for "large" blocks."""
    by_stream: dict[int | None, Usage] = field(hash=False)
    """The figures by `stream.ptr`, with None for what belongs to no stream."""
    by_pool: dict[int | None, Usage] = field(hash=False)
    """The figures by the pool id of the allocating capture, with None for everything else."""
    frozen_bytes_by_pool: dict[int | None, int] = field(hash=False)
    """The frozen bytes by pool id, or None for no pool. A block that two pools froze is in both."""
    shared_bytes_by_pool: dict[int, int] = field(hash=False, default_factory=dict)
    """By pool id, the bytes on the device that more than one of its graphs use."""
    free_histogram: dict[int, int] = field(hash=False)
    """For each power of two n, the number of free blocks with a size from n up to 2n."""
    by_tag: dict[str | None, Usage] = field(hash=False, default_factory=dict)
    """The figures by tag, with None for what has no tag."""

    @property
    def cache_hits(self) -> int:
        return self.allocs - self.cache_misses

    @property
    def driver_calls(self) -> int:
        return self.driver_allocs + self.driver_frees + self.page_moves

    def to_dict(self) -> dict[str, Any]:
        """Return every figure, in types that survive a trip through JSON. Keys become text."""

        def plain(value: Any) -> Any:
            if isinstance(value, dict):
                return {str(key).lower(): plain(each) for key, each in value.items()}
            return value.to_dict() if isinstance(value, Usage) else value

        names = [*(each.name for each in fields(self)), *_DERIVED, "cache_hits", "driver_calls"]
        untagged = "" if "none" in self.by_tag else "none"
        by_tag = {tag or untagged: usage.to_dict() for tag, usage in self.by_tag.items()}
        return {name: plain(getattr(self, name)) for name in names} | {"by_tag": by_tag}

    def __str__(self) -> str:
        return tables.as_text(self._tables())

    def _repr_html_(self) -> str:
        return tables.as_html(self._tables())

    def _tables(self) -> list[tables.Table]:
        stranded = self.stranded_bytes / (self.reserved_bytes or 1)
        totals = [[f"device {self.device}: stranded share of reserved", f"{stranded:.1%}"]]
        for name, value in self.to_dict().items():
            if name != "device" and not isinstance(value, dict) and (value or name not in _RARE):
                label = _LABELS.get(name) or name.removesuffix("_bytes").replace("_", " ")
                totals.append([label, _cell(name, value)])
            if name == "frozen_bytes":
                for pool_id, size in self.frozen_bytes_by_pool.items():
                    totals.append([f"  in {_pool_name(pool_id)}", format_size(size)])
                for pool_id, size in self.shared_bytes_by_pool.items():
                    totals.append([f"shared in {_pool_name(pool_id)}", format_size(size)])
        groups = [*self.by_size.items()]
        groups += [(stream_name(stream), usage) for stream, usage in self.by_stream.items()]
        if self.by_pool.keys() - {None}:
            groups += [(_pool_name(pool_id), usage) for pool_id, usage in self.by_pool.items()]
        if self.by_tag.keys() - {None}:
            groups += [(tag_name(tag), usage) for tag, usage in self.by_tag.items()]
        columns = [*_COLUMNS, *(n for n in ("host", "discarded") if getattr(self, f"{n}_bytes"))]
        parts = [["", *columns]] + [
            [label, *(format_size(getattr(usage, f"{name}_bytes")) for name in columns)]
            for label, usage in groups
        ]
        bins = [["free blocks from", "count"]]
        bins += [[format_size(size), f"{count:,}"] for size, count in self.free_histogram.items()]
        return [totals, parts, bins] if self.free_histogram else [totals, parts]


COUNTERS = tuple(each.name for each in fields(Stats)[len(fields(Usage)) :] if each.default == 0)
"""The names of the figures that the blocks alone do not give."""


def measure(
    device: int,
    rows: Rows,
    counters: Mapping[str, int],
    frozen_by_pool: dict[int | None, int],
    tags: Mapping[int, str | None],
    shared_by_pool: dict[int, int] | None = None,
) -> Stats:
    """Add up a table of blocks. `tags` gives the tag of each zone that the rows name."""
    free_sizes = rows["size"][(rows["state"] == State.FREE) & (rows["location"] == Location.DEVICE)]
    names = [None, *sorted({tag for tag in tags.values() if tag is not None})]
    numbers = {name: number for number, name in enumerate(names)}
    tag_of_zone = np.zeros(max(tags, default=0) + 1, int)
    tag_of_zone[list(tags)] = [numbers[tag] for tag in tags.values()]
    exponents, counts = np.unique(np.frexp(free_sizes)[1], return_counts=True)
    by_size = _usage_by(rows, rows["large"])
    total = _usage_by(rows, np.zeros(len(rows), int)).get(0, Usage())
    return Stats(
        **vars(total) | {"host_bytes": total.host_bytes + counters.get("kept_host_bytes", 0)},
        **counters,
        device=device,
        by_size={"small": by_size.get(0, Usage()), "large": by_size.get(1, Usage())},
        by_stream={
            None if stream == NO_STREAM else stream: usage
            for stream, usage in _usage_by(rows, rows["stream"]).items()
        },
        by_pool={pool or None: usage for pool, usage in _usage_by(rows, rows["pool"]).items()},
        frozen_bytes_by_pool=frozen_by_pool,
        shared_bytes_by_pool=shared_by_pool or {},
        free_histogram={1 << int(e) - 1: int(n) for e, n in zip(exponents, counts, strict=True)},
        by_tag={names[n]: each for n, each in _usage_by(rows, tag_of_zone[rows["zone"]]).items()},
    )


def _usage_by(rows: Rows, keys: NDArray[Any]) -> dict[int, Usage]:
    """Add up the rows in groups, of which `keys` names one for each row."""
    order = np.argsort(keys, kind="stable")
    labels, starts = np.unique(keys[order], return_index=True)
    sizes, location = rows["size"][order], rows["location"][order]
    located = {each: np.where(location == each, sizes, 0) for each in Location}
    size = located[Location.DEVICE]
    state = np.where(size > 0, rows["state"][order], State.VACANT)
    in_state = {each: np.where(state == each, size, 0) for each in State}
    summed = {
        "reserved_bytes": size,
        "allocated_bytes": in_state[State.ALLOCATED],
        "requested_bytes": np.where(state == State.ALLOCATED, rows["requested"][order], 0),
        "frozen_bytes": in_state[State.FROZEN],
        "pending_bytes": in_state[State.PENDING],
        "free_bytes": in_state[State.FREE],
        "stranded_bytes": np.where(size > 0, rows["stranded"][order], 0),
        "free_blocks": (state == State.FREE).astype(int),
        "host_bytes": located[Location.HOST],
        "discarded_bytes": located[Location.DISCARDED],
    }
    figures = {name: np.add.reduceat(each, starts).tolist() for name, each in summed.items()}
    figures["largest_free_block"] = np.maximum.reduceat(in_state[State.FREE], starts).tolist()
    usages = [Usage(**{name: figures[name][i] for name in figures}) for i in range(len(labels))]
    return dict(zip(map(int, labels), usages, strict=True))


def stream_name(stream: int | None) -> str:
    return "no stream" if stream is None else f"stream {stream:#x}" if stream else "default stream"


def tag_name(tag: str | None) -> str:
    return "no tag" if tag is None else f"tag {tag!r}"


def _pool_name(pool_id: int | None) -> str:
    return f"pool {pool_id}" if pool_id else "no pool"


def _cell(name: str, value: int) -> str:
    if name == "fragmentation":
        return f"{value:.1%}"
    if name == "limit_bytes" and not value:
        return "none"
    return format_size(value) if name.endswith(("_bytes", "_block")) else f"{value:,}"
