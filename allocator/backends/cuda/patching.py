"""Prepares an executable so that each launch can point it at other memory.

The driver cannot move a copy or a memset between a chunk and mapped pages, so one that has to move
is replaced by a kernel.
"""

import ctypes
from array import array
from collections.abc import Iterator
from functools import cache
from typing import Any

from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.backends.base import Locate, Node, Patchable
from allocator.backends.cuda._node_patcher import NodePatcher
from allocator.backends.cuda._node_walker import NodeWalker
from allocator.backends.cuda.copies import row_kernel
from allocator.backends.cuda.driver import address_of, checked
from allocator.backends.cuda.uses import KINDS, KernelArguments, Leaf, Reinstantiated, textures_in

_DEVICE_MEMORY = 2
_function = cache(address_of)


def patchable(walker: NodeWalker, executable: Any, locate: Locate) -> Patchable:
    nodes, slots, kept = walker.nodes(executable.graph), array("q"), []
    replaced: dict[Node, Node] = {}
    kernels: list[Leaf] = []
    for position, outer in enumerate(nodes):
        addresses, leaves = set[int](), list[Leaf]()
        walker.walk([outer], addresses, leaves)
        kernels += leaves
        if not any(locate(position, address) for address in addresses):
            continue
        for node, kind, arguments in leaves:
            if KINDS[kind] != "Kernel":
                if node != outer:
                    raise RuntimeError("a child graph has a copy or a memset")
                node, arguments = _add_kernel_for(executable.graph, node, kind)
                replaced[outer] = node
                addresses = {int.from_bytes(each, "little") for each in arguments}
            params = checked(driver.cuGraphKernelNodeGetParams, node)
            kept.append(
                copied := KernelArguments(params, arguments, packed=not params.kernelParams)
            )
            for address in addresses:
                if target := locate(position, address):
                    for place in _places_of(address, copied):
                        slots.extend((node, params.getPtr(), place, *target))  # type: ignore[arg-type]
    if slots and any(locate(len(nodes), start) for start, _ in textures_in(kernels)):
        raise RuntimeError("a kernel reads an argument or a result through a texture object")
    if replaced:
        _rewire(walker, executable.graph, nodes, replaced)
        executable = Reinstantiated(executable)
    set_params = _function("cuGraphExecKernelNodeSetParams")
    return NodePatcher(executable, slots.tobytes(), kept, set_params)


def _places_of(address: int, arguments: KernelArguments) -> Iterator[int]:
    word = address.to_bytes(8, "little")
    for buffer in arguments.buffers:
        offset, raw = -1, buffer.raw
        while (offset := raw.find(word, offset + 1)) >= 0:
            yield ctypes.addressof(buffer) + offset


def _add_kernel_for(graph: int, node: Node, kind: int) -> tuple[Node, list[bytes]]:
    """A node with no edges yet, and its arguments."""
    name, words = _as_copy(node) if KINDS[kind] == "Memcpy" else _as_fill(node)
    params = driver.CUDA_KERNEL_NODE_PARAMS()
    function, grid, params.blockDimX = row_kernel(name, *words[2:4])
    params.func, (params.gridDimX, params.gridDimY) = function, grid
    params.gridDimZ = params.blockDimY = params.blockDimZ = 1
    arguments = [word.to_bytes(8, "little") for word in words]
    copied = KernelArguments(params, arguments, packed=False)
    return Node(int(checked(driver.cuGraphAddKernelNode, graph, None, 0, copied.params))), arguments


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


def _as_fill(node: Node) -> tuple[str, list[int]]:
    fill = checked(driver.cuGraphMemsetNodeGetParams, node)
    size = fill.elementSize
    pattern = int.from_bytes(fill.value.to_bytes(4, "little")[:size] * (8 // size), "little")
    return "fill_rows", [int(fill.dst), fill.pitch, fill.width * size, fill.height, pattern]


def _kernels_can_reach(address: int) -> bool:
    found = runtime.pointerGetAttributes(address)
    is_peers = found.type == _DEVICE_MEMORY and found.device != runtime.getDevice()
    return bool(found.type and found.devicePointer == address and not is_peers)


def _rewire(walker: NodeWalker, graph: int, nodes: list[Node], replaced: dict[Node, Node]) -> None:
    """Give each new node the edges of the one that it replaces, and destroy that."""
    edges = [
        (replaced.get(before, before), replaced.get(after, after))
        for after in nodes
        for before in walker.dependencies(after)
        if before in replaced or after in replaced
    ]
    for node in replaced:
        checked(driver.cuGraphDestroyNode, node)
    if edges:
        # The signature of this function in cuda-bindings depends on its version.
        add = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3, ctypes.c_size_t)
        ends = [(ctypes.c_void_p * len(edges))(*each) for each in zip(*edges, strict=True)]
        if status := add(_function("cuGraphAddDependencies"))(graph, *ends, len(edges)):
            raise RuntimeError(f"cuGraphAddDependencies failed with CUDA error {status}")
