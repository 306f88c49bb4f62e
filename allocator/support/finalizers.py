"""Frees a device's resources along with the object that owns them."""

import os
import weakref
from collections.abc import Callable


def when_dropped(owner: object, free: Callable[..., object], *arguments: object) -> None:
    """This is skipped at exit, when the driver may have shut down, and in a forked child."""
    process = os.getpid()
    weakref.finalize(owner, lambda: os.getpid() == process and free(*arguments)).atexit = False
