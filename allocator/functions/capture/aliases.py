"""Arguments whose memory a function also reaches by another name, or whose address it asks for.

CuPy makes a copy if an operation's input and output overlap, and a function may compute with an
array's pointer. A stand-in would defeat both, so such an argument gets a graph for its address.
"""

from collections.abc import Iterable, Sequence

from allocator.cupy_types import Array
from allocator.device.capture_api import CaptureApi, Node
from allocator.functions.capture.program import Touched
from allocator.functions.capture.recipe import Arguments
from allocator.functions.capture.stand_ins import StandIns
from allocator.functions.store import Entry, Store

MOVING = "an argument whose address it uses, or that it also reaches by another name, keeps moving"
_MOST_UNUSED = 4


def among(arguments: Arguments, entry: Entry) -> list[int]:
    """Their indices among the arrays. Static arguments and lent results are left out."""
    arrays, proof, replay = arguments.arrays, entry.proof, entry.replay
    if proof.sees_addresses:
        return [index for index in range(len(arrays)) if index not in proof.static]
    if entry.touched is None or not (reached := entry.touched.reached(arrays)):
        return []
    return [
        index
        for index in reached
        if index not in proof.static and not (replay and replay.is_lent(arrays[index]))
    ]


def variant(
    store: Store, general: Entry, arguments: Arguments, pinned: Sequence[int]
) -> Entry | None:
    """The entry for these addresses.

    Each such graph freezes its arguments, so there is no entry once a few have gone unused.
    """
    addresses = tuple((index, arguments.addresses[index]) for index in pinned)
    if (entry := store.variant_of(general, addresses)) is not None:
        if entry.replay:
            general.unused_variants = 0
        return entry
    if general.unused_variants >= _MOST_UNUSED:
        if general.replay is None:
            general.refusal = MOVING
            store.discard(lambda each: each.general is general)
        return None
    general.unused_variants += 1
    entry = Entry(general.proof, general.context, (general, addresses), general=general)
    entry.reason = "an argument's address is used, or it has another name"
    entry.plans, entry.uploads = dict(general.plans), general.uploads
    entry.warm_threads, entry.has_cuts = set(general.warm_threads), general.has_cuts
    entry.host_tests, entry.is_admitted = general.host_tests, general.is_admitted
    return store.add(entry)


def meet_in_one_node(
    api: CaptureApi, nodes: Sequence[Node], stand_ins: StandIns, aliased: Sequence[Array]
) -> bool:
    """Whether a node names one of these arguments, and one of their allocations by another name."""

    def groups_at(addresses: Iterable[int]) -> set[int]:
        return {place[0] for place in map(stand_ins.locate, addresses) if place}

    groups = groups_at(stand_ins.by_id[id(array)].data.ptr for array in aliased)
    for node in nodes:
        (touched := Touched()).add(addresses := api.scan([node]).addresses)
        if touched.reached(aliased) and groups & groups_at(addresses):
            return True
    return False
