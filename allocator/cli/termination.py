"""Lets `run` write its files when a scheduler ends the job, and then die of that signal."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

_GRACE = 1  # seconds


def before_termination(finish: Callable[[], object]) -> None:
    """A handler of the program's own replaces this one. A second SIGTERM ends the job at once."""
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return
    once, (woken, wake) = threading.Lock(), os.pipe()

    def terminate(*_: object) -> None:
        ctypes.CDLL(None).signal(signal.SIGTERM, None)  # Python's function is the main thread's.
        with once:
            try:
                finish()
                with suppress(OSError, ValueError):
                    sys.stdout.flush()
            finally:
                os.kill(os.getpid(), signal.SIGTERM)

    def watch() -> None:
        """The main thread runs no handler while it waits for a kernel."""
        while os.read(woken, 1)[0] != signal.SIGTERM or not is_ours():
            pass
        time.sleep(_GRACE)
        terminate()

    def is_ours() -> bool:
        return signal.getsignal(signal.SIGTERM) is terminate

    def in_child() -> None:
        if (other := signal.set_wakeup_fd(-1)) != wake:
            signal.set_wakeup_fd(other)
        if is_ours():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    os.set_blocking(wake, False)
    signal.signal(signal.SIGTERM, terminate)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=in_child)
    threading.Thread(target=watch, name="allocator.run", daemon=True).start()
