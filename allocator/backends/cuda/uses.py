"""Finds where in a node's parameters each address is, with how far it reaches, and changes it."""

import ctypes
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.backends.base import Executable, Node, SourceGraph, Use
from allocator.backends.cuda._driver import NodeWalker, Scan
from allocator.backends.cuda.driver import checked
from allocator.backends.cuda.executables import Reinstantiated
from allocator.backends.cupy_internals.array_argument import reach_of

Leaf = tuple[Node, int, list[bytes]]
"""A kernel, copy or memset: the node, its CUgraphNodeType, and a kernel's arguments."""

KINDS = ("Kernel", "Memcpy", "Memset")
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2


def uses_in(node: Node, kind: int, arguments: list[bytes], addresses: set[int]) -> Iterator[Use]:
    """A slot is an argument's number and an offset in it, or the name of a field.

    `addresses` are the values that the walk took for possible ones.
    """
    if KINDS[kind] == "Kernel":
        for number, argument in enumerate(arguments):
            words = [(at, word) for at, word in _words_of(argument) if word in addresses]
            reach = reach_of(argument)
            # A struct of two pointers and two equal sizes has the layout of an array too.
            if reach and not any(at and _is_mapped(word) for at, word in words):
                yield from (Use(node, (number, 0), word, reach) for at, word in words if not at)
            else:
                yield from (Use(node, (number, at), word, None) for at, word in words)
    elif KINDS[kind] == "Memcpy":
        copy = checked(driver.cuGraphMemcpyNodeGetParams, node)
        for side in ("src", "dst"):
            names = "Device", "XInBytes", "Y", "Z", "Pitch", "Height"
            address, x, y, z, pitch, height = (int(getattr(copy, side + name)) for name in names)
            length = ((copy.Depth - 1) * height + copy.Height - 1) * pitch + copy.WidthInBytes
            if address:
                start = address + (z * height + y) * pitch + x
                yield Use(node, f"{side}Device", start, (0, length))
    else:
        fill = checked(driver.cuGraphMemsetNodeGetParams, node)
        length = (fill.height - 1) * fill.pitch + fill.width * fill.elementSize
        yield Use(node, "dst", int(fill.dst), (0, length))


def _words_of(argument: bytes) -> Iterator[tuple[int, int]]:
    """At every offset, since a packed struct can have a pointer anywhere."""
    for offset in range(len(argument) - 7):
        yield offset, int.from_bytes(argument[offset : offset + 8], "little")


def _is_mapped(address: int) -> bool:
    return bool(runtime.pointerGetAttributes(address).type)


def shift(walker: NodeWalker, uses: Sequence[Use], distance: int) -> None:
    for node, slots in _slots_by_node(uses).items():
        _shift(walker, node, slots, distance)


def _slots_by_node(uses: Sequence[Use]) -> dict[Node, list[Any]]:
    slots = defaultdict(list)
    for use in uses:
        slots[use.node].append(use.slot)
    return slots


def repoint(walker: NodeWalker, executable: Any, uses: Sequence[Use], distance: int) -> Executable:
    """The source graph is changed first, so that it stays the record of the parameters."""
    slots = _slots_by_node(uses)
    shifted = []
    try:
        for node in slots:
            _shift(walker, node, slots[node], distance)
            shifted.append(node)
        status, _ = driver.cuGraphExecUpdate(executable.graphExec, executable.graph)
        # An update cannot move a copy or a memset between a chunk and mapped pages.
        return Reinstantiated(executable) if status else executable
    except BaseException:
        for node in shifted:
            _shift(walker, node, slots[node], -distance)
        raise


def _shift(walker: NodeWalker, node: Node, slots: list[Any], distance: int) -> None:
    walker.walk([node], scan := Scan(with_leaves=True))
    ((_, kind, arguments),) = scan.leaves
    params = checked(getattr(driver, f"cuGraph{KINDS[kind]}NodeGetParams"), node)
    if KINDS[kind] == "Kernel":
        copied = KernelArguments(params, arguments, packed=not params.kernelParams)
        for number, offset in slots:
            (address,) = struct.unpack_from("<Q", copied.buffers[number], offset)
            struct.pack_into("<Q", copied.buffers[number], offset, address + distance)
    else:
        for field in slots:
            setattr(params, field, int(getattr(params, field)) + distance)
    checked(getattr(driver, f"cuGraph{KINDS[kind]}NodeSetParams"), node, params)


class KernelArguments:
    """Copies of a kernel's arguments, to which `params` points for as long as this lives."""

    def __init__(self, params: Any, arguments: list[bytes], *, packed: bool) -> None:
        self.params = params
        self.buffers = [ctypes.create_string_buffer(each, len(each)) for each in arguments]
        words, self._size = [*map(ctypes.addressof, self.buffers)], ctypes.c_size_t()
        if packed:
            self._size.value = len(arguments[0])
            words = [_BUFFER_POINTER, words[0], _BUFFER_SIZE, ctypes.addressof(self._size), 0]
        self._table = (ctypes.c_void_p * len(words))(*words)
        address = ctypes.addressof(self._table)
        params.kernelParams, params.extra = (0, address) if packed else (address, 0)


def add_kernel(
    graph: SourceGraph,
    after: list[Node],
    function: int,
    grid: tuple[int, int],
    threads: int,
    arguments: list[bytes],
) -> Node:
    params = driver.CUDA_KERNEL_NODE_PARAMS()
    params.func, (params.gridDimX, params.gridDimY), params.blockDimX = function, grid, threads
    params.gridDimZ = params.blockDimY = params.blockDimZ = 1
    copied, nodes = KernelArguments(params, arguments, packed=False), as_nodes(after)
    return Node(int(checked(driver.cuGraphAddKernelNode, graph, nodes, len(nodes), copied.params)))


def as_nodes(nodes: list[Node]) -> list[Any]:
    """In the form that cuda-bindings takes."""
    return [*map(driver.CUgraphNode, nodes)]
