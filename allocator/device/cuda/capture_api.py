"""`CaptureApi` for CUDA: queries captures, scans their nodes, and learns when a graph has ended.

The driver calls of every capture are compiled, in `NodeWalker` and `GraphEnds`. `nodes.py` changes
addresses.

The driver has no call that says when a destroyed graph's last launch has ended, so there are two
ways to find out. For an executable that we hold, `after_launches` queues an upload, which CUDA
orders after its launches, and then a fence. For graphs that others can copy, `attach_flag` gives
the graph a CUDA user object, which every copy inherits, and whose destructor raises a flag from a
thread of the driver's. The first costs a launch nothing, so it is used wherever it can be.

No lock is taken.
"""

import gc
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, cast

import cupy
from cuda.bindings import driver

from allocator.cupy_patches import escapes
from allocator.cupy_patches.escapes import EscapeListener
from allocator.cupy_patches.streams import device_behind, keeps_handle, watch_graph_drops
from allocator.cupy_types import PER_THREAD, Stream
from allocator.device._launch import EndFlag
from allocator.device.base import Device
from allocator.device.capture_api import (
    Bodies,
    CaptureApi,
    Executable,
    Locate,
    Node,
    Patchable,
    ScanResult,
    SourceGraph,
    Use,
)
from allocator.device.cuda import contexts, pages
from allocator.device.cuda._driver import GraphEnds, NodeWalker, Scan
from allocator.device.cuda.activity import activity
from allocator.device.cuda.conditionals import CudaConditionals
from allocator.device.cuda.contexts import CudaFence, relaxed_on
from allocator.device.cuda.driver import NON_BLOCKING, checked, driver_table
from allocator.device.cuda.nodes import patchable, repoint, shift, uses_in
from allocator.device.pending import Fence
from allocator.support._runtime import before_deallocation

_ON_HOST, _DEVICE_OR_MANAGED = 1, (2, 3)
_NCCL_REGISTERS = "NCCL_GRAPH_REGISTER"
_MOST_OWN_STREAMS = 8


class _UserObjectFlag(EndFlag):
    """A flag that is raised by the destructor of a CUDA user object."""

    user_object: int


class CudaCaptureApi(CaptureApi):
    """`CaptureApi` for CUDA."""

    has_libraries = True

    def __init__(self, device_numbered: Callable[[int], Device]) -> None:
        self.open_captures = {}
        self._device_numbered = device_numbered
        self.stream_type: type = cupy.cuda.Stream
        self._walker = walker = NodeWalker(driver_table())
        self._ends = GraphEnds(driver_table())
        self.conditionals = CudaConditionals(walker)
        self.note_address = walker.note_address
        # NCCL reads this once, at its first captured collective. By default it would register the
        # buffers, and a pooled capture replaces the pages under its outputs as it ends.
        os.environ.setdefault(_NCCL_REGISTERS, "0")

    def capture_of(self, stream: Stream) -> tuple[int, SourceGraph | None] | None:
        try:
            return self._walker.capture_of(stream.ptr)
        except RuntimeError:
            with relaxed_on(cupy.cuda.runtime.getDevice()):  # A new thread has no context yet.
                return self._walker.capture_of(stream.ptr)

    def device_of(self, stream: Any) -> Device:
        if not isinstance(stream, (cupy.cuda.Stream, cupy.cuda.ExternalStream)):
            raise TypeError(
                f"stream must be a CuPy stream, got {stream!r}. Wrap another library's stream "
                "with cupy.cuda.Stream.from_external."
            )
        device = device_behind(stream)
        return self._device_numbered(cupy.cuda.runtime.getDevice() if device is None else device)

    def knows_device_of(self, stream: Stream) -> bool:
        return stream.ptr <= PER_THREAD or device_behind(stream) is not None

    def entering_capture(self, stream: Stream) -> AbstractContextManager[object]:
        return activity().entering_capture(stream.ptr)

    def frontier(self, stream: Stream) -> list[Node]:
        return self._walker.frontier(stream.ptr)

    def dependencies(self, node: Node) -> list[Node]:
        return self._walker.dependencies(node)

    def nodes(self, graph: SourceGraph) -> list[Node]:
        return self._walker.nodes(graph)

    def count_nodes(self, graph: SourceGraph) -> int:
        return self._walker.count_nodes(graph)

    def scan(self, nodes: Iterable[Node], *, with_uses: bool = False) -> ScanResult:
        scan = Scan(with_leaves=with_uses)
        try:
            self._walker.walk(nodes, scan)
        except RuntimeError as error:
            return ScanResult(scan.addresses | scan.doubtful, str(error))
        addresses, doubtful = scan.addresses | scan.doubtful, scan.doubtful - scan.addresses
        uses: list[Use] = []
        for leaf in scan.leaves or ():
            uses += uses_in(*leaf, addresses)
        handles, textures = self._walker.textures(scan)
        handles |= scan.arrays
        return ScanResult(addresses, None, uses, textures, doubtful, handles, scan.collective)

    def collectives_register(self) -> bool:
        return os.environ.get(_NCCL_REGISTERS) != "0"

    def repoint(self, executable: Executable, uses: Sequence[Use], distance: int) -> Executable:
        return repoint(self._walker, executable, uses, distance)

    def shift(self, uses: Sequence[Use], distance: int) -> None:
        shift(self._walker, uses, distance)

    def allocation_at(self, address: int) -> range:
        status, start, size = driver.cuMemGetAddressRange(address)
        return range(0) if status else range(int(start), int(start) + size)

    def patchable(self, executable: Executable, locate: Locate, bodies: Bodies) -> Patchable:
        return patchable(self._walker, executable, locate, bodies)

    def confining(self, confinement: EscapeListener | None) -> AbstractContextManager[object]:
        return escapes.confining(self._walker.capture_of, confinement)

    def attach_flag(self, graph: SourceGraph) -> EndFlag:
        flag = _UserObjectFlag()
        flag.user_object = self._ends.create_user_object(*flag.callback())
        self._ends.give_reference(graph, flag.user_object)
        return flag

    def detach_flag(self, graph: SourceGraph, flag: Any) -> None:
        self._ends.take_reference(graph, flag.user_object)
        self._ends.drop_reference(flag.user_object)

    def executable_at(self, handle: Any) -> Executable:
        return cast(Executable, SimpleNamespace(graphExec=handle, referents=[]))

    def end_without_flag(
        self, stream: Stream, flag: Any, end_capture: Callable[[], Executable]
    ) -> Executable:
        """Hold the graph's reference to the user object meanwhile, so that the flag stays down."""
        if (graph := self.open_graph(stream)) is None:
            return end_capture()  # This raises.
        self._ends.take_reference(graph, flag.user_object)
        try:
            executable = end_capture()
        except BaseException:
            # The capture may still be open, as when the wrong thread tried to end it.
            if (graph := self.open_graph(stream)) is None:
                self._ends.drop_reference(flag.user_object)
            else:
                self._ends.give_reference(graph, flag.user_object)
            raise
        self._ends.give_reference(executable.graph, flag.user_object)
        return executable

    def after_launches(self, executable: Any) -> Fence:
        """Queue an upload, which runs nothing but follows the executable's launches on any stream.

        A host function could report the end unasked, but 56 that are pending block every launch.
        """
        context = contexts.current_on(cupy.cuda.runtime.getDevice())
        streams = context.own_streams
        stream = self._ends.first_idle(streams)
        if stream is None and len(streams) < _MOST_OWN_STREAMS:
            streams.append(int(checked(driver.cuStreamCreate, NON_BLOCKING)))
        stream = stream or streams[-1]
        self._ends.upload(executable.graphExec, stream)
        return CudaFence.on(context, stream)

    def watch_drops(self) -> bool:
        return watch_graph_drops(cupy.cuda.Graph, driver_table())

    def before_drop(self, executable: Any, callback: Callable[[Any], None]) -> None:
        handle = executable.graphExec

        def call_back(referents: list[object]) -> None:
            callback(SimpleNamespace(graphExec=handle, referents=referents))

        before_deallocation(executable, call_back)

    def host_functions(self, executable: Any) -> list[object]:
        """Return all that CuPy's graph refers to, which is only those functions and its class."""
        if isinstance(executable, SimpleNamespace):
            return cast(list[object], executable.referents)
        return gc.get_referents(getattr(executable, "original", executable))

    def is_device_memory(self, address: int) -> bool:
        """A host page at a device address counts too, though the driver calls it host memory."""
        kind = cupy.cuda.runtime.pointerGetAttributes(address).type
        return kind in _DEVICE_OR_MANAGED or (kind != 0 and pages.is_reserved(address))

    def is_pinned(self, address: int) -> bool:
        return bool(cupy.cuda.runtime.pointerGetAttributes(address).type == _ON_HOST)

    def is_stream_handle(self, number: int) -> bool:
        context = contexts.current()
        return context is not None and number in context.streams

    def owns_handle(self, stream: Stream) -> bool:
        return stream.ptr > PER_THREAD and keeps_handle(stream)
