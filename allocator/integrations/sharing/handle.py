"""`share`, and the handle that it returns."""

import os
import secrets
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from allocator.cupy_types import Array, ndarray, require_cupy
from allocator.integrations.sharing.link import GoneError, Hold, released_error
from allocator.integrations.sharing.mapping import Mapping
from allocator.integrations.sharing.server import server, server_at
from allocator.integrations.sharing.shared import Shared
from allocator.support._runtime import uninterrupted
from allocator.support.finalizers import WeakTable

_DLPACK_CUDA = 2

_mappings = WeakTable[Mapping]()
"""By key. CuPy sees that two arrays overlap only if their memory has one address."""


class _Name(NamedTuple):
    """What a pickle holds. An empty array has no memory, and so no address or key."""

    shape: tuple[int, ...]
    dtype: Any
    strides: tuple[int, ...]
    address: str = ""
    key: str = ""


class SharedArray:
    """What `share` returns. It pickles, and each copy keeps the memory valid until it is closed."""

    __module__ = "allocator"

    def __init__(self, name: _Name, keeper: Shared | Hold | None = None) -> None:
        self._name = name
        self._keeper = keeper
        self._is_closed = False

    def open(self) -> Array:
        """A CuPy array over the same memory, which stays valid for as long as the array lives."""
        require_cupy("open()")
        shape, dtype, strides, _, key = self._name
        if (keeper := self._keep()) is None:
            return ndarray(shape, dtype)
        if isinstance(keeper, Shared):
            pointer = keeper.array.data
        else:
            pointer = (_mappings.get(key) or _map(key, keeper)).pointer()
        return ndarray(shape, dtype, pointer, strides)

    def close(self) -> None:
        """Let go, as dropping the handle does. Arrays that were opened stay valid.

        In the process that shared it, this also gives up the copies that `multiprocessing` has
        sent and nobody has received.
        """
        self._is_closed, self._keeper = True, None
        if owner := server_at(self._name.address):
            for ticket, shared in owner.in_transit.copy().items():
                if shared.key == self._name.key:
                    owner.in_transit.pop(ticket, None)

    def __repr__(self) -> str:
        return f"<SharedArray of shape {self._name.shape} and dtype {self._name.dtype}>"

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_if_closed()
        return self._name._asdict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._name = _Name(*map(state.__getitem__, _Name._fields))
        self._keeper, self._is_closed = None, False
        # An error here would end a pool's worker, so it is left for `open` to raise.
        with suppress(GoneError, OSError):
            self._keep(state.get("ticket"))

    def _reduce_for_sending(self) -> tuple[Any, tuple[type], dict[str, Any]]:
        """A queue drops its item before the reader has it, so a ticket keeps the memory."""
        state, ticket = self.__getstate__(), secrets.token_hex(16)
        with suppress(GoneError, OSError):
            if isinstance(keeper := self._keep(), Shared):
                server().in_transit[ticket] = keeper
            elif keeper:
                keeper.ask(ticket=ticket)
        return object.__new__, (SharedArray,), state | {"ticket": ticket}

    def _keep(self, ticket: str | None = None) -> Shared | Hold | None:
        self._refuse_if_closed()
        *_, address, key = self._name
        if owner := server_at(address):
            self._keeper = owner.shared.get(key)
            owner.in_transit.pop(ticket or "", None)
            if self._keeper is None:
                raise released_error()
        elif key and not (isinstance(self._keeper, Hold) and self._keeper.process == os.getpid()):
            self._keeper = Hold(address, key, ticket)
        return self._keeper

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise ValueError("the handle has been closed")


ForkingPickler.register(SharedArray, SharedArray._reduce_for_sending)


def _map(key: str, hold: Hold) -> Mapping:
    return _mappings.setdefault(key, Mapping(hold))


@uninterrupted
def share(array: Array) -> SharedArray:
    """A handle that pickles, and whose `open()` gives another process an array over this memory.

    This waits for the device, so the reader sees all the work that was queued. `array` is a CuPy
    array, or one that `cupy.from_dlpack` takes, such as a tensor.
    """
    require_cupy("share()")
    if not isinstance(array, ndarray):
        array = _from_dlpack(array)
    name = _Name(array.shape, array.dtype, array.strides)
    if not array.size:
        return SharedArray(name)
    shared, owner = Shared(array), server()
    owner.shared[shared.key] = shared
    return SharedArray(name._replace(address=owner.address, key=shared.key), shared)


def _from_dlpack(array: Any) -> Array:
    import cupy

    if not hasattr(array, "__dlpack__") or array.__dlpack_device__()[0] != _DLPACK_CUDA:
        raise TypeError(f"array must be a CuPy array or another on a GPU, got {type(array)}")
    return cupy.from_dlpack(array)
