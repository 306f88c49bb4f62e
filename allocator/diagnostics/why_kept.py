"""Answers "why did trim not release this?"."""

from collections.abc import Mapping, Sequence
from typing import Any

from allocator.diagnostics.records import Block, Chunk, GraphInfo
from allocator.support.sizes import format_size

_CHUNKS_SHOWN = 20
_BLOCKS_SHOWN = 5


def all_kept(
    chunks: Sequence[Chunk], graphs: Sequence[GraphInfo], settings: Mapping[str, Any]
) -> str:
    kept = [(size, chunk) for chunk in chunks if (size := _kept_bytes(chunk, settings))]
    if not kept:
        return "trim() can release everything that is not in a live array."
    kept.sort(key=lambda pair: -pair[0])
    total = format_size(sum(size for size, _ in kept))
    parts = [f"trim() cannot release {total} that is in no live array."]
    parts += [one_kept(chunk, graphs, settings) for _, chunk in kept[:_CHUNKS_SHOWN]]
    if rest := kept[_CHUNKS_SHOWN:]:
        parts.append(f"{len(rest):,} more chunks keep {format_size(sum(n for n, _ in rest))}.")
    return "\n\n".join(parts)


def one_kept(chunk: Chunk, graphs: Sequence[GraphInfo], settings: Mapping[str, Any]) -> str:
    title = f"The chunk of {format_size(chunk.size)} at {chunk.address:#x}"
    if chunk.location != "device":
        where = "is on the host" if chunk.location == "host" else "was discarded"
        return f"{title} {where}, and takes no device memory until restore()."
    keepers = sorted((b for b in chunk.blocks if b.state != "free"), key=lambda b: -b.size)
    if settings.get("release") == "never":
        return f'{title} is kept, like every other, by release="never".'
    if not keepers:
        return f"{title} is wholly free, and trim() will release it."
    stranded = f" strands {format_size(chunk.stranded)}, and" if chunk.stranded else ""
    lines = [f"{title}{stranded} is kept by:"]
    by_id = {graph.id: graph for graph in graphs}
    lines += [f"  {_describe(block, by_id)}" for block in keepers[:_BLOCKS_SHOWN]]
    if rest := keepers[_BLOCKS_SHOWN:]:
        lines.append(f"  {format_size(sum(b.size for b in rest))} in {len(rest):,} more blocks")
    return "\n".join(lines)


def _kept_bytes(chunk: Chunk, settings: Mapping[str, Any]) -> int:
    free = chunk.bytes_in("free") if settings.get("release") == "never" else chunk.stranded
    return free + chunk.bytes_in("frozen") + chunk.bytes_in("pending")


def _describe(block: Block, graphs: Mapping[int, GraphInfo]) -> str:
    text = f"{format_size(block.size)} at {block.address:#x}, "
    names = [_name(graphs.get(number), number) for number in block.graphs[:3]]
    names += [f"{len(block.graphs) - 3} more"] if len(block.graphs) > 3 else []
    if block.state == "allocated":
        text += "a live array" + (f" used by {' and '.join(names)}" if names else "")
    elif block.state == "frozen":
        text += f"frozen by {' and '.join(names) or 'a graph'}"
    else:
        text += "pending until a stream has used it or an open capture has ended"
    return text + (f", allocated at {block.site}" if block.frames else "")


def _name(graph: GraphInfo | None, number: int) -> str:
    return f"graph {number}" + (f" (captured at {graph.site})" if graph and graph.site else "")
