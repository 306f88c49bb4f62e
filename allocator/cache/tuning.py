"""The policy's constants, each with the reason for its rule.

They trade footprint against driver calls and waits, and safety rests on none of them.
`tests/cache/test_tuning.py` turns each rule off, and shows a program that suffers for it.

Judge a change by `test_many_programs` in `benchmarks/test_footprint.py`, since any one trace's
figure is partly luck. A new rule should replace an old one.
"""

from dataclasses import dataclass

from allocator.support.sizes import GiB, KiB, MiB


@dataclass(frozen=True)
class Tuning:
    """The constants. A share is a fraction of the peak live bytes (see `policy.py`)."""

    # Short loops. A settled one stops calling the driver, and with chunks grows past the budget.

    short_loop: int = 128
    """A loop has at most this many large requests. To settle a longer one costs too much."""
    settling_pass: int = 3
    """A loop is settled from this pass on, since one repeat can be a coincidence."""

    # Trims

    routine_trim: int = 256
    """A trim within this many large requests of the last is routine, and keeps the peak live bytes.
    The program is about to need as much again, and a budget from nothing would release too early.
    """
    first_small_chunk: int = 512 * KiB
    """After a routine trim, a first small block that is tiny, such as a sum, gets a chunk of this
    size. The driver cuts that from memory that it has mapped already, in a fortieth of the time."""

    # The size of a new chunk

    packed_share: float = 0.0625
    """A chunk is made for three or four blocks if it stays within this share, to save driver calls.
    A chunk for two would be half empty as soon as they grew.
    """
    near_fit: float = 0.95
    """A request is taken for an array that keeps growing if it just fails to fit in free memory of
    this share of its size."""
    room_to_grow: float = 0.2
    """The chunk that such an array has outgrown is replaced by one that is this much too large."""
    spare_below_peak: float = 0.01
    """Unless the array sets a new peak since the last trim, that room is at most this share."""
    capture_growth: float = 2
    """A capture that has outgrown its blocks gets a chunk this many times the size that it needs.
    It can release none, so only geometric growth bounds their sum."""
    spare_share_of_room: float = 1 / 256
    """The spare bytes of a chunk or a dedicated page stay within this share of the room, so that a
    limit can be filled."""

    # Releasing chunks

    chunk_budget: float = 1.15
    """Growth past this share first releases free chunks, whose sizes the program has outgrown."""
    least_slack: int = 16 * MiB
    """Less free memory than this on the device is not worth a wait. With chunks, the budget is
    also at least this far above the peak live bytes."""
    least_release: float = 0.04
    """The smallest free chunks stay, up to this share, since a small release costs as much."""

    # Splitting chunks. While one block lives in a chunk, none of that chunk can be released.

    always_split: int = 32 * MiB
    """A chunk up to this size serves any block."""
    negligible_share: float = 0.08
    """Stranding this share is not worth a driver call to avoid."""
    oversize: int = 24
    """A free chunk this many times larger than a block is kept whole."""
    stranded_share: float = 0.35
    """A free chunk is also kept whole if splitting it would strand more than this share in all."""
    stranded_in_ceiling: int = 64
    """That rule causes most releases. So it spares a program that would strand no more than the
    limit, or the device, over this."""
    loosening: float = 0.001
    """With each release, `stranded_share` rises by this, so that a long job releases less often."""
    requests_per_release: int = 64
    """Releases that come more often ease those rules, since a chunk kept whole causes more.
    That calms a long cycle, and a loop in which no request repeats because it keeps its results."""
    releases_in_a_burst: int = 8
    """This many releases in quick succession are tolerated before the rules ease."""
    dwarfing: int = 4
    """A block this many times smaller than a chunk is not put in the free tail after an array that
    fills most of it. If it outlived that array, the chunk could not take a slightly larger one."""

    # Taking other streams' memory, which needs a wait for the device

    hoard_share: float = 3
    """Past this share, other streams' memory is taken even if those streams are busy."""
    least_hoard: int = 64 * MiB
    losses_tolerated: int = 2
    """A busy stream keeps its memory once it has lost it this often, so streams do not thrash."""
    few_streams: int = 3
    """Up to this many idle streams in a short loop each keep their own, so that it never waits."""
    stall_share: float = 0.1
    """Optional waits that hold up several streams, or take their memory, get this share of time."""
    serial_turns: int = 16
    """If each of this many streams in a row has finished when the next one misses, the program is
    waiting for each in turn. They then share as one stream would, whatever time that takes."""
    least_serial: int = 64 * MiB
    """Streams count as serial only if a request this large comes now and then. Kernels on smaller
    arrays end that soon even if nothing waits for them.
    """
    full_stall_credit: int = GiB
    """Sharing may run ahead of `stall_share` by a credit of 10 ms. A cache that has reserved less
    than this has less to save, so it gets only that part of the credit, and grows sooner.
    """
    blocks_unshared: int = 3
    """While the time for stalls is spent, every stream must grow for itself. So virtual growth
    makes room for this many blocks at once, in large pages, up to half of the peak live bytes.
    """
    streams_remembered: int = 1024

    # Waiting for the device when that only saves memory

    patience: float = 0.4
    """The most seconds that such a wait may take. The bound halves with each wait in vain."""
    patience_regained: float = 0.02
    """The bound comes back by this much each second, which limits the share of time wasted."""

    # Leaving the driver some memory

    headroom: int = 512 * MiB
    """When the driver has less than this and the cache has this much free, the cache releases it.
    """
    headroom_in_device: int = 32
    """The headroom is at most the device's memory over this."""
    headroom_backoff: int = 4
    """Each such release needs this many times more free memory than the last, until a trim."""

    # Virtual growth

    page_budget: float = 1.02
    """Growth past this share moves free pages of the request's size class."""
    page_leeway: float = 0.04
    """Growth this much further takes the pages of other classes, which soon want them back."""
    least_page_slack: int = 4 * MiB
    """In virtual growth, the budget is at least this far above the peak live bytes."""
    slack_for_a_block: int = MiB
    """A small program gets up to twice that slack: its leeway, and this much for each live block,
    which is what whole pages leave unused anyway."""
    least_dedicated: int = 16 * MiB
    """Within the budget, a block this large gets one page of its own size in place of many. Between
    routine trims, which release every page again, so does any block that would need two."""
    dedicated_releases: int = 8
    """A dedicated page cannot move, and its release needs a wait. So after this many such waits
    since the last trim, sizes count as changing, and no more dedicated pages are made."""
    gaps_kept: int = 32
    """When the pages of a growing array move, a gap of unmapped addresses is left, into which its
    place can extend. Growth looks at this many gaps, so that as many arrays can grow side by side.
    """
    blocks_ahead: int = 8
    """Growth makes room for this many blocks, within `packed_share` and a quarter of the budget
    that is left."""
    largest_page: int = 16 * MiB
    """Pages are at most this large, since a live block strands the rest of those at its ends."""
    pages_in_block: int = 4
    """A block smaller than this many of the largest pages so far would strand too much of them. It
    is medium, and lies in the smallest pages."""
    exempt_share: float = 0.25
    """Some medium blocks lie in large pages after all, as long as a page for each stays within this
    share. Each must be as large as a page. Once large blocks have taken medium ones' pages, a
    quarter of a page will do, or else the small pages would go to and fro."""
    pages_in_peak: int = 40
    """A page is no larger than the peak live bytes over this. A driver call costs the same for any
    size, but a large page is less often wholly free.
    """
    pages_in_tag: int = 16
    """A tag grows by pages of up to this fraction of what it has taken for the size class, whatever
    the request. Offloading a page takes as long in driver calls as copying 10 MiB does."""
    largest_tagged_page: int = 64 * MiB
    """Larger pages would save no more time, and the last one is mostly unused."""
    pages_in_ceiling: int = 1024
    """A page is no larger than the limit, or the device, over this."""
    least_range: int = 16 * GiB
    most_stale: int = 4096
    """Stale mappings cost no memory. Past this many, removing them is worth a wait."""
    most_ranges: int = 16
    """Removing stale mappings is also worth a wait once this many ranges have been used up."""

    # Captures and graphs

    least_shared_block: int = 64 * KiB
    """Smaller blocks are never scratch, since one that outlived its capture would cost a page."""
    private_allowance: int = MiB
    """For the same reason, a stream's first blocks in a capture are private up to this total."""
    least_large_scratch: int = 2 * MiB
    """In an ordered pool, smaller blocks lie apart from the others, so that results fill pages."""
    pages_in_scratch: int = 64
    """A new page of scratch is no larger than the capture's scratch so far over this. Large pages
    save driver calls, but one with a survivor in it has to be replaced by small ones."""
    pages_in_ordered_scratch: int = 4096
    """The same for an ordered pool, whose pages stand in for each other only if they have one size.
    A graph of PyTorch's that asks for no pool is usually alone, and keeps the larger pages."""
    least_scratch_range: int = 4 * GiB
    least_retired: int = 16 * MiB
    """Growth waits for the device to release the free pages of dead graphs, from this much on."""
    least_spare: int = 4 * MiB
    """A graphed function releases what its warm-up cached, if that is more than this."""


TUNING = Tuning()
"""Each cache reads this as it opens."""
