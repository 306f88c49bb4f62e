"""The figures that describe one device's memory."""

from dataclasses import dataclass, fields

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
    """Freed, and waiting for a stream."""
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

    @property
    def fragmentation(self) -> float:
        """1 - largest free block / free bytes, or 0 with nothing free."""
        return 1 - self.largest_free_block / self.free_bytes if self.free_bytes else 0.0

    def __str__(self) -> str:
        rows = {}
        for field in fields(self):
            value = getattr(self, field.name)
            label = field.name.removesuffix("_bytes").replace("_", " ")
            is_size = field.name.endswith(("_bytes", "_block"))
            rows[label] = format_size(value) if is_size else f"{value:,}"
        rows["limit"] = rows["limit"] if self.limit_bytes else "none"
        rows["fragmentation"] = f"{self.fragmentation:.1%}"
        return "\n".join(f"{label:<20}{text:>14}" for label, text in rows.items())
