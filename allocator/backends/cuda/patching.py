"""Prepares an executable so that each launch can point it at other memory.

The driver cannot move a copy or a memset between a chunk and mapped pages, so one that has to move
is replaced by a kernel.
"""

import ctypes
from array import array
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.backends.base import Bodies, Locate, Node, Patchable, SourceGraph, leaf_nodes
from allocator.backends.cuda._driver import NodePatcher, NodeWalker, Scan
from allocator.backends.cuda.copies import row_kernel
from allocator.backends.cuda.driver import call_as_of, checked, driver_table
from allocator.backends.cuda.executables import Reinstantiated, Uninstantiated
from allocator.backends.cuda.uses import KINDS, KernelArguments, add_kernel

_DEVICE_MEMORY = 2


def patchable(walker: NodeWalker, executable: Any, locate: Locate, bodies: Bodies) -> Patchable:
    slots, kept = array("q"), []
    replaced: dict[SourceGraph, dict[Node, Node]] = defaultdict(dict)
    leaves = list(leaf_nodes(walker.nodes, executable.graph, bodies))
    walker.walk([node for *_, node in leaves], whole := Scan())
    for position, graph, outer in leaves:
        walker.walk([outer], scan := Scan(with_leaves=True))
        if any(KINDS[kind] == "Memcpy" and _is_pageable(node) for node, kind, _ in scan.leaves):
            raise RuntimeError("it copies to or from host memory that is not pinned")
        if not (targets := _targets_of(scan.addresses | scan.doubtful, position, locate)):
            continue
        for node, kind, arguments in scan.leaves:
            if KINDS[kind] != "Kernel":
                if node != outer:
                    raise RuntimeError("a child graph has a copy or a memset")
                node, arguments = _add_kernel_for(graph, node, kind)
                replaced[graph][outer] = node
                words = {int.from_bytes(each, "little") for each in arguments}
                targets = _targets_of(words, position, locate)
            params = checked(driver.cuGraphKernelNodeGetParams, node)
            kept.append(
                copied := KernelArguments(params, arguments, packed=not params.kernelParams)
            )
            for address, target in targets.items():
                for place in _places_of(address, copied):
                    slots.extend((node, params.getPtr(), place, *target))  # type: ignore[arg-type]
    last = walker.count_nodes(executable.graph)
    if slots and any(locate(last, start) for start, _ in walker.textures(whole)[1]):
        raise RuntimeError("a kernel reads an argument or a result through a texture object")
    for graph, nodes in replaced.items():
        _rewire(walker, graph, nodes)
    if replaced and not isinstance(executable, Uninstantiated):
        executable = Reinstantiated(executable)
    return NodePatcher(driver_table(), executable, slots.tobytes(), kept)


def _targets_of(addresses: set[int], position: int, locate: Locate) -> dict[int, tuple[int, int]]:
    """Map each of a node's addresses that moves to what it moves with, and its distance."""
    return {address: target for address in addresses if (target := locate(position, address))}


def _places_of(address: int, arguments: KernelArguments) -> Iterator[int]:
    word = address.to_bytes(8, "little")
    for buffer in arguments.buffers:
        offset, raw = -1, buffer.raw
        while (offset := raw.find(word, offset + 1)) >= 0:
            yield ctypes.addressof(buffer) + offset


def _add_kernel_for(graph: SourceGraph, node: Node, kind: int) -> tuple[Node, list[bytes]]:
    """A node with no edges yet, and its arguments."""
    name, words = _as_copy(node) if KINDS[kind] == "Memcpy" else _as_fill(node)
    arguments = [word.to_bytes(8, "little") for word in words]
    return add_kernel(graph, [], *row_kernel(name, *words[2:4]), arguments), arguments


def _as_copy(node: Node) -> tuple[str, list[int]]:
    copy, sides = checked(driver.cuGraphMemcpyNodeGetParams, node), []
    for side in ("dst", "src"):
        names = "Device", "Host", "XInBytes", "Y", "Z", "Pitch"
        device, host, x, y, z, pitch = (int(getattr(copy, side + name)) for name in names)
        on_host = getattr(copy, side + "MemoryType") == driver.CUmemorytype.CU_MEMORYTYPE_HOST
        address = host if on_host else device
        if z or copy.Depth > 1 or not (address and _kernels_can_reach(address)):
            raise RuntimeError("it has a copy that is 3-D, or leaves this device and pinned memory")
        sides.append((address + y * pitch + x, pitch))
    return "copy_rows", [*sides[0], copy.WidthInBytes, copy.Height, *sides[1]]


def _is_pageable(node: Node) -> bool:
    """Nothing can tell when such memory is freed, and an eager copy of it waits for the stream."""
    copy = checked(driver.cuGraphMemcpyNodeGetParams, node)
    addresses = [int(each) for each in (copy.srcHost, copy.srcDevice, copy.dstHost, copy.dstDevice)]
    return not all(runtime.pointerGetAttributes(each).type for each in addresses if each)


def _as_fill(node: Node) -> tuple[str, list[int]]:
    fill = checked(driver.cuGraphMemsetNodeGetParams, node)
    size = fill.elementSize
    pattern = int.from_bytes(fill.value.to_bytes(4, "little")[:size] * (8 // size), "little")
    return "fill_rows", [int(fill.dst), fill.pitch, fill.width * size, fill.height, pattern]


def _kernels_can_reach(address: int) -> bool:
    found = runtime.pointerGetAttributes(address)
    is_peers = found.type == _DEVICE_MEMORY and found.device != runtime.getDevice()
    return bool(found.type and found.devicePointer == address and not is_peers)


def _rewire(walker: NodeWalker, graph: SourceGraph, replaced: dict[Node, Node]) -> None:
    """Give each new node the edges of the one that it replaces, and destroy that."""
    edges = [
        (replaced.get(before, before), replaced.get(after, after))
        for after in walker.nodes(graph)
        for before in walker.dependencies(after)
        if before in replaced or after in replaced
    ]
    for node in replaced:
        checked(driver.cuGraphDestroyNode, node)
    if edges:
        call_as_of(12000, "cuGraphAddDependencies", graph, *zip(*edges, strict=True), len(edges))
