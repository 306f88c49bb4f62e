"""A simulator whose calls can be made to fail."""

from allocator.backends.base import DeviceFull
from allocator.backends.simulator.backend import SimulatedBackend

CALLS = ["allocate", "release", "wait_for_device", "is_idle", "fence", "stream_id"]
PAGE_CALLS = ["reserve", "unreserve", "create", "destroy", "map", "unmap"]
HOST_CALLS = ["create_on_host", "start_copies", "finish_copies"]
NEED_MEMORY = ["allocate", "create", "create_on_host", "wait_for_device"]


class InjectedFault(RuntimeError):
    pass


class FaultyBackend(SimulatedBackend):
    """The call whose number is `fail_at` raises. A poll of an event counts as a call.

    With `full`, a call that needs memory says that there is none. A wait is one of those.
    """

    def __init__(self, **options):
        super().__init__(**options)
        self.calls = []
        self.fail_at = None
        self.full = False
        for name in CALLS:
            setattr(self, name, self._faulty(name, getattr(self, name)))
        for name in PAGE_CALLS + HOST_CALLS:
            setattr(self.pages, name, self._faulty(name, getattr(self.pages, name)))

    def _faulty(self, name, method):
        def call(*arguments, **keywords):
            self.calls.append(name)
            if len(self.calls) - 1 == self.fail_at:
                raise DeviceFull if self.full and name in NEED_MEMORY else InjectedFault(name)
            result = method(*arguments, **keywords)
            if name == "fence" and result:
                result.done = self._faulty("event_done", result.done)
            return result

        return call
