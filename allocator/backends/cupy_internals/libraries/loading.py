"""CuPy imports each library when it is first needed, and looks up its functions at each call."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from allocator.backends.cupy_internals import Internal

_PACKAGE = "cupy_backends.cuda.libs"
_waiting: dict[Callable[[Any], object], str] = {}


class _Watching(ModuleType):
    """However a module is imported, Python ends by making it an attribute of its package."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        _run_waiting(self)


def when_loaded(library: str, action: Callable[[Any], object]) -> None:
    """Call `action` with CuPy's module for the library, now or as soon as that is imported."""
    package = importlib.import_module(_PACKAGE)
    if Internal.LIBRARY_LOADER.fits(type(package) in (ModuleType, _Watching)):
        package.__class__ = _Watching
    _waiting[action] = library
    _run_waiting(package)


def _run_waiting(package: ModuleType) -> None:
    for action, library in _waiting.copy().items():
        if (module := vars(package).get(library)) and _waiting.pop(action, None):
            action(module)
