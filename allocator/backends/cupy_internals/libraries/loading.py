"""CuPy imports each library when it is first needed, and looks up its functions at each call."""

import importlib
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from allocator.backends.cupy_internals import Internal

_PACKAGE = "cupy_backends.cuda.libs"
_waiting: dict[Callable[[Any], object], str] = {}


def when_loaded(library: str, action: Callable[[Any], object]) -> None:
    """Call `action` with CuPy's module for the library, now or as soon as that is imported."""
    _watch()
    _waiting[action] = library
    _run_waiting()


@cache
def _watch() -> None:
    package: Any = importlib.import_module(_PACKAGE)
    if Internal.LIBRARY_LOADER.fits("__getattr__" in vars(package)):
        load = package.__getattr__

        def __getattr__(name: str) -> object:
            module = load(name)
            _run_waiting()
            return module

        package.__getattr__ = __getattr__


def _run_waiting() -> None:
    for action, library in _waiting.copy().items():
        module = vars(sys.modules[_PACKAGE]).get(library)  # It is there once it is complete.
        if module and _waiting.pop(action, None):
            action(module)
