"""Arguments that a function also reaches by another name, such as a global.

CuPy makes a copy if an operation's input and output overlap, and a function may ask whether one
array `is` another. A stand-in would hide both, so such an argument gets a graph for its address.
"""

from collections.abc import Iterable, Sequence

from allocator.backends.base import Array, Graphs, Node
from allocator.functions._signature import Signature
from allocator.functions.program import Touched
from allocator.functions.stand_ins import StandIns
from allocator.functions.store import Entry, Store

MOVING = "an argument that it also reaches by another name, or by vars(), keeps moving"
_MOST_UNUSED = 4


def static_indices(arguments: Signature) -> set[int]:
    numbers = (arguments.numbers[id(array)] for array in arguments.arrays)
    return {index for index, number in enumerate(numbers) if number in arguments.static}


def among(arguments: Signature, entry: Entry) -> list[int]:
    """Their indices among the arrays. Static arguments and lent results are left out."""
    if entry.touched is None or not (reached := entry.touched.reached(arguments.arrays)):
        return []
    static, replay = static_indices(arguments), entry.replay
    return [
        index
        for index in reached
        if index not in static and not (replay and replay.is_lent(arguments.arrays[index]))
    ]


def variant(
    store: Store, key: object, general: Entry, arguments: Signature, pinned: Sequence[int]
) -> tuple[object, Entry | None]:
    """The key and entry for these addresses.

    Each such graph freezes its arguments, so there is no entry once a few have gone unused.
    """
    arrays, touched = {index: arguments.arrays[index] for index in pinned}, general.touched
    key = key, *((index, a.data.ptr, touched and touched.names(a)) for index, a in arrays.items())
    if (entry := store.entries.get(key)) is not None:
        if entry.replay:
            general.unused_variants = 0
        store.touch(entry)
        return key, entry
    if general.unused_variants >= _MOST_UNUSED:
        if general.replay is None:
            general.refusal, general.touched = MOVING, None
            store.discard(lambda each: each.general is general)
        return key, None
    general.unused_variants += 1
    store.discard(
        lambda each: each.general is general and each.replay and each.replay.routes.replaced()
    )
    entry = Entry(general.reads, "an argument is also used by another name", general=general)
    entry.plans, entry.constants = dict(general.plans), general.constants
    entry.uploads, entry.host_tests = general.uploads, general.host_tests
    entry.warm_threads, entry.has_cuts = set(general.warm_threads), general.has_cuts
    return key, store.add(key, entry)


def meet_in_one_node(
    api: Graphs, nodes: Sequence[Node], stand_ins: StandIns, aliased: Sequence[Array]
) -> bool:
    """Whether a node names one of these arguments, and one of their allocations by another name."""

    def groups_at(addresses: Iterable[int]) -> set[int]:
        return {place[0] for place in map(stand_ins.locate, addresses) if place}

    groups = groups_at(stand_ins.by_id[id(array)].data.ptr for array in aliased)
    for node in nodes:
        (touched := Touched()).add(addresses := api.read([node]).addresses)
        if touched.reached(aliased) and groups & groups_at(addresses):
            return True
    return False
