"""Acts on a module once the program has imported it."""

import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher(threading.local):
    """A finder that leaves the finding to the others, and acts when their loader has finished."""

    is_searching = False

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        if fullname != self._name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self.is_searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == fullname:  # An archive has one loader for all of its modules.
                self._action(module)

        spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call it with the module now, or else before the module's first importer goes on."""
    if module := sys.modules.get(name):
        action(module)
    else:
        sys.meta_path.insert(0, _Watcher(name, action))
