"""The part of PyTorch that talks to a pluggable allocator, over the host backend."""

import ctypes
import itertools
import subprocess
import warnings
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_double, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from allocator.device.simulator.streams import SimulatedStream
from allocator.integrations import torch as integration
from tests.rigs import table_of

PRIVATE_FUNCTIONS = [
    *("_cuda_memoryStats", "_cuda_resetPeakMemoryStats", "_cuda_resetAccumulatedMemoryStats"),
    *("_accelerator_getDeviceStats", "_accelerator_resetPeakStats", "_cuda_getMemoryFraction"),
    *("_accelerator_resetAccumulatedStats", "_cuda_memorySnapshot", "_cuda_isHistoryEnabled"),
    *("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"),
    "_cuda_attach_out_of_memory_observer",
]


def build(folder):
    source, library = Path(__file__).with_suffix(".cpp"), folder / "pluggable.so"
    subprocess.run(["c++", "-shared", "-fPIC", "-pthread", source, "-o", library], check=True)
    return str(library)


def load(library, kind=ctypes.CDLL):
    """A CDLL lets go of the GIL for each call, and a PyDLL keeps it."""
    loaded = kind(library)
    for name, result, *arguments in (
        ("call_alloc", c_char_p, c_void_p, c_size_t, c_int, c_void_p, POINTER(c_void_p)),
        ("call_record_stream", c_char_p, c_void_p, c_void_p, c_void_p),
        ("call_set_fraction", c_char_p, c_void_p, c_double, c_int),
        ("free_on_another_thread", None, c_void_p, c_void_p),
        ("churn", c_int, c_void_p, c_void_p, c_int, c_int, c_size_t),
    ):
        getattr(loaded, name).restype, getattr(loaded, name).argtypes = result, arguments
    return loaded


class _Fleeting:
    """A stream that the backend may not query after its call."""

    def __init__(self, backend):
        self.keys = set()
        for device in backend.devices:
            self._hide_from(device)

    def _hide_from(self, device):
        is_idle, fence = device.is_stream_idle, device.fence
        device.is_stream_idle = lambda stream, key: key not in self.keys and is_idle(stream, key)
        device.fence = lambda stream, key: None if key in self.keys else fence(stream, key)


class Handles:
    def __init__(self, backend, get_context):
        self.streams = {}
        self._backend = backend
        self._fleeting = _Fleeting(backend)

        @CFUNCTYPE(c_int, c_size_t, POINTER(c_int))
        def is_capturing(handle, status):
            status[0] = self.streams[handle].capture is not None
            return 0

        @CFUNCTYPE(c_int, c_size_t, POINTER(c_uint64))
        def get_id(handle, result):
            result[0] = self.streams[handle].id
            return 0

        @CFUNCTYPE(c_int, c_int, c_void_p, POINTER(c_int))
        def get_state(device, flags, is_active):
            is_active[0] = True
            return 0

        self._functions = {
            "cuCtxGetId": get_context,
            "cuStreamIsCapturing": is_capturing,
            "cuStreamGetId": get_id,
            "cuDevicePrimaryCtxGetState": get_state,
        }

    def functions(self):
        found = self._functions.items()
        return table_of(**{name: ctypes.cast(each, c_void_p).value for name, each in found})

    def wrap(self, device, handle, *, lasting):
        if not handle:
            return self._backend.devices[device].default_stream
        if not lasting:
            self._fleeting.keys.add(self.streams[handle].id)
        return self.streams[handle]

    def new_stream(self, device=0):
        stream = SimulatedStream(self._backend.devices[device])
        self.streams[stream.ptr] = stream
        return stream


class Torch:
    """Tensors are bare addresses, on the host backend's current device and stream."""

    def __init__(self, library, rig, pool):
        self.library, self.rig, self.pool = library, rig, pool
        self.hooks = {}
        self._calls = load(library)
        self.handles = Handles(rig.backend, self._calls.get_context)
        self._turns = [
            itertools.cycle([self.handles.new_stream(device) for _ in range(3)])
            for device in range(len(rig.backend.devices))
        ]

        class CUDAGraph:
            def __init__(self, keep_graph=False):
                self._graph = None

            def capture_begin(self, pool=None):
                self._pool = pool or (next(numbers), 0)
                rig.current_stream().begin_capture.__wrapped__(rig.current_stream())

            def capture_end(self):
                self._graph = SimulatedStream.end_capture.__wrapped__(rig.current_stream())

            def instantiate(self):
                pass

            def replay(self):
                self._graph.launch(rig.current_stream())

            def reset(self):
                self._graph = None

            def pool(self):
                return self._pool

            def raw_cuda_graph_exec(self):
                if self._graph is None:
                    raise RuntimeError("there is no executable")
                return self._graph

        class Graph(CUDAGraph):
            """That of `torch.accelerator`, which is given its pool as it is made."""

            def __init__(self, pool=None):
                self.graph_pool = pool

            def capture_begin(self):
                originals["capture_begin"](self, self.graph_pool)

        numbers, originals = itertools.count(1), dict(vars(CUDAGraph))
        for name in ("capture_end", "instantiate", "replay", "reset", "pool"):
            setattr(Graph, name, originals[name])

        def _record_memory_history_impl(
            enabled, context, stacks, max_entries, device, clear_history
        ):
            pass

        class Stream:
            cuda_stream = stream_id = None

            def __new__(cls, device, priority):
                return self._describe(self.stream(device))

            @staticmethod
            def priority_range():
                return 0, 0

        self.cuda = SimpleNamespace(
            CUDAGraph=CUDAGraph,
            Stream=Stream,
            current_device=lambda: rig.backend.current_device().number,
            current_stream=lambda device: self._describe(rig.current_stream()),
            graph_pool_handle=lambda: (0, next(numbers)),
            memory=SimpleNamespace(_record_memory_history_impl=_record_memory_history_impl),
        )
        self.accelerator = SimpleNamespace(Graph=Graph)
        self._C = SimpleNamespace(
            __file__=library,
            _cuda_customAllocator=self._custom_allocator,
            _cuda_changeCurrentAllocator=lambda _: None,
            _dynamo=SimpleNamespace(eval_frame=SimpleNamespace(set_eval_frame=bool)),
            **dict.fromkeys(PRIVATE_FUNCTIONS, print),
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "allocator: the use of (c10::|aoti)")
            client = integration._connect(self, pool, self.handles)
        # The rest need PyTorch's own libraries and modules.
        with mock.patch.multiple(
            integration, patch_allocator=id, patch_compiler=id, patch_tags=mock.Mock()
        ):
            integration._patch(self, pool, client)

    def stream(self, device=0):
        return next(self._turns[device])

    def empty(self, size):
        address, stream = c_void_p(), self.rig.current_stream()
        place = stream.device.number, stream.ptr
        self._check(self._calls.call_alloc(self.hooks["alloc"], size, *place, address))
        return address.value or 0

    def full(self, size, value):
        address = self.empty(size)
        self.rig.fill(address, size, value)
        return address

    def free(self, address):
        kind = CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)
        kind(self.hooks["free"])(address, 0, 0, None)

    def record_stream(self, address, stream):
        if hook := self.hooks.get("record_stream"):
            self._check(self._calls.call_record_stream(hook, address, stream.ptr))

    def set_per_process_memory_fraction(self, fraction, device=0):
        self._check(self._calls.call_set_fraction(self.hooks["memory_fraction"], fraction, device))

    def empty_cache(self):
        CFUNCTYPE(None)(self.hooks["reset"])()

    def _custom_allocator(self, alloc, free):
        self.hooks |= {"alloc": alloc, "free": free}
        return SimpleNamespace(
            **{
                f"set_{name}_fn": lambda address, name=name: self.hooks.update({name: address})
                for name in ("record_stream", "reset", "memory_fraction")
            }
        )

    def _describe(self, stream):
        device = stream.device.number
        return SimpleNamespace(cuda_stream=stream.ptr, device_index=device, stream_id=-1)

    def _check(self, error):
        if error is not None:
            raise RuntimeError(error.decode())
