"""`share`, and the handle that it returns, which keeps arrays' memory valid in any process.

A pickled handle holds only a description: the arrays' layouts and where they lie, the address of
the owner's server, and a secret key. A live handle also has a keeper. In the owner that is the
`ExportedArrays`, and in a reader it is a `RemoteHold`, which is taken as the handle is unpickled.

A plain pickle keeps nothing, so the owner must keep its handle until a reader has unpickled it.
`multiprocessing` drops what it has sent before the reader has it. Its pickles therefore carry a
ticket, for which the owner keeps the arrays until a reader presents it, or the owner closes the
handle. An open handle, an opened array and an unused ticket each keep the memory from reuse.

This module has no lock. `owner` and `reader` protect their own state.
"""

import copy
import os
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from allocator.cupy_types import Array, ndarray, require_cupy
from allocator.integrations.sharing.owner import ExportedArrays, naming, server, server_at
from allocator.integrations.sharing.reader import (
    GoneError,
    ImportedMemory,
    RemoteHold,
    released_error,
)
from allocator.integrations.sharing.wire import SharedMemory
from allocator.support._runtime import interruptibly, uninterrupted

_DLPACK_CUDA = 2


@dataclass(frozen=True)
class _Item:
    """Stands for one array in the structure that was shared."""

    shape: tuple[int, ...]
    dtype: Any
    strides: tuple[int, ...]
    number: int | None
    """Its index in `SharedMemory.places`, or None if it is empty and so has no memory."""


class _Description(NamedTuple):
    """What a pickled handle holds. If every array is empty, there is no address or key."""

    structure: Any
    """What `share` was given, with an `_Item` in place of each array."""
    memory: SharedMemory = SharedMemory([], [])
    address: str = ""
    key: str = ""


class SharedArray:
    """A handle to the arrays that `share` was given, which another process can open.

    It pickles, and each copy keeps the memory valid until it is closed.
    """

    __module__ = "allocator"

    def __init__(
        self, description: _Description, keeper: ExportedArrays | RemoteHold | None = None
    ) -> None:
        self._description = description
        self._keeper = keeper
        self._is_closed = False

    @uninterrupted
    def open(self) -> Any:
        """Return a CuPy array over the same memory, or a list, tuple or dict like the shared one.

        All the memory stays valid while any of those arrays lives.
        """
        require_cupy("open()")
        structure, memory, *_ = self._description
        pointers = []
        if isinstance(keeper := interruptibly(self._keep), ExportedArrays):
            pointers = [array.data for array in keeper.arrays]
        elif keeper:
            imported = ImportedMemory(keeper, memory)
            pointers = [imported.pointer(*place) for place in memory.places]

        def open_item(item: _Item, name: str) -> Array:
            if item.number is None:
                return ndarray(item.shape, item.dtype)
            return ndarray(item.shape, item.dtype, pointers[item.number], item.strides)

        return _map_items(open_item, structure)

    def close(self) -> None:
        """Stop keeping the memory, as dropping the handle does. Opened arrays stay valid.

        In the process that shared them, this also gives up the copies that `multiprocessing`
        has sent and nobody has received.
        """
        self._is_closed, self._keeper = True, None
        if owner := server_at(self._description.address):
            owner.cancel_tickets(self._description.key)

    def __repr__(self) -> str:
        if isinstance(item := self._description.structure, _Item):
            return f"<SharedArray of shape {item.shape} and dtype {item.dtype}>"
        return f"<SharedArray of a {type(item).__name__} of length {len(item)}>"

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_if_closed()
        return self._description._asdict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._description = _Description(*map(state.__getitem__, _Description._fields))
        self._keeper, self._is_closed = None, False
        # An error here would end a pool's worker, so it is left for `open` to raise.
        with suppress(GoneError, OSError):
            self._keep(state.get("ticket"))

    def _reduce_for_sending(self) -> tuple[Any, tuple[type], dict[str, Any]]:
        """Pickle with a ticket, since a queue drops its item before the reader has it."""
        state, ticket = self.__getstate__(), secrets.token_hex(16)
        with suppress(GoneError, OSError):
            if isinstance(keeper := self._keep(), ExportedArrays):
                server().in_transit[ticket] = keeper
            elif keeper:
                keeper.ask(ticket=ticket)
        return object.__new__, (SharedArray,), state | {"ticket": ticket}

    def _keep(self, ticket: str | None = None) -> ExportedArrays | RemoteHold | None:
        """Return this process's keeper, taking a hold if need be. Empty arrays need none.

        A forked child takes its own hold, since the parent's does not count for it.
        """
        self._refuse_if_closed()
        *_, address, key = self._description
        if owner := server_at(address):
            self._keeper = owner.arrays.get(key)
            owner.in_transit.pop(ticket or "", None)
            if self._keeper is None:
                raise released_error()
        elif key:
            is_held = isinstance(self._keeper, RemoteHold) and self._keeper.process == os.getpid()
            if not is_held:
                self._keeper = RemoteHold(address, key, ticket)
        return self._keeper

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise ValueError("the handle has been closed")


ForkingPickler.register(SharedArray, SharedArray._reduce_for_sending)


@uninterrupted
def share(array: Any) -> SharedArray:
    """Return a handle that pickles, and whose `open()` gives another process the same memory.

    `array` is a CuPy array, or one that `cupy.from_dlpack` takes, such as a tensor. It can also be
    a list, tuple or dict of those, such as a `state_dict`, and those can nest. This waits once for
    each device, so the reader sees all the work that was queued. If any item cannot be shared, the
    error names it, and nothing is shared.
    """
    require_cupy("share()")
    arrays: list[tuple[str, Array]] = []

    def describe(item: Any, name: str) -> _Item:
        if not isinstance(item, ndarray):
            with naming(name):
                item = _from_dlpack(item)
        if item.size:
            arrays.append((name, item))
        return _Item(item.shape, item.dtype, item.strides, len(arrays) - 1 if item.size else None)

    structure = _map_items(describe, array)
    if not arrays:
        return SharedArray(_Description(structure))
    exported, owner = ExportedArrays(arrays), server()
    owner.arrays[exported.key] = exported
    description = _Description(structure, exported.memory, owner.address, exported.key)
    return SharedArray(description, exported)


def _map_items(function: Callable[[Any, str], Any], value: Any, path: str = "") -> Any:
    """Return a structure like `value`, with `function(item, name)` in place of each item."""
    if isinstance(value, dict):
        mapped = copy.copy(value)  # This keeps the class, and the `_metadata` of a `state_dict`.
        for key, each in value.items():
            mapped[key] = _map_items(function, each, f"{path}[{key!r}]")
        return mapped
    if isinstance(value, list | tuple):
        items = [_map_items(function, each, f"{path}[{i}]") for i, each in enumerate(value)]
        return getattr(value, "_make", type(value))(items)  # A named tuple has `_make`.
    return function(value, f"the item {path}" if path else "the array")


def _from_dlpack(array: Any) -> Array:
    import cupy

    # `share` waits for the device, so PyTorch is spared its slow ordering of streams. Another
    # library may need that call in order to queue its work at all.
    is_tensor = isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))
    if is_tensor and array.is_cuda and array.get_device() == cupy.cuda.runtime.getDevice():
        return cupy.from_dlpack(array.__dlpack__(stream=-1))
    if not hasattr(array, "__dlpack__") or array.__dlpack_device__()[0] != _DLPACK_CUDA:
        where = f" on {array.device}" if hasattr(array, "device") else ""
        raise TypeError(f"it must be a CuPy array or another on a GPU, got {type(array)}{where}")
    return cupy.from_dlpack(array)
