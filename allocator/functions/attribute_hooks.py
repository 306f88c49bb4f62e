"""Reports the use of some objects' attributes, by patching their classes during a run."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace, WrapperDescriptorType
from typing import Any, Protocol

from allocator.backends.base import Array
from allocator.backends.cupy_types import ndarray
from allocator.functions._attributes import attributes_of, class_of, is_plain, set_watched
from allocator.functions._signature import Signature
from allocator.support.patches import assigned, patched


class Listener(Protocol):
    """It hears of the objects among its signature's nodes, each by its number there."""

    signature: Signature

    def note_read(self, number: int, name: str) -> None: ...

    def replacement(self, number: int, name: str, value: object) -> object: ...

    def note_assignment(self, number: int, name: str) -> None: ...

    def note_other_threads_assignment(self, number: int, name: str) -> None: ...

    def for_other_threads(self, number: int, name: str, array: Array) -> Array: ...

    def eager_call(self) -> AbstractContextManager[None]: ...


class _Thread(threading.local):
    """`listener` is None outside a followed run, and in its eager calls."""

    listener: Listener | None = None


this_thread = _Thread()
_threads: dict[Listener, int] = {}


def reporting_to(listener: Listener | None) -> AbstractContextManager[None]:
    return assigned(this_thread, "listener", listener)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """It hears from this thread, and also of what other threads do to its objects."""
    _threads[listener] = threading.get_ident()
    try:
        with reporting_to(listener):
            yield
    finally:
        del _threads[listener]


def watch(node: object, patches: ExitStack) -> bool:
    """Patch its class until the stack is closed. False if a hook of its own may bypass ours."""
    if class_of(node) is SimpleNamespace:
        set_watched(node, True)
        patches.callback(set_watched, node, False)
    hooks = {"__getattribute__": _getter, "__setattr__": _setter, "__delattr__": _deleter}
    for name, wrap in hooks.items():
        patches.enter_context(patched(type(node), name, wrap))
    return type(inspect.unwrap(type(node).__getattribute__)) is WrapperDescriptorType


def read_attributes(value: object) -> dict[str, Any] | None:
    """All of a plain object's, reported and replaced as if the function had read each."""
    if not is_plain(value):
        return None
    attributes = attributes_of(value)
    if found := _number_here(value):
        listener, number = found
        for name, each in attributes.items():
            listener.note_read(number, name)
            attributes[name] = listener.replacement(number, name, each)
    return attributes


def _number_here(owner: object) -> tuple[Listener, int] | None:
    listener = this_thread.listener
    number = listener.signature.numbers.get(id(owner)) if listener else None
    return (listener, number) if listener and number is not None else None


def _numbers_elsewhere(owner: object) -> Iterator[tuple[Listener, int]]:
    for listener, thread in _threads.copy().items():
        number = listener.signature.numbers.get(id(owner))
        if number is not None and thread != threading.get_ident():
            yield listener, number


def _getter(original: Callable[..., Any]) -> object:
    def __getattribute__(owner: object, name: str) -> Any:
        if found := _number_here(owner):
            listener, number = found
            listener.note_read(number, name)
            return listener.replacement(number, name, original(owner, name))
        value = original(owner, name)
        for listener, number in _numbers_elsewhere(owner) if type(value) is ndarray else ():
            value = listener.for_other_threads(number, name, value)
        return value

    return functools.update_wrapper(__getattribute__, original, (), ())


def _setter(original: Callable[..., Any]) -> object:
    def __setattr__(owner: object, name: str, value: object) -> None:
        original(owner, name, value)
        if found := _number_here(owner):
            found[0].note_assignment(found[1], name)
        for listener, number in _numbers_elsewhere(owner):
            listener.note_other_threads_assignment(number, name)

    return __setattr__


def _deleter(original: Callable[..., Any]) -> object:
    def __delattr__(owner: object, name: str) -> None:
        """What it does depends on whether the attribute is there, as a read's outcome does."""
        if found := _number_here(owner):
            found[0].note_read(found[1], name)
        original(owner, name)

    return __delattr__
