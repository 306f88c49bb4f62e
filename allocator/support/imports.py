"""Acts on a module once the program has imported it, without importing it sooner.

Some modules that need a patch take seconds to import, or load a library of hundreds of megabytes,
and most programs never use them. So one finder on `sys.meta_path` watches for them. It leaves the
finding to the other finders, and runs the actions when the loader has finished, before the module's
first importer goes on.

Each action runs once for each module, and a module's actions run in the order in which they were
given. The finder misses an import that was under way as it was installed, or that a finder in front
of it serves. Code whose safety depends on a patch calls `catch_up` first.

No lock is taken. An action may import another module, and threads may import two at once, so an
action is claimed by one `dict.setdefault`.
"""

import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watch:
    """An action, and the modules that it is for."""

    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self._name, self._action = name, action
        self._claims: dict[int, tuple[ModuleType]] = {}
        """The modules that have been acted on, by id. Holding them keeps the ids unique."""

    def matches(self, name: str) -> bool:
        return self._name in (name, f"{name.rpartition('.')[0]}.*")

    def act(self, module: ModuleType) -> None:
        if self._claims.setdefault(id(module), claim := (module,)) is claim:
            self._action(module)

    def imported(self) -> list[str]:
        """Return the names of the matching modules whose import has at least begun."""
        names = [self._name]
        if self._name.endswith(".*"):
            prefix = self._name.removesuffix("*")
            names = [name for name in sys.modules.copy() if name.startswith(prefix)]
        return [name for name in names if self.matches(name) and sys.modules.get(name) is not None]


class _Searching(threading.local):
    """Whether this thread is asking the other finders, which brings it to ours again."""

    is_on = False


class _ImportWatcher:
    """The finder that runs the actions."""

    def __init__(self) -> None:
        self.watches: list[_Watch] = []
        self.modules_seen = 0
        """The length of `sys.modules` at the last `catch_up`."""
        self._searching = _Searching()

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        if self._searching.is_on or not any(watch.matches(fullname) for watch in self.watches):
            return None
        self._searching.is_on = True
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self._searching.is_on = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == fullname:  # An archive has one loader for all of its modules.
                for watch in self.watches:
                    if watch.matches(fullname):
                        watch.act(module)

        spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]


_watcher = _ImportWatcher()


def when_imported(name: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action` with a module, now or as soon as that is imported.

    The name "package.*" stands for each module that lies directly in the package.
    """
    _watcher.watches.append(watch := _Watch(name, action))
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    for each in watch.imported():
        watch.act(importlib.import_module(each))  # This waits for another thread's import to end.


def catch_up() -> None:
    """Act on the modules whose import was missed. This is cheap unless any have been imported.

    It never waits, and leaves a module that is still being imported to the next call.
    """
    if (count := len(sys.modules)) == _watcher.modules_seen:
        return
    for watch in _watcher.watches:
        for name in watch.imported():
            module = sys.modules.get(name)  # A failed import removes it again.
            spec = getattr(module, "__spec__", None)
            if module is None or getattr(spec, "_initializing", False):
                count = 0
            else:
                watch.act(module)
    _watcher.modules_seen = count
