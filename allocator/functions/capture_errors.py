"""Explains what cannot be captured, and refuses what a replay would get wrong in silence."""

import itertools
import re
import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from allocator.support.call_sites import Frame, users_frame

_ABOUT_CAPTURE = re.compile(r"stream.?capture|is capturing|during capture", re.IGNORECASE)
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

    def __init__(self) -> None:
        self.token = next(_tokens)
        """Unlike a thread's id, this is never used again."""


this_thread = _Thread()


class GivenUp(BaseException):
    """The capture is of no use, and nothing has run yet."""


class Aliased(GivenUp):
    """The function also reaches an argument by another name, and must see that they overlap."""


class Unreadable(GivenUp):
    """The graph cannot be pointed at the caller's arrays."""


class Postponed(GivenUp):
    """Capturing now would wait for a device that stays busy."""


class NeedsHost(GivenUp):
    """A loop or branch cannot be a conditional node. `advice` is for what users can mend."""

    def __init__(self, reason: str, *, advice: bool = False) -> None:
        self.reason = reason
        self.advice = f"has a condition that the host tests, because {reason}." if advice else None


class Unfit(GivenUp):
    """These values of the dynamic arguments need another graph, or make the function raise."""


def is_about_capture(error: BaseException) -> bool:
    return bool(_ABOUT_CAPTURE.search(str(error))) or type(error).__name__ == "CuFFTError"


class NotCapturable(RuntimeError):
    """Names the user's line, and the remedy."""

    @classmethod
    def at(
        cls, frame: Frame | None, problem: object, name: str, remedy: str = _REMEDY
    ) -> "NotCapturable":
        compiled = frame is None or frame.filename.endswith(".pyx")
        where = f"something in {name}" if compiled else frame
        return cls(f"{where} cannot be captured: {problem}. {remedy}")


def not_capturable(error: BaseException, name: str) -> NotCapturable:
    return NotCapturable.at(site_of(error), error, name)


def site_of(error: BaseException) -> Frame | None:
    """The user's line at which the error was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    stack = tuple(Frame(each.filename, each.lineno or 0, each.name) for each in reversed(frames))
    return users_frame(stack)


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
