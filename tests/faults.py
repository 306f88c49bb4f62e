"""A simulator whose calls can be made to fail."""

from allocator.device.pages import DeviceFull
from allocator.device.simulator.backend import SimulatedBackend

CALLS = ["allocate", "release", "wait", "is_stream_idle", "fence", "stream_id"]
PAGE_CALLS = ["reserve", "unreserve", "create", "destroy", "map", "unmap"]
HOST_CALLS = ["create_on_host", "start_copies", "finish_copies"]
NEED_MEMORY = ["allocate", "create", "create_on_host", "wait"]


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
        for device in self.devices:
            for owner, names in ((device, CALLS), (device.pages, PAGE_CALLS + HOST_CALLS)):
                for name in names:
                    setattr(owner, name, self._faulty(name, getattr(owner, name)))

    def _faulty(self, name, method):
        def call(*arguments, **keywords):
            self.calls.append(name)
            if len(self.calls) - 1 == self.fail_at:
                if self.full and name == "wait":
                    return False
                raise DeviceFull if self.full and name in NEED_MEMORY else InjectedFault(name)
            result = method(*arguments, **keywords)
            if name == "fence" and result:
                result.done = self._faulty("event_done", result.done)
            return result

        return call
