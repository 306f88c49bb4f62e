"""Delivers a real SIGINT at each line of the package, and of the context managers that it uses."""

import _weakrefset
import contextlib
import signal
import sys
import weakref
from pathlib import Path

import allocator

PACKAGE = str(Path(allocator.__file__).parent)
TRACED = PACKAGE, contextlib.__file__, weakref.__file__, _weakrefset.__file__


class Interrupter:
    """Each run signals every line that no earlier run has, until the interrupt ends it.

    So a run gets through many lines where signals are put off, and one where they are not.
    """

    def __init__(self):
        self.lines = set()
        self._raised = False

    def run(self, operation):
        """False once there was no line left."""
        before, previous = len(self.lines), sys.gettrace()
        self._raised, handler = False, signal.signal(signal.SIGINT, self._handle)
        try:
            sys.settrace(self._trace)
            operation()
            sys.settrace(previous)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(previous)
            signal.signal(signal.SIGINT, handler)
        assert len(self.lines) == before, "an interrupt was lost"
        return False

    def _handle(self, *_):
        self._raised = True
        raise KeyboardInterrupt

    def _trace(self, frame, event, _):
        name = frame.f_code.co_filename
        if self._raised or not name.startswith(TRACED):
            return None
        if event == "line" and (line := (name, frame.f_lineno)) not in self.lines:
            self.lines.add(line)
            signal.raise_signal(signal.SIGINT)
        return self._trace
