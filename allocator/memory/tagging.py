"""`allocator.tagged`."""

from collections.abc import Iterator
from contextlib import contextmanager

from allocator.memory._fast_path import enter_tag, leave_tag
from allocator.support._runtime import uninterrupted_context


def checked_tag(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a tag must be a string, got {name!r}")
    if not name:
        raise ValueError("a tag must not be empty")
    return "".join(name)  # A member of an enum becomes plain text, which a snapshot can hold.


@uninterrupted_context
def tagged(name: str) -> Iterator[None]:
    """In this block, allocate from pages that belong to the tag, which `offload` can move.

    The innermost tag counts. It is local to the thread or task.
    """
    yield from _under(checked_tag(name))


@contextmanager
def untagged() -> Iterator[None]:
    """For this package's own memory, which must not move or be discarded with the caller's tag."""
    yield from _under(None)


def _under(name: str | None) -> Iterator[None]:
    tag = enter_tag(name)
    try:
        yield
    finally:
        leave_tag(tag)
