"""Uploads a large array through the pinned pool a piece at a time, where CuPy stages it whole.

CuPy copies a host array into one pinned block before it uploads it, so an array larger than the
pinned pool's limit could not be staged. Here the array goes in pieces, and converting one piece
overlaps the copy of the one before. Anything that CuPy can stage within the limit is left to CuPy.

Each piece's block is held until its copy has ended: by the upload while that lasts, and then by the
device's `Pending`. The caller may change its array as soon as the upload returns. No lock is needed
beyond the pinned pool's.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from allocator.cupy_patches import host_objects
from allocator.cupy_patches.default_pool import drop_finished_uploads
from allocator.cupy_types import Array, Event, ndarray
from allocator.device.pending import Fence
from allocator.graphs.registry import registry
from allocator.host.pinned import PinnedPool
from allocator.runtime import Runtime
from allocator.support._runtime import run_handlers, uninterrupted
from allocator.support.sizes import KiB, MiB

_SMALLEST_PIECE, _LARGEST_PIECE, _PIECES_IN_LIMIT = 64 * KiB, 16 * MiB, 4
_ON_DEVICE = "__cuda_array_interface__", "__cupy_get_ndarray__"
_NUMERIC = "biufc"
_WIDEST_ITEM = 16


class Staging:
    """A pinned pool, and the uploads that go through it."""

    def __init__(self, runtime: Runtime, limit: int) -> None:
        self._backend = runtime.backend
        self._finish_copies = partial(_finish_copies, runtime)
        self.pool = PinnedPool(runtime.backend, limit, self._finish_copies)
        piece = min(limit // _PIECES_IN_LIMIT, _LARGEST_PIECE) if limit else _LARGEST_PIECE
        self._piece = max(piece // _SMALLEST_PIECE, 1) * _SMALLEST_PIECE

    def upload(self, source: Any, dtype: Any, order: Any, blocking: bool) -> Array:
        """Upload as `cupy.array` would, or return None if CuPy can stage it within the limit."""
        if order not in (None, *"KACFkacf") or not self._may_be_large(source):
            return None
        order = (order or "K").upper()
        if order in "KA":
            order = "F" if isinstance(source, np.ndarray) and source.flags.fnc else "C"
        if order == "C" and _is_stack(source):
            shape, own_dtype = (len(source), *source[0].shape), source[0].dtype
        else:
            source = np.asarray(source, None if isinstance(source, np.ndarray) else dtype)
            shape, own_dtype = source.shape, source.dtype
        dtype = np.dtype(own_dtype if dtype is None else dtype)
        if own_dtype.kind not in _NUMERIC or dtype.kind not in _NUMERIC or not shape or 0 in shape:
            return None
        if self._backend.locator()[1] is None or self._needs_no_staging(source, dtype, order):
            return None
        array = ndarray(shape, dtype.newbyteorder("="), order=order)
        self._fill(array, *((source, shape) if order == "C" else (source.T, shape[::-1])))
        if blocking:
            self._backend.devices[array.data.device_id].current_stream().synchronize()
        return array

    def _may_be_large(self, source: Any) -> bool:
        count = 1
        while isinstance(source, (list, tuple)) and source:
            count, source = count * len(source), source[0]
        if isinstance(source, (np.ndarray, np.generic, Number)):
            size = count * getattr(source, "size", 1) * _WIDEST_ITEM
            return size > min(self._piece, self.pool.unused_limit)
        if any(hasattr(source, name) for name in _ON_DEVICE):
            return False
        return hasattr(source, "__array__")  # Only converting it tells its size.

    def _needs_no_staging(self, source: Any, dtype: Any, order: str) -> bool:
        if not (isinstance(source, np.ndarray) and source.dtype == dtype and dtype.isnative):
            return False
        is_dense = (source if order == "C" else source.T).flags.c_contiguous
        return is_dense and self._backend.copies.is_pinned(source.ctypes.data)

    @uninterrupted
    def _fill(self, array: Array, source: Any, shape: Sequence[int]) -> None:
        backend, target = self._backend, array.data.ptr
        device = backend.devices[array.data.device_id]
        own = deque[tuple[Event, Fence, object]]()
        self._finish_copies(False)
        try:
            for piece, piece_shape in _pieces(source, shape, self._piece // array.itemsize):
                size = (count := math.prod(piece_shape)) * array.itemsize
                while own and own[0][1].done():
                    own.popleft()
                while (block := self.pool.malloc_if_room(size)) is None and own:
                    own[0][0].synchronize()
                    own.popleft()
                # If the program's own pinned arrays have filled the pool, the driver stages it.
                staged = np.frombuffer(
                    bytearray(size) if block is None else block, array.dtype, count
                )
                np.copyto(staged.reshape(piece_shape), piece, casting="unsafe")
                event = backend.copies.upload_span(target, staged.ctypes.data, size)
                own.append((event, device.as_fence(event), staged))
                target += size
                del block, staged
                run_handlers()
        finally:
            for _, fence, held in own:
                device.pending.after(fence, [held].clear)


def _finish_copies(runtime: Runtime, wait: bool) -> None:
    """Drop the blocks of copies and of dead graphs that have ended, CuPy's own included."""
    backend = runtime.backend
    devices = {backend.current_device(), *backend.devices_in_use()}
    if wait:
        for record in list(registry.open.values()):
            record.drop_unused_host_objects()
        for device in devices:
            device.wait()
    if host_objects.holders:
        runtime.cache().graphs.catch_up(briefly=not wait)
        runtime.cache().totals()  # This notices the graphs that have died.
    for device in devices:
        if wait:
            device.pending.finish()
        device.pending.poll()
    with backend.current_device().relaxed():
        drop_finished_uploads()


def _is_stack(source: Any) -> bool:
    """Say whether the source is a list of like arrays, which need not be joined on the host."""
    return isinstance(source, (list, tuple)) and all(
        type(each) is np.ndarray and (each.shape, each.dtype) == (source[0].shape, source[0].dtype)
        for each in source
    )


def _pieces(source: Any, shape: Sequence[int], most: int) -> Iterator[tuple[Any, Sequence[int]]]:
    """Yield runs of at most so many items, in C order, each with its shape."""
    if rows := most // math.prod(shape[1:]):
        for start in range(0, shape[0], rows):
            yield source[start : start + rows], (min(rows, shape[0] - start), *shape[1:])
    else:
        for row in source:
            yield from _pieces(row, shape[1:], most)
