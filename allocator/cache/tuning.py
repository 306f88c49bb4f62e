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
    """The constants. A share is a fraction of the peak live bytes since the last trim."""

    # Short loops. For a settled one, the cache grows past its budget until the loop stops missing.

    short_loop: int = 128
    """A loop has at most this many large requests. To settle a longer one costs too much."""
    settling_pass: int = 3
    """A loop is settled from this pass on, since one repeat can be a coincidence."""
    loops_trusted: int = 2
    """After this many settled loops, each must last twice as long as the last to be settled.
    Otherwise a program that changes its sizes every few passes would grow for each.
    """
    loop_growth_share: float = 0.25
    """A settled loop grows by this share at a time. An array that it carries over lands somewhere
    new in each pass, and would otherwise cause misses long afterwards.
    """

    # The size of a new chunk

    packed_share: float = 0.0625
    """A chunk is made for three or four blocks if it stays within this share, to save driver calls.
    A chunk for two would be half empty as soon as they grew.
    """
    size_steps: int = 16
    """Once chunks have been released, sizes are changing. A chunk is then rounded up to one of
    this many steps between powers of two, so that a slightly larger block will fit too."""
    capture_growth: float = 2
    """A capture that has outgrown its blocks gets a chunk this many times the size that it needs.
    It can release none, so only geometric growth bounds their sum."""
    spare_share_of_room: float = 1 / 256
    """A chunk's spare bytes stay within this share of the room, so that a limit can be filled."""

    # Releasing chunks

    chunk_budget: float = 1.2
    """Growth past this share first releases free chunks, whose sizes the program has outgrown."""
    least_slack: int = 16 * MiB
    """Less free memory than this on the device is not worth a wait. With chunks, the budget is
    also at least this far above the peak live bytes."""
    loosening: float = 0.001
    """With each release, `chunk_budget` and `stranded_share` rise by this, so that a long job
    releases ever less often."""
    most_loosening: float = 0.15

    # Splitting chunks. While one block lives in a chunk, none of that chunk can be released.

    always_split: int = 32 * MiB
    """A chunk up to this size serves any block."""
    negligible_share: float = 0.08
    """Stranding this share is not worth a driver call to avoid."""
    oversize: int = 32
    """A free chunk this many times larger than a block is kept whole."""
    stranded_share: float = 0.35
    """A free chunk is also kept whole if splitting it would strand more than this share in all."""
    requests_per_release: int = 64
    """Releases that come more often ease those two rules, since a chunk kept whole causes more.
    That calms a long cycle, and a loop in which no request repeats because it keeps its results."""
    releases_in_a_burst: int = 8
    """This many releases in quick succession are tolerated before the rules ease."""
    dwarfing: int = 16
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

    page_budget: float = 1.03
    """Growth past this share moves free pages of the request's size class."""
    page_leeway: float = 0.03
    """Growth this much further takes the pages of other classes, which soon want them back."""
    least_page_slack: int = 8 * MiB
    """In virtual growth, the budget is at least this far above the peak live bytes."""
    blocks_ahead: int = 8
    """Growth makes room for this many blocks, if a quarter of the budget that is left will do."""
    largest_page: int = 16 * MiB
    """Pages are at most this large, since a live block strands the rest of those at its ends. A
    block smaller than the largest page so far is medium, and lies in the smallest pages.
    """
    medium_among_large: int = 16
    """Once large blocks have taken their pages, this many of the larger medium ones may lie in
    large pages after all. Otherwise the small pages would go to and fro."""
    pages_in_peak: int = 40
    """A page is no larger than the peak live bytes over this. A driver call costs the same for any
    size, but a large page is less often wholly free.
    """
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
    pages_in_scratch: int = 64
    """A new page of scratch is no larger than the capture's scratch so far over this. Large pages
    save driver calls, but one with a survivor in it has to be replaced by small ones."""
    least_scratch_range: int = 4 * GiB
    least_retired: int = 16 * MiB
    """Growth waits for the device to release the free pages of dead graphs, from this much on."""
    least_spare: int = 4 * MiB
    """A graphed function releases what its warm-up cached, if that is more than this."""


TUNING = Tuning()
"""Each cache reads this as it opens."""
