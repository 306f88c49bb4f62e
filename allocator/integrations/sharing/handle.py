"""`share`, and the handle that it returns, which keeps an array's memory valid in any process.

A pickled handle holds only a description: the array's layout, the address of the owner's server,
and a secret key. A live handle also has a keeper. In the owner that is the `ExportedArray`, and in
a reader it is a `RemoteHold`, which is taken as the handle is unpickled.

A plain pickle keeps nothing, so the owner must keep its handle until a reader has unpickled it.
`multiprocessing` drops what it has sent before the reader has it. Its pickles therefore carry a
ticket, for which the owner keeps the array until a reader presents it, or the owner closes the
handle. An open handle, an opened array and an unused ticket each keep the memory from reuse.

This module has no lock. `owner` and `reader` protect their own state.
"""

import os
import secrets
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from allocator.cupy_types import Array, ndarray, require_cupy
from allocator.integrations.sharing.owner import ExportedArray, server, server_at
from allocator.integrations.sharing.reader import (
    GoneError,
    RemoteHold,
    imported_memory,
    released_error,
)
from allocator.support._runtime import uninterrupted

_DLPACK_CUDA = 2


class _Description(NamedTuple):
    """What a pickled handle holds. An empty array has no memory, and so no address or key."""

    shape: tuple[int, ...]
    dtype: Any
    strides: tuple[int, ...]
    address: str = ""
    key: str = ""


class SharedArray:
    """A handle to an array that `share` returns, and that another process can open.

    It pickles, and each copy keeps the memory valid until it is closed.
    """

    __module__ = "allocator"

    def __init__(
        self, description: _Description, keeper: ExportedArray | RemoteHold | None = None
    ) -> None:
        self._description = description
        self._keeper = keeper
        self._is_closed = False

    def open(self) -> Array:
        """Return a CuPy array over the same memory, which stays valid while that array lives."""
        require_cupy("open()")
        shape, dtype, strides, _, key = self._description
        if (keeper := self._keep()) is None:
            return ndarray(shape, dtype)
        if isinstance(keeper, ExportedArray):
            pointer = keeper.array.data
        else:
            pointer = imported_memory(key, keeper).pointer()
        return ndarray(shape, dtype, pointer, strides)

    def close(self) -> None:
        """Stop keeping the memory, as dropping the handle does. Opened arrays stay valid.

        In the process that shared the array, this also gives up the copies that `multiprocessing`
        has sent and nobody has received.
        """
        self._is_closed, self._keeper = True, None
        if owner := server_at(self._description.address):
            owner.cancel_tickets(self._description.key)

    def __repr__(self) -> str:
        shape, dtype, *_ = self._description
        return f"<SharedArray of shape {shape} and dtype {dtype}>"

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
            if isinstance(keeper := self._keep(), ExportedArray):
                server().in_transit[ticket] = keeper
            elif keeper:
                keeper.ask(ticket=ticket)
        return object.__new__, (SharedArray,), state | {"ticket": ticket}

    def _keep(self, ticket: str | None = None) -> ExportedArray | RemoteHold | None:
        """Return this process's keeper, taking a hold if need be. An empty array has none.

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
def share(array: Array) -> SharedArray:
    """Return a handle that pickles, and whose `open()` gives another process the same memory.

    This waits for the device, so the reader sees all the work that was queued. `array` is a CuPy
    array, or one that `cupy.from_dlpack` takes, such as a tensor.
    """
    require_cupy("share()")
    if not isinstance(array, ndarray):
        array = _from_dlpack(array)
    description = _Description(array.shape, array.dtype, array.strides)
    if not array.size:
        return SharedArray(description)
    exported, owner = ExportedArray(array), server()
    owner.arrays[exported.key] = exported
    return SharedArray(description._replace(address=owner.address, key=exported.key), exported)


def _from_dlpack(array: Any) -> Array:
    import cupy

    if not hasattr(array, "__dlpack__") or array.__dlpack_device__()[0] != _DLPACK_CUDA:
        raise TypeError(f"array must be a CuPy array or another on a GPU, got {type(array)}")
    return cupy.from_dlpack(array)
