"""Explains what cannot be captured, and refuses what a replay would get wrong in silence."""

import itertools
import re
import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from allocator.support.call_sites import Frame, Stack, is_ours, trail_of

_ABOUT_CAPTURE = re.compile(r"stream.?capture|is capturing|during capture", re.IGNORECASE)
_INVALIDATED = re.compile(r"capture.?(was )?invalidated", re.IGNORECASE)
_INVALIDATES = re.compile(
    r"capture.?(unsupported|implicit|isolation|unjoined|unmatched|merge|wrong)|not permitted",
    re.IGNORECASE,
)
SEE_EXPLAIN = "allocator.explain(fn, *args) lists every such obstacle at once."
_REMEDY = (
    "Wrap that call in allocator.eager(...), or move it out of the function. Reads by the host, "
    "uploads that change, shapes that depend on data and cuRAND cannot be captured, nor can work "
    "on a stream that does not fork from the current one and join it again."
)
_tokens = itertools.count()


class _Thread(threading.local):
    """What this thread is doing with a graphed function."""

    builder: Any = None
    """The builder whose capture this thread is running the function in."""
    warming = False
    has_warned = False
    """Whether a function further up the stack runs eagerly and has said why."""

    def __init__(self) -> None:
        self.token = next(_tokens)
        """Unlike a thread's id, this is never used again."""


this_thread = _Thread()


class GivenUp(BaseException):
    """The capture is of no use, and nothing has run yet."""


class Aliased(GivenUp):
    """The function also reaches an argument by another name, and must see that they overlap."""


class Unclean(GivenUp):
    """The function was about to do something that no replay could repeat."""


class Unreadable(GivenUp):
    """The graph cannot be pointed at the caller's arrays."""


class Postponed(GivenUp):
    """Capturing now would wait for a device that stays busy."""


class Disturbed(GivenUp):
    """Another thread may have invalidated the capture. Its text is the line that noticed."""


class NeedsHost(GivenUp):
    """A loop or branch cannot be a conditional node. `advice` is for what users can mend."""

    def __init__(self, reason: str, advice: bool = False) -> None:
        self.reason = reason
        self.advice = f"has a condition that the host tests, because {reason}." if advice else None


class Unfit(GivenUp):
    """These values of the dynamic arguments need another graph, or make the function raise."""


def is_about_capture(error: BaseException) -> bool:
    return bool(_ABOUT_CAPTURE.search(str(error))) or type(error).__name__ == "CuFFTError"


def follows_invalidation(error: BaseException, *, is_invalid: bool) -> bool:
    """Whether the capture was invalid by the time of the error, for all that can be told.

    CUDA has several errors for the call that invalidates a capture, and one for all later calls.
    """
    texts, cause = [], cast(BaseException | None, error)
    while cause is not None:
        texts.append(str(cause))
        cause = cause.__cause__
    text = " ".join(texts)
    return not _INVALIDATES.search(text) and (is_invalid or bool(_INVALIDATED.search(text)))


class NotCapturable(RuntimeError):
    """Names the user's line, and the remedy."""

    @classmethod
    def at(cls, stack: Stack, problem: object, name: str, remedy: str = _REMEDY) -> "NotCapturable":
        is_compiled = all(
            each.filename.endswith(".pyx") or is_ours(each.filename) for each in stack
        )
        where = f"something in {name}" if is_compiled else trail_of(stack)
        return cls(f"{where} cannot be captured: {problem}. {remedy} {SEE_EXPLAIN}")


def not_capturable(error: BaseException, name: str) -> NotCapturable:
    return NotCapturable.at(stack_of(error), error, name)


def stack_of(error: BaseException) -> Stack:
    frames = traceback.extract_tb(error.__traceback__)
    return tuple(Frame(each.filename, each.lineno or 0, each.name) for each in reversed(frames))


def name_of(function: Callable[..., Any]) -> str:
    """It avoids `repr`, which would read any arrays that are bound to the function."""
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return str(getattr(function, "__qualname__", name))


def refuse_draw() -> None:
    if this_thread.builder is not None:
        raise RuntimeError(
            "during capture a draw from a RandomState is fixed, so every replay would repeat the "
            "numbers"
        )
