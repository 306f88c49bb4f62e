"""What the cache asks of a source."""

from typing import Protocol

from allocator.heap import Arena
from allocator.memory.inventory import Request


class Source(Protocol):
    """Adds idle memory to the heap, and takes it away again. The caller holds the cache's lock.

    Each method that adds memory returns False if there is no room. A frozen arena is given none:
    the memory is left clean, so that a graph freezes only the blocks that it takes.
    """

    @property
    def ready(self) -> bool:
        """False while it is in mid-change, which a memory hook that allocates can find it in."""

    def preallocate(self, request: Request) -> bool:
        """Add the request's size for every arena to use, which `shed` will leave alone."""

    def grow(self, request: Request) -> bool:
        """Give the request's arena an idle block that fits, in the way that the policy advises."""

    def grow_at_any_cost(self, request: Request) -> bool:
        """The same when memory has run out, taking as little as will do."""

    def release(self, arena: Arena | None = None) -> None:
        """Give the driver all that is idle and, if an arena is given, usable by it."""

    def shed(self, *, optional: bool) -> None:
        """Give the driver all that is idle, other than what was preallocated.

        If that is optional, the device has just been idle, and this stops if it no longer is.
        """

    def audit(self) -> str | None:
        """The first broken invariant of its own, or None."""
