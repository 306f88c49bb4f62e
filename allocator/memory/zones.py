"""Zones: the sets of ranges that serve one tag from one kind of memory."""

from dataclasses import dataclass, field
from enum import IntEnum


class Location(IntEnum):
    """What is behind a page's addresses."""

    DEVICE = 0
    HOST = 1
    DISCARDED = 2
    """Nothing, until a restore."""
    LENT = 3
    """Nothing, until the next launch of a graph whose scratch it is."""

    @property
    def has_memory(self) -> bool:
        return self <= Location.HOST


@dataclass(frozen=True, eq=False)
class Zone:
    """Its idle blocks serve only its own requests. The heap knows it by its number.

    A zone that is not on the device can have some pages that are, if a move stopped part-way.
    """

    tag: str | None
    location: Location
    number: int
    on_device: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "on_device", self.location is Location.DEVICE)

    @property
    def is_discarded(self) -> bool:
        return self.location is Location.DISCARDED


MAIN = Zone(None, Location.DEVICE, 0)
"""Where requests with no tag are served. Only this zone has chunks."""
