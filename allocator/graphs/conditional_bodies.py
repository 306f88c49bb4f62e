"""What a capture knows of its conditional nodes."""

from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field

from allocator.backends.base import Conditional, Executable, Node, SourceGraph, Stream

Parts = list[Executable | Conditional]


@dataclass
class ConditionalBodies:
    """Each stream has another on which its bodies are captured, and so a branch for their memory.

    A loop's body therefore never reuses a block from before the loop, which its next step may read.
    """

    graphs: dict[Node, SourceGraph] = field(default_factory=dict)
    streams: dict[Hashable, Stream] = field(default_factory=dict)
    """By the key of the stream whose bodies each takes."""
    open: list[tuple[Stream, Parts]] = field(default_factory=list)
    """The bodies that are being captured, the outermost first."""
    allocated: set[int] = field(default_factory=set)
    """The addresses that have been allocated in them."""
    lent: ExitStack = field(default_factory=ExitStack)
    """Returns the streams, once the capture has ended."""
