"""An allocator's options, checked once and turned into bytes for each device.

A size may be a percentage of the device, and building an allocator must not start CUDA. So
`parse_settings` checks every option at once, and returns a function that makes a device's
`Settings` when that device is first used. `Allocator` documents each option.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, TypeVar, get_args

from allocator.support.sizes import Size, in_bytes, parse_size

Growth = Literal["chunks", "virtual"]
Supply = Growth | Literal["upstream"]
Release = Literal["adaptive", "on_demand", "before_growth", "after_free", "never"]
Choice = TypeVar("Choice")


@dataclass
class Settings:
    """The options of `Allocator` for a device of `capacity` bytes. Only `limit` ever changes."""

    capacity: int
    growth: Growth
    limit: int
    release: Release
    alignment: int
    padding: int
    small_threshold: int
    page_size: int | None
    chunk_size: int | None
    preallocate: int
    small_chunk_size: int | None
    small_preallocate: int
    overflow: int = 0
    has_upstream: bool = False
    debug: bool = False

    @property
    def guard(self) -> int:
        """The least number of guard bytes on either side of each array."""
        return max(self.alignment, 256) if self.debug else 0

    @property
    def supply(self) -> Supply:
        return "upstream" if self.has_upstream else self.growth

    def as_options(self) -> dict[str, Any]:
        """Return the keywords for an allocator like this one, on the driver's memory."""
        left_out = "capacity", "has_upstream", "debug"
        return {name: value for name, value in vars(self).items() if name not in left_out}


def one_of(name: str, value: Choice, choices: tuple[Choice, ...]) -> Choice:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of seconds, got {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"{name} must be 0 seconds or more, got {value!r}")
    return float(value)


def _limit(limit: object) -> Size:
    if limit is not None:
        return parse_size("limit", limit)
    return parse_size("CUPY_GPU_MEMORY_LIMIT", os.environ.get("CUPY_GPU_MEMORY_LIMIT") or 0)


def parse_alignment(value: object) -> int:
    alignment = parse_size("alignment", value)
    if not isinstance(alignment, int) or alignment not in (1 << n for n in range(6, 13)):
        raise ValueError(f"alignment must be a power of two from 64 to 4096, got {value!r}")
    return alignment


def parse_settings(
    *, growth: Growth, limit: object, release: Release, alignment: object, **sizes: object
) -> Callable[[int], Settings]:
    """Check the options now, and return the function that applies them to a device's capacity."""
    one_of("growth", growth, get_args(Growth))
    one_of("release", release, get_args(Release))
    parsed_limit = _limit(limit)
    parsed_alignment = parse_alignment(alignment)
    parsed = {
        name: parse_size(name, value)
        for name, value in sizes.items()
        if value is not None or not name.endswith("_size")
    }

    def for_capacity(capacity: int) -> Settings:
        size = {name: in_bytes(value, capacity) for name, value in parsed.items()}
        chunk_size = size.get("chunk_size")
        return Settings(
            capacity=capacity,
            growth=growth,
            # Like CuPy's pool, this heeds a variable that is set before the device's first use.
            limit=in_bytes(_limit(limit) or parsed_limit, capacity),
            release=release,
            alignment=parsed_alignment,
            padding=size["padding"],
            small_threshold=size["small_threshold"],
            page_size=size.get("page_size"),
            chunk_size=chunk_size,
            preallocate=size["preallocate"],
            small_chunk_size=size.get("small_chunk_size", chunk_size),
            small_preallocate=size["small_preallocate"],
            overflow=size.get("overflow", 0),
        )

    return for_capacity
