"""What the library adapters are given by the code that follows captures."""

from collections.abc import Callable, Hashable, Iterable, Sized
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from allocator.cupy_types import Stream


class Resources(Protocol):
    """Where a library adapter keeps objects that own device memory, such as FFT plans."""

    def get(self, key: Hashable, /) -> object: ...

    def __setitem__(self, key: Hashable, resource: object, /) -> None: ...


class LibraryCall(Protocol):
    """One call of a library, in a capture."""

    def keep(self, thing: object, /) -> None:
        """The graph's nodes need this for as long as they exist."""

    def workspace(self, size: int) -> int:
        """The address of scratch memory, which no node that can run at the same time uses."""

    def replace_workspaces(self, size: int) -> bool:
        """Point the call's nodes at a `workspace`, for each of that size that the library owns.

        Returns whether they now use none of the library's memory.
        """

    def charge(self, size: int) -> Callable[[], None]:
        """Count memory that the library is about to take from the driver, or raise if the limit
        leaves no room for it. Call the result once the library has released it."""


class LibraryHooks(NamedTuple):
    """What a library adapter is given."""

    in_call: Callable[[Stream, Iterable[int]], AbstractContextManager[LibraryCall] | None]
    """Given a library call's stream and the addresses that it is passed: None outside a capture, or
    else a context for the call."""
    order_key: Callable[[], Hashable | None]
    """None unless the current stream is in a capture that this package began. Calls that are
    captured under equal keys are on one stream, and never run at once."""
    is_watched: Callable[[object], bool]
    """Whether a memory object is a live block of an allocator that watches captures."""
    open_captures: Sized
    """Empty unless a capture that was seen to begin is open, on any thread."""
