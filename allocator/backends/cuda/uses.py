"""Finds where in a node's parameters each address is, with how far it reaches, and changes it."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.backends.base import Executable, Node, Stream, Use
from allocator.backends.cuda._node_walker import NodeWalker
from allocator.backends.cuda.driver import checked
from allocator.backends.cupy_internals.array_argument import addresses_in
from allocator.support.finalizers import when_dropped

Leaf = tuple[Node, int, list[bytes]]
"""A kernel, copy or memset: the node, its CUgraphNodeType, and a kernel's arguments."""

_KINDS = ("Kernel", "Memcpy", "Memset")
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2


def uses_in(node: Node, kind: int, arguments: list[bytes]) -> Iterator[Use]:
    """A slot is an argument's number and an offset in it, or the name of a field."""
    if _KINDS[kind] == "Kernel":
        for number, argument in enumerate(arguments):
            for offset, address, reach in addresses_in(argument):
                yield Use(node, (number, offset), address, reach)
    elif _KINDS[kind] == "Memcpy":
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


def repoint(walker: NodeWalker, executable: Any, uses: Sequence[Use], distance: int) -> Executable:
    """The source graph is changed first, so that it stays the record of the parameters."""
    slots = defaultdict(list)
    for use in uses:
        slots[use.node].append(use.slot)
    shifted = []
    try:
        for node in slots:
            _shift(walker, node, slots[node], distance)
            shifted.append(node)
        status, _ = driver.cuGraphExecUpdate(executable.graphExec, executable.graph)
        # An update cannot move a copy or a memset between a chunk and mapped pages.
        return _Reinstantiated(executable) if status else executable
    except BaseException:
        for node in shifted:
            _shift(walker, node, slots[node], -distance)
        raise


def _shift(walker: NodeWalker, node: Node, slots: list[Any], distance: int) -> None:
    leaves: list[Leaf] = []
    walker.walk([node], set(), leaves)
    ((_, kind, arguments),) = leaves
    params = checked(getattr(driver, f"cuGraph{_KINDS[kind]}NodeGetParams"), node)
    if _KINDS[kind] == "Kernel":
        buffers = [ctypes.create_string_buffer(each, len(each)) for each in arguments]
        for number, offset in slots:
            ctypes.c_int64.from_buffer(buffers[number], offset).value += distance
        words, size = [*map(ctypes.addressof, buffers)], ctypes.c_size_t(len(arguments[0]))
        if packed := not params.kernelParams:
            words = [_BUFFER_POINTER, words[0], _BUFFER_SIZE, ctypes.addressof(size), 0]
        table = (ctypes.c_void_p * len(words))(*words)
        address = ctypes.addressof(table)
        params.kernelParams, params.extra = (0, address) if packed else (address, 0)
    else:
        for field in slots:
            setattr(params, field, int(getattr(params, field)) + distance)
    checked(getattr(driver, f"cuGraph{_KINDS[kind]}NodeSetParams"), node, params)


class _Reinstantiated:
    """Stands in for CuPy's graph, with another executable. CuPy must destroy its own."""

    def __init__(self, previous: Any) -> None:
        self.original = original = getattr(previous, "original", previous)
        self.graph = original.graph
        self.graphExec = runtime.graphInstantiate(original.graph)
        self.debug_dot_str = original.debug_dot_str
        when_dropped(self, driver.cuGraphExecDestroy, self.graphExec)

    def launch(self, stream: Stream) -> None:
        runtime.graphLaunch(self.graphExec, stream.ptr)
