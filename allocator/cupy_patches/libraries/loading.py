"""CuPy imports each library when it is first needed, and looks up its functions at each call."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from allocator.cupy_patches import Internal

_PACKAGE = "cupy_backends.cuda.libs"
_Action = Callable[[str, Any], object]
_actions: list[_Action] = []
_done: dict[tuple[_Action, str], object] = {}


class _Watching(ModuleType):
    """However a module is imported, Python ends by making it an attribute of its package."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        _run_actions(self)


def when_loaded(library: str, action: Callable[[Any], object]) -> None:
    """Call `action` with CuPy's module for the library, now or as soon as that is imported."""
    when_any_is_loaded(lambda name, module: name == library and action(module))


def when_any_is_loaded(action: _Action) -> None:
    """Call `action` once with the name and module of each library, now or as it is imported."""
    package = importlib.import_module(_PACKAGE)
    if Internal.LIBRARY_LOADER.fits(type(package) in (ModuleType, _Watching)):
        package.__class__ = _Watching
    _actions.append(action)
    _run_actions(package)


def _run_actions(package: ModuleType) -> None:
    for name, module in vars(package).copy().items():
        if isinstance(module, ModuleType) and module.__name__ == f"{_PACKAGE}.{name}":
            for action in _actions.copy():
                # An action may import another library, and threads may import two at once.
                if _done.setdefault((action, name), claim := object()) is claim:
                    action(name, module)
