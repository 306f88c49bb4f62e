"""The ways in which real machines differ, which the simulator can be told to copy."""

from collections.abc import Set
from dataclasses import dataclass

from allocator.backends.page_trial import PageFlags


@dataclass(frozen=True)
class Machine:
    """The default is the most capable: every device is a peer, and every kind of page maps."""

    unmappable: Set[PageFlags] = frozenset()
    """Pages with these flags are advertised and can be made, but not mapped, as on WSL2."""
    has_peer_access: bool = True
    """Without it, a plain copy of a page to another device fails."""
    most_peers: int | None = None
    """A page cannot be granted to more. It is 8 on PCIe."""
