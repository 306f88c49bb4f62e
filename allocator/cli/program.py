"""Runs a user's script or module as `python` would."""

import os
import runpy
import sys
from importlib.util import find_spec
from types import TracebackType

_INTERRUPTED = 130


class Program:
    """A script or a module, with its arguments."""

    def __init__(self, target: str, arguments: list[str], is_module: bool) -> None:
        self.target = target
        self._arguments = arguments
        self._is_module = is_module
        self.status: int | str | None = None
        self.variables: dict[str, object] = {}
        """Its globals. They stay alive, so that a snapshot shows their arrays."""
        self._error: BaseException | None = None
        folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
        sys.path[:1] = [folder] + [path for path in sys.path[:1] if _is_library(path)]
        if not is_module:
            os.stat(target)
        elif not target or target.startswith(".") or not find_spec(target.partition(".")[0]):
            raise ValueError(f"there is no module named {target!r}")

    def run(self) -> int | str | None:
        """Its exit status."""
        sys.argv = [self.target, *self._arguments]
        try:
            if self._is_module:
                self.variables = runpy.run_module(self.target, run_name="__main__", alter_sys=True)
            else:
                self.variables = runpy.run_path(self.target, run_name="__main__")
            self.status = 0
        except BaseException as error:
            self._error = error.with_traceback(_its_own(error.__traceback__))
            self.variables = error.__traceback__.tb_frame.f_globals if error.__traceback__ else {}
            if isinstance(error, SystemExit):
                self.status = error.code or 0
            else:
                self.status = _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
                sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
                sys.excepthook(type(error), error, error.__traceback__)
        return self.status

    def let_go(self) -> None:
        """Left to the collector, a file that it never closed could lose its buffer."""
        self.variables, self._error = {}, None
        sys.last_value = sys.last_traceback = None


def _is_library(path: str) -> bool:
    """Python puts the command's own folder first on the path, unless told not to."""
    return os.path.abspath(path) not in (os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0])))


def _its_own(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        traceback = traceback.tb_next
    return traceback
