"""Wraps a backend's capture methods, so that existing code is protected with no change."""

import functools
import threading
from contextlib import AbstractContextManager
from typing import Any

from allocator.backends.base import Graphs, Stream
from allocator.backends.cupy_types import current_allocator
from allocator.core._malloc import Dispatcher
from allocator.graphs.executable import end_for_user
from allocator.graphs.recording import Recording, capturing_on
from allocator.graphs.registry import registry, stream_key

_lock = threading.Lock()
_intercepted: set[Graphs] = set()


def unwrapped(stream: Stream, name: str) -> Any:
    """The stream's own method, whether or not it was wrapped."""
    method = getattr(stream, name)
    original = getattr(method, "_without_allocator", None)
    return functools.partial(original, stream) if original else method


def intercept(api: Graphs) -> None:
    """This is never undone: arrays can outlive their allocator's use, and still be captured."""
    with _lock:
        if api in _intercepted:
            return
        _intercepted.add(api)
        for wrapper in (_begin_capture, _end_capture, _wait_event):
            _wrap(api, wrapper.__name__.lstrip("_"), wrapper)
        api.watch_libraries(functools.partial(_library_call, api))


def _wrap(api: Graphs, name: str, wrapper: Any) -> None:
    original = getattr(api.stream_type, name)

    @functools.wraps(original)
    def method(self: Stream, *args: Any, **kwargs: Any) -> Any:
        return wrapper(api, self, functools.partial(original, self, *args, **kwargs))

    method._without_allocator = original  # type: ignore[attr-defined]
    setattr(api.stream_type, name, method)


def _begin_capture(api: Graphs, stream: Stream, begin: Any) -> None:
    if api.capture_of(stream) or stream.ptr in (0, 1):
        begin()  # This raises.
    else:
        Recording(api, api.device_of(stream)).begin(stream, begin)


def _end_capture(api: Graphs, stream: Stream, end: Any) -> Any:
    if recording := registry.open.get(stream_key(stream)):
        end = functools.partial(end_for_user, recording, stream, end)
        return recording.end(end, warn_of_strangers=isinstance(current_allocator(), Dispatcher))
    return end()


def _wait_event(api: Graphs, stream: Stream, wait: Any) -> None:
    """Waiting for a captured event is how a stream joins a capture."""
    wait()
    if registry.open and (recording := capturing_on(api, stream)):
        recording.note_stream(stream)


def _library_call(
    api: Graphs, stream: Stream, argument: int
) -> AbstractContextManager[list[object]] | None:
    recording = capturing_on(api, stream)
    return recording.library_call(stream, argument) if recording else None
