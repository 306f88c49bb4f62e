"""Following contexts and streams, over a stand-in for the driver that keeps its rules.

A process connects to one driver, so each check runs in a process of its own.
"""

import ctypes
import itertools
from types import SimpleNamespace

import pytest

from allocator.device.cuda import contexts
from allocator.device.cuda.activity import Activity
from allocator.support._driver_table import DriverTable
from tests.rigs import run_python

NOT_READY, NO_CONTEXT = 600, 201


class Stream:
    device_id, _foreign_stream_ref = 0, None
    is_busy = is_capturing = False

    def __init__(self, ptr, number):
        self.ptr, self.number = ptr, number


def store(pointer, value, kind=ctypes.c_size_t):
    kind.from_address(pointer).value = value
    return 0


class Driver:
    """Notes each call that would crash the real driver, or invalidate a capture."""

    def __init__(self):
        self.stack, self.retained, self.misuses, self.events = [], [], [], {}
        self.numbers, self._callbacks = itertools.count(1000), []
        self.streams = dict.fromkeys((0, 1), Stream(1, 0))
        runtime = SimpleNamespace(getDevice=lambda: 0, setDevice=lambda n: self.stack.append(100))
        contexts.connect(DriverTable(self._address_of), runtime)
        self.activity = Activity()

    def _address_of(self, name, version):
        if (function := getattr(self, name, None)) is None:
            return 0
        kinds = [ctypes.c_size_t] * (function.__code__.co_argcount - 1)
        self._callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(function))
        return ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value

    def new_stream(self, handle=77):
        """Return a stream and its id."""
        self.streams[handle] = stream = Stream(handle, next(self.numbers))
        stream.context = self.activity.made(stream, True, True)
        return stream, self.activity.stream_id(0, stream)

    def destroy(self, stream):
        self.activity.dying(stream.context, stream.ptr)
        del self.streams[stream.ptr]

    def _stream(self, handle, may_capture=False):
        stream = self.streams.get(handle)
        if stream is None or (stream.is_capturing and not may_capture):
            self.misuses.append(handle)
        return stream or Stream(handle, 0)

    def cuCtxGetId(self, handle, found):
        return store(found, handle or self.stack[-1]) if handle or self.stack else NO_CONTEXT

    def cuCtxGetCurrent(self, found):
        return store(found, self.stack[-1] if self.stack else 0)

    def cuCtxGetDevice(self, found):
        return store(found, self.stack[-1] - 100, ctypes.c_int)

    def cuCtxPushCurrent(self, handle):
        return self.stack.append(handle) or 0

    def cuCtxPopCurrent(self, found):
        return store(found, self.stack.pop())

    def cuDevicePrimaryCtxRetain(self, found, device):
        self.retained.append(device & 0xFF)
        return store(found, 100 + self.retained[-1])

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return 0

    def cuStreamIsCapturing(self, handle, found):
        return store(found, self._stream(handle, may_capture=True).is_capturing, ctypes.c_int)

    def cuStreamGetId(self, handle, found):
        return store(found, self._stream(handle).number)

    def cuStreamGetFlags(self, handle, found):
        return store(found, 1, ctypes.c_uint)

    def cuStreamQuery(self, handle):
        return NOT_READY if self._stream(handle).is_busy else 0

    def cuEventCreate(self, found, flags):
        return store(found, next(self.numbers))

    def cuEventRecord(self, event, handle):
        self.events[event] = self._stream(handle)
        return 0

    def cuEventQuery(self, event):
        return NOT_READY if event in self.events and self.events[event].is_busy else 0

    def cuEventSynchronize(self, event):
        self.events[event].is_busy = False
        return 0


def a_thread_that_chose_no_device_is_given_no_context(driver, activity):
    with contexts.relaxed_on(1):
        assert driver.stack == [101]
    assert (driver.stack, driver.retained) == ([], [1])


def a_destroyed_stream_is_followed_to_its_end(driver, activity):
    stream, number = driver.new_stream()
    assert activity.is_idle(0)
    assert activity.is_stream_idle(0, stream.ptr, number)
    stream.is_busy = True
    assert not activity.is_stream_idle(0, stream.ptr, number)
    driver.destroy(stream)
    assert activity.is_destroyed(stream.ptr, number)
    assert not activity.is_stream_idle(0, stream.ptr, number)
    assert not activity.is_idle(0)
    (fence,), covers_legacy = activity.all_known_work(stream.context)
    fence.wait()
    assert covers_legacy
    assert activity.is_idle(0)


def a_recycled_handle_names_another_stream(driver, activity):
    first, old = driver.new_stream()
    driver.destroy(first)
    second, new = driver.new_stream()
    assert (activity.is_destroyed(77, old), activity.is_destroyed(77, new)) == (True, False)
    assert not activity.is_stream_idle(0, 77, old)
    assert activity.fence(0, second, old) is activity.fence(0, second, -1) is None
    assert activity.fence(0, second, new).done()


def a_capturing_stream_answers_through_its_fence(driver, activity):
    stream, number = driver.new_stream()
    stream.is_busy = True
    with activity.entering_capture(stream.ptr):
        assert activity.fence(0, stream, number) is None
        stream.is_capturing = True
    assert activity.is_capturing(0)
    assert activity.stream_id(0, stream) is None
    assert activity.fence(0, stream, number) is None
    assert not activity.is_idle(0)
    assert len(activity.all_known_work(stream.context)[0]) == 1
    stream.is_busy = False
    assert activity.is_idle(0)
    assert not activity.is_stream_idle(0, stream.ptr, number)


def another_librarys_stream_is_queried_only_if_it_lasts(driver, activity):
    wrapper = SimpleNamespace(ptr=88)
    assert not activity.is_stream_idle(0, 88, 6)
    assert activity.fence(0, wrapper, 6) is None
    driver.streams[88] = stream = Stream(88, 5)
    activity.note_lasting(0, 88)
    stream.is_busy = True
    fence = activity.fence(0, wrapper, 6)
    assert not fence.done()
    assert not activity.is_idle(0)
    assert len(activity.queued_work(0)) == 1
    stream.is_busy = False
    assert fence.done()


def run(check):
    check(driver := Driver(), driver.activity)
    assert driver.misuses == []


@pytest.mark.parametrize(
    "check",
    [
        a_thread_that_chose_no_device_is_given_no_context,
        a_destroyed_stream_is_followed_to_its_end,
        a_recycled_handle_names_another_stream,
        a_capturing_stream_answers_through_its_fence,
        another_librarys_stream_is_queried_only_if_it_lasts,
    ],
)
def test_that(check):
    assert run_python(f"from {__name__} import *; run({check.__name__}); print('done')") == "done\n"
