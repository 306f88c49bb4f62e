"""Captures the bodies of conditional nodes, and adds such nodes to a capture."""

import gc
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress

from allocator.cache.cache import Cache
from allocator.cupy_patches.streams import unwrapped
from allocator.cupy_types import MemoryPointer, Stream
from allocator.device.capture_api import Conditional, handle_key
from allocator.graphs.api import MODES
from allocator.graphs.record import GraphRecord, Parts
from allocator.graphs.registry import memory_of


@contextmanager
def capturing_body(
    cache: Cache, capture: GraphRecord, parent: Stream
) -> Iterator[tuple[Stream, Parts]]:
    """Yields the stream that takes the body's work, and the parts, which are complete afterwards.

    Nothing is added to the capture, so a body can be given up at no cost.
    """
    bodies, key, parts = capture.bodies, handle_key(parent), Parts()
    if (stream := bodies.streams.get(key)) is None:
        bodies.lent = bodies.lent or ExitStack()
        stream = bodies.streams[key] = bodies.lent.enter_context(cache.lend_stream())
    _begin_part(capture, stream)
    bodies.open.append((stream, parts))
    try:
        yield stream, parts
        capture.add_last_nodes(stream)
        parts.append(capture.api.conditionals.end_capture(stream))
    except BaseException:
        with suppress(RuntimeError):
            if capture.api.capture_of(stream):
                capture.api.conditionals.end_capture(stream)
        raise
    finally:
        bodies.open.pop()


def add_conditional(capture: GraphRecord, stream: Stream, conditional: Conditional) -> None:
    """A child graph cannot have such a node, so in a body it comes between two parts."""
    api, bodies = capture.api.conditionals, capture.bodies
    if bodies.open:
        own, parts = bodies.open[-1]
        if stream is not own:
            raise RuntimeError(
                "during capture a nested loop or branch must be on its body's stream"
            )
        parts += [api.end_capture(stream), conditional]
        _begin_part(capture, stream)
    else:
        graphs, handles = api.add(stream, conditional)
        bodies.graphs |= graphs
        capture.note_library_addresses(handles)


def has_leaked(cache: Cache, capture: GraphRecord, expected: Collection[MemoryPointer]) -> bool:
    """Whether any other memory from the latest bodies is alive. It holds no data until they run."""
    kept = [each for each in capture.kept.values() if isinstance(each, MemoryPointer)]
    others = capture.bodies.allocated - {each.mem.ptr for each in (*expected, *kept)}
    capture.bodies.allocated = set()
    memory = memory_of(cache).entries[capture]
    if not memory.owns(*others):
        return False
    gc.collect()
    return memory.owns(*others)


def _begin_part(capture: GraphRecord, stream: Stream) -> None:
    with capture.api.entering_capture(stream):
        unwrapped(stream, "begin_capture")(MODES["relaxed"])
    capture.register((capture.api.capture_of(stream) or (0, None))[0])
