"""The figures that describe one device's memory."""

from dataclasses import dataclass, field, fields

from allocator.core.sizes import format_size


@dataclass(frozen=True, kw_only=True)
class Stats:
    """One consistent reading, in which reserved = allocated + frozen + pending + free."""

    device: int
    requested_bytes: int
    """What the live arrays asked for."""
    allocated_bytes: int
    """The same, after padding and rounding."""
    frozen_bytes: int
    """Held only for graphs."""
    pending_bytes: int
    """Freed, and waiting for a stream or for the scan of an open capture."""
    free_bytes: int
    reserved_bytes: int
    """Taken from the driver."""
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    limit_bytes: int
    """The cap on reserved bytes, or 0."""
    largest_free_block: int
    stranded_bytes: int
    """Free, but in a chunk that cannot be released."""
    free_blocks: int
    allocs: int
    frees: int
    driver_allocs: int
    driver_frees: int
    device_waits: int
    """Waits for the device so that memory could change streams."""
    frozen_bytes_by_pool: dict[int | None, int] = field(hash=False)
    """By pool id, with None for graphs in no pool. A block frozen by two pools is in both."""

    @property
    def fragmentation(self) -> float:
        """1 - largest free block / free bytes, or 0 with nothing free."""
        return 1 - self.largest_free_block / self.free_bytes if self.free_bytes else 0.0

    def __str__(self) -> str:
        rows = {}
        for name in (each.name for each in fields(self) if each.type is int):
            value, is_size = getattr(self, name), name.endswith(("_bytes", "_block"))
            label = name.removesuffix("_bytes").replace("_", " ")
            rows[label] = format_size(value) if is_size else f"{value:,}"
            if name == "frozen_bytes":
                for pool_id, size in self.frozen_bytes_by_pool.items():
                    rows[f"  in pool {pool_id}" if pool_id else "  in no pool"] = format_size(size)
        rows["limit"] = rows["limit"] if self.limit_bytes else "none"
        rows["fragmentation"] = f"{self.fragmentation:.1%}"
        return "\n".join(f"{label:<20}{text:>14}" for label, text in rows.items())
