"""Every constant that trades footprint against driver calls and waits. Safety rests on none."""

from dataclasses import dataclass

from allocator.support.sizes import GiB, KiB, MiB


@dataclass(frozen=True)
class Tuning:
    """A share is a fraction of the demand: the most that was live at once since the last trim.

    `tests/test_tuning.py` turns each rule off, and shows a program that suffers for it.
    """

    # The size of a new chunk

    packed_share: float = 0.125
    """A chunk is made for up to four blocks while it stays within this, to save driver calls."""
    loop_chunk_share: float = 0.5
    """A repeat that misses gets a chunk this large, so that its loop soon stops growing."""
    size_steps: int = 8
    """Once chunks have been released, sizes are changing. A chunk is then rounded up to one of
    this many steps between powers of two, so that a slightly larger block will fit too."""
    spare_share_of_room: float = 1 / 256
    """A chunk's spare bytes stay within this share of the room, so that a limit can be filled."""

    # Releasing chunks

    chunk_budget: float = 1.25
    """Growth past this share first releases idle chunks, whose sizes the program has outgrown."""
    least_slack: int = 16 * MiB
    """Less idle memory than this is never worth a wait for the device."""
    regrets: int = 2
    """A size stops causing releases once its chunk was this often released and then needed. That
    catches loops in which no request is a repeat, as when each pass keeps a result."""
    loosening: float = 0.1
    """A budget rises by this share at each step, so that a long job stops stalling."""
    most_loosening: float = 0.5
    releases_per_loosening: int = 100

    # Splitting chunks. While one block lives in a chunk, none of that chunk can be released.

    always_split: int = 32 * MiB
    """A chunk up to this size serves any block."""
    negligible_share: float = 0.08
    """Stranding this much is not worth a driver call to avoid."""
    least_oversize: int = 4
    """An idle chunk this many times larger than a block is kept whole."""
    most_oversize: int = 32
    """That factor doubles with each release up to this, since a chunk kept whole causes more."""
    in_use_budget: float = 1.2
    """An idle chunk is kept whole if it would take the chunks with live blocks past this share."""
    dwarfing: int = 16
    """A block this many times smaller than a chunk keeps out of the headroom after the array that
    fills most of it. If it outlived that array, the chunk could not take a slightly larger one."""

    # Taking other streams' memory, which needs a wait for the device

    hoard_share: float = 3
    """Past this share it is taken even if those streams are busy."""
    least_hoard: int = 64 * MiB
    losses_tolerated: int = 2
    """A stream whose memory was taken this often keeps its own, so that streams do not thrash."""
    streams_remembered: int = 1024

    # Waiting for the device when that only saves memory

    patience: float = 0.4
    """The most seconds that it may take. That halves with each wait in vain."""
    patience_regained: float = 0.02
    """It comes back at this many seconds for each second, which bounds the share that is wasted."""

    # Leaving the driver some memory

    headroom: int = 512 * MiB
    """When the device has less free and this much is idle, the next allocation releases that."""
    headroom_in_device: int = 32
    """Nor is it more than the device over this."""
    headroom_backoff: int = 4
    """Each such release needs this many times more idle memory than the last, until a trim."""

    # Virtual growth

    page_budget: float = 1.09
    """Growth past this share moves idle pages. A move is cheap, but not free."""
    least_page_slack: int = 8 * MiB
    moved_per_loosening: int = 64
    """That budget loosens by half a step each time that this many times the demand has moved."""
    repeats_in_a_loop: int = 32
    """This many repeats in a row show a loop, as does one repeat that misses twice."""
    loop_growth_share: float = 0.125
    """A loop that misses grows by this much and moves nothing, so that its addresses settle."""
    pages_in_demand: int = 48
    """A page is no larger than the demand over this. A driver call costs the same for any size,
    but a large page is less often wholly idle."""
    pages_in_ceiling: int = 1024
    """Nor is it larger than the limit or the device over this."""
    least_range: int = 16 * GiB
    most_stale: int = 4096
    """Stale mappings cost no memory. Past this many, removing them is worth a wait."""
    most_ranges: int = 16
    """So it is when this many ranges have been used up."""

    # Graphs

    least_shared_block: int = 64 * KiB
    """Smaller blocks are never scratch, since one that outlived its capture would cost a page."""
    private_allowance: int = MiB
    """For the same reason, a branch's first blocks are private up to this total."""
    least_scratch_range: int = 4 * GiB
    least_retired: int = 16 * MiB
    """Growth waits for the device to release the idle pages of dead graphs, from this much on."""
    least_shed: int = 4 * MiB
    """A graphed function releases what its warm-up cached, if that is more than this."""


TUNING = Tuning()
"""Each cache reads this as it opens."""
