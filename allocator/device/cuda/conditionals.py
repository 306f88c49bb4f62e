"""Builds CUDA's conditional nodes around graphs that were captured on their own.

`while_loop` and `cond` capture each body as a separate graph. This module adds an IF or WHILE node
to the open capture, and copies those graphs into its body as child graphs. A one-thread kernel sets
the node's condition from a bool in device memory: before the node, and for a loop again at the end
of each step.

Only the capturing thread calls this, so there is no lock.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import cupy
from cuda.bindings import driver

from allocator.cupy_types import Stream
from allocator.device.capture_api import Bodies, Conditional, Executable, Node, SourceGraph
from allocator.device.cuda._driver import NodeWalker
from allocator.device.cuda.driver import call_as_of, checked
from allocator.device.cuda.nodes import Uninstantiated, add_kernel, as_nodes

_LEAST_DRIVER = 12040
_SET_DEPENDENCIES = 1
_IF, _WHILE = 0, 1
_ALLOWED_IN_BODY = {"KERNEL", "MEMCPY", "MEMSET", "EMPTY"}
_SOURCE = r"""
typedef unsigned long long Handle;
extern "C" __device__ void cudaGraphSetConditional(Handle handle, unsigned value);

extern "C" __global__ void set_condition(Handle handle, const bool* flag, long long expected,
                                         long long* steps_left) {
    cudaGraphSetConditional(handle, *flag == expected && (!steps_left || (*steps_left)-- > 0));
}
"""


@cache
def _setter() -> Any:
    """Return the kernel that sets a condition.

    It has a module of its own, because an old driver cannot load it.
    """
    return cupy.RawKernel(_SOURCE, "set_condition")


class CudaConditionals:
    """`Conditionals` for CUDA."""

    def __init__(self, walker: NodeWalker) -> None:
        self._walker = walker

    def are_supported(self) -> bool:
        return bool(checked(driver.cuDriverGetVersion) >= _LEAST_DRIVER)

    def end_capture(self, stream: Stream) -> Executable:
        return cast(Executable, Uninstantiated(stream))

    def accepts(self, part: Executable) -> bool:
        kinds = {checked(driver.cuGraphNodeGetType, n) for n in self._walker.nodes(part.graph)}
        return {kind.name.rpartition("TYPE_")[2] for kind in kinds} <= _ALLOWED_IN_BODY

    def add(self, stream: Stream, conditional: Conditional) -> tuple[Bodies, set[int]]:
        graph = cast(Any, self._walker.capture_of(stream.ptr))[1]
        assembly = _Assembly(self._walker)
        last = assembly.add_parts(graph, self._walker.frontier(stream.ptr), [conditional])
        name = "cuStreamUpdateCaptureDependencies"
        call_as_of(12000, name, stream.ptr, last, len(last), _SET_DEPENDENCIES)
        return assembly.bodies, assembly.handles


class _Assembly:
    """Collects the bodies and handles of the nodes that one conditional becomes."""

    def __init__(self, walker: NodeWalker) -> None:
        self.bodies: dict[Node, SourceGraph] = {}
        self.handles: set[int] = set()
        self._walker = walker

    def add_parts(
        self, graph: SourceGraph, after: list[Node], parts: Sequence[Executable | Conditional]
    ) -> list[Node]:
        """Add the parts one after another, and return the nodes that come last."""
        for part in parts:
            if isinstance(part, Conditional):
                after = [self._add_conditional(graph, after, part)]
            elif self._walker.count_nodes(part.graph):
                add, nodes = driver.cuGraphAddChildGraphNode, as_nodes(after)
                after = [node := Node(int(checked(add, graph, nodes, len(nodes), part.graph)))]
                copy = checked(driver.cuGraphChildGraphNodeGetGraph, node)
                self.bodies[node] = SourceGraph(int(copy))
        return after

    def _add_conditional(self, graph: SourceGraph, after: list[Node], it: Conditional) -> Node:
        context = checked(driver.cuCtxGetCurrent)
        handle = checked(driver.cuGraphConditionalHandleCreate, graph, context, 0, 0)
        self.handles.add(int(handle))
        words = int(handle), it.flag, it.expected, it.steps_left
        setter = _setter().kernel.ptr, (1, 1), 1, [word.to_bytes(8, "little") for word in words]

        def add_test(to: SourceGraph, before: list[Node]) -> Node:
            return add_kernel(to, self.add_parts(to, before, it.test or ()), *setter)

        params, made = driver.CUgraphNodeParams(), ctypes.c_void_p()
        params.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        params.conditional.type = driver.CUgraphConditionalNodeType(
            _IF if it.test is None else _WHILE
        )
        params.conditional.handle, params.conditional.size = handle, 1
        params.conditional.ctx = context
        first = [add_test(graph, after)]
        call_as_of(12020, "cuGraphAddNode", ctypes.byref(made), graph, first, 1, params.getPtr())
        node, body = Node(made.value), SourceGraph(int(params.conditional.phGraph_out[0]))
        self.bodies[node] = body
        last = self.add_parts(body, [], it.body)
        if it.test is not None:
            add_test(body, last)
        return node
