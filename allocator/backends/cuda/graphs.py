"""Reads CUDA's captures, and learns when their graphs have ended."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any, cast

import cupy
from cuda.bindings import driver

from allocator.backends import base, open_captures
from allocator.backends._launch import EndFlag, before_deallocation
from allocator.backends.base import Executable, Fence, Node, Reading, SourceGraph, Stream, Use
from allocator.backends.cuda import contexts, escapes, pages, postponed
from allocator.backends.cuda._driver import NodeWalker, Scan
from allocator.backends.cuda.activity import activity
from allocator.backends.cuda.conditionals import CudaConditionals
from allocator.backends.cuda.contexts import relaxed_on
from allocator.backends.cuda.driver import NON_BLOCKING, checked, driver_table
from allocator.backends.cuda.fences import CudaFence
from allocator.backends.cuda.patching import patchable
from allocator.backends.cuda.uses import repoint, shift, uses_in
from allocator.backends.cupy_internals import finalizers, graph_drops
from allocator.backends.cupy_internals.libraries import (
    ADAPTERS,
    CACHING_ADAPTERS,
    cusolver,
    cusparse,
    cuts,
    refusals,
)
from allocator.backends.cupy_internals.stream_lives import device_behind, keeps_handle
from allocator.support._runtime import uninterrupted

_ON_HOST, _DEVICE_OR_MANAGED = 1, (2, 3)
_NCCL_REGISTERS = "NCCL_GRAPH_REGISTER"
_NO_DESTRUCTOR_SYNC = _MOVE = 1
_MOST_OWN_STREAMS = 8


class _UserObjectFlag(EndFlag):
    """A flag that is raised by the destructor of a CUDA user object."""

    user_object: object


class CudaGraphs:
    """`Graphs` for CUDA."""

    def __init__(self) -> None:
        self.stream_type: type = cupy.cuda.Stream
        self._walker = walker = NodeWalker(driver_table())
        self.conditionals = CudaConditionals(walker)
        self.dependencies, self.nodes = walker.dependencies, walker.nodes
        self.note_address = walker.note_address
        self.count_nodes, self.relaxed = walker.count_nodes, relaxed_on
        self._is_guarded = False
        # NCCL reads this once, at its first captured collective. By default it would register the
        # buffers, and a pooled capture replaces the pages under its outputs as it ends.
        os.environ.setdefault(_NCCL_REGISTERS, "0")

    def capture_of(self, stream: Stream) -> tuple[int, SourceGraph | None] | None:
        try:
            return self._walker.capture_of(stream.ptr)
        except RuntimeError:
            with relaxed_on(cupy.cuda.runtime.getDevice()):  # A new thread has no context yet.
                return self._walker.capture_of(stream.ptr)

    def device_of(self, stream: Any) -> int:
        if not isinstance(stream, (cupy.cuda.Stream, cupy.cuda.ExternalStream)):
            raise TypeError(
                f"stream must be a CuPy stream, got {stream!r}. Wrap another library's stream "
                "with cupy.cuda.Stream.from_external."
            )
        device = device_behind(stream)
        return int(cupy.cuda.runtime.getDevice()) if device is None else device

    def knows_device_of(self, stream: Stream) -> bool:
        return stream.ptr <= base.PER_THREAD or device_behind(stream) is not None

    def entering_capture(self, stream: Stream) -> AbstractContextManager[object]:
        return activity().entering_capture(stream.ptr)

    def frontier(self, stream: Stream) -> list[Node]:
        return self._walker.frontier(stream.ptr)

    def read(self, nodes: Iterable[Node], *, with_uses: bool = False) -> Reading:
        scan = Scan(with_leaves=with_uses)
        try:
            self._walker.walk(nodes, scan)
        except RuntimeError as error:
            return Reading(scan.addresses | scan.doubtful, str(error))
        addresses, doubtful = scan.addresses | scan.doubtful, scan.doubtful - scan.addresses
        uses = [use for leaf in scan.leaves or () for use in uses_in(*leaf, addresses)]
        handles, textures = self._walker.textures(scan)
        handles |= scan.arrays
        return Reading(addresses, None, uses, textures, doubtful, handles, scan.collective)

    every_handle = staticmethod(finalizers.every_handle)

    def collectives_register(self) -> bool:
        return os.environ.get(_NCCL_REGISTERS) != "0"

    def repoint(self, executable: Executable, uses: Sequence[Use], distance: int) -> Executable:
        return repoint(self._walker, executable, uses, distance)

    def shift(self, uses: Sequence[Use], distance: int) -> None:
        shift(self._walker, uses, distance)

    def allocation_at(self, address: int) -> range:
        status, start, size = driver.cuMemGetAddressRange(address)
        return range(0) if status else range(int(start), int(start) + size)

    def patchable(
        self, executable: Executable, locate: base.Locate, bodies: base.Bodies
    ) -> base.Patchable:
        return patchable(self._walker, executable, locate, bodies)

    def confining(self, confinement: base.Confinement | None) -> AbstractContextManager[object]:
        return escapes.confining(self._walker, confinement)

    def attach_flag(self, graph: SourceGraph) -> EndFlag:
        function, argument = (flag := _UserObjectFlag()).callback()
        create = driver.cuUserObjectCreate
        flag.user_object = checked(create, argument, function, 1, _NO_DESTRUCTOR_SYNC)
        checked(driver.cuGraphRetainUserObject, graph, flag.user_object, 1, _MOVE)
        return flag

    def detach_flag(self, graph: SourceGraph, flag: EndFlag) -> None:
        checked(driver.cuGraphReleaseUserObject, graph, cast(_UserObjectFlag, flag).user_object, 1)

    def after_launches(self, executable: Any) -> Fence:
        """An upload runs nothing, but follows the executable's earlier launches on any stream.

        A host function could report the end unasked, but 56 that are pending block every launch.
        """
        context = contexts.current_on(cupy.cuda.runtime.getDevice())
        streams = context.own_streams
        stream = next((each for each in streams if not driver.cuStreamQuery(each)[0]), None)
        if stream is None and len(streams) < _MOST_OWN_STREAMS:
            streams.append(int(checked(driver.cuStreamCreate, NON_BLOCKING)))
        stream = stream or streams[-1]
        checked(driver.cuGraphUpload, executable.graphExec, stream)
        return CudaFence.on(context, stream)

    def watch_drops(self) -> bool:
        return graph_drops.watch(cupy.cuda.Graph, driver_table())

    def before_drop(self, executable: Any, callback: Callable[[Any], None]) -> None:
        handle = executable.graphExec

        def call_back(referents: list[object]) -> None:
            callback(SimpleNamespace(graphExec=handle, referents=referents))

        before_deallocation(executable, call_back)

    def host_functions(self, executable: Any) -> list[object]:
        """CuPy's graph refers to nothing else, apart from its class."""
        if isinstance(executable, SimpleNamespace):
            return cast(list[object], executable.referents)
        return gc.get_referents(getattr(executable, "original", executable))

    def drop_when_idle(self, device: int, resources: list[object]) -> None:
        if resources:
            postponed.when_idle(device, resources.clear)

    def is_device_memory(self, address: int) -> bool:
        """A host page at a device address counts too, though the driver calls it host memory."""
        kind = cupy.cuda.runtime.pointerGetAttributes(address).type
        return kind in _DEVICE_OR_MANAGED or (kind != 0 and pages.is_reserved(address))

    def is_pinned(self, address: int) -> bool:
        return bool(cupy.cuda.runtime.pointerGetAttributes(address).type == _ON_HOST)

    def guard_captures(self, open_captures: Sized) -> None:
        if not self._is_guarded:
            self._is_guarded = True
            refusals.install(open_captures)
            finalizers.install()

    def is_stream_handle(self, number: int) -> bool:
        context = contexts.current()
        return context is not None and number in context.streams

    def owns_handle(self, stream: Stream) -> bool:
        return stream.ptr > base.PER_THREAD and keeps_handle(stream)

    def watch_libraries(self, hooks: base.LibraryHooks) -> None:
        for adapter in ADAPTERS:
            adapter.install(hooks)

    @contextmanager
    def using_resources(self, resources: base.Resources) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(cusparse.without_reading_back())
            for adapter in CACHING_ADAPTERS:
                stack.enter_context(adapter.using(resources))
            yield

    cutting = staticmethod(cuts.cutting)

    def evict_resources(self) -> None:
        for adapter in CACHING_ADAPTERS:
            adapter.evict()
        self.destroy_spare_handles()

    def destroy_spare_handles(self) -> None:
        if not cusolver.has_spare_handles() or open_captures.any_open(self):
            return
        if not activity().is_capturing(cupy.cuda.runtime.getDevice()):
            cusolver.destroy_spare_handles()


@uninterrupted
@cache
def cuda_graphs() -> CudaGraphs:
    """There is one, since any allocator's arrays can be in any capture."""
    return CudaGraphs()
