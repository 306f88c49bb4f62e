"""One finder acts on modules as the program imports them."""

import importlib
import sys

import pytest

from allocator.support import imports
from allocator.support.imports import catch_up, when_imported


@pytest.fixture(autouse=True)
def own_watcher(monkeypatch):
    monkeypatch.setattr(imports, "_watcher", imports._ImportWatcher())
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "watched/inner").mkdir(parents=True)
    for name in ("__init__", "a", "b", "inner/__init__", "inner/c"):
        (tmp_path / f"watched/{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "watched"]:
        del sys.modules[name]


def test_a_module_is_patched_as_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "imported_later.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    for _ in range(2):
        when_imported("imported_later", lambda module: setattr(module, "value", module.value * 3))
    from imported_later import value

    assert value == 9
    when_imported("imported_later", lambda module: setattr(module, "value", 0))
    assert sys.modules.pop("imported_later").value == 0


def test_a_package_is_watched_for_each_of_its_own_modules(package):
    importlib.import_module("watched.a")
    seen = []
    when_imported("watched.*", lambda module: seen.append(module.__name__))
    importlib.import_module("watched.b")
    importlib.import_module("watched.inner.c")
    catch_up()
    assert seen == ["watched.a", "watched.b", "watched.inner"]


def test_an_import_that_another_finder_served_is_caught_up_with(package):
    seen = []
    when_imported("watched.*", seen.append)
    sys.meta_path.insert(0, importlib.machinery.PathFinder)
    module = importlib.import_module("watched.a")
    assert seen == []
    catch_up()
    assert seen == [module]
