"""Notices work that a thread queues outside its capture, through CuPy or another library."""

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any, cast

import cupy

from allocator.cupy_patches import confinements, stream_use
from allocator.cupy_patches.confinements import Confinement
from allocator.cupy_types import PER_THREAD
from allocator.support.patches import patched

CaptureOf = Callable[[int], object]
"""Returns something true if the stream with this handle is capturing."""

_INTERFACE = "__cuda_array_interface__"
_HANDED_OVER = "it hands an array to another library, which queues work on a stream of its own"


@contextmanager
def confining(capture_of: CaptureOf, confinement: Confinement | None) -> Iterator[None]:
    with ExitStack() as patches:
        if confinement is not None:
            stream_use.watch(patches)
            for name in (_INTERFACE, "__dlpack__", "toDlpack"):
                patches.enter_context(patched(cupy.ndarray, name, partial(_export, capture_of)))
            if _torch_stream() is not None:
                patches.enter_context(_torch_mode()(capture_of))
            launch = getattr(sys.modules.get("numba.cuda.dispatcher"), "_LaunchConfiguration", None)
            if launch is not None:
                patches.enter_context(
                    patched(launch, "__call__", partial(_numba_launch, capture_of))
                )
        with confinements.reporting_to(confinement):
            yield


def _require_capture(capture_of: CaptureOf, handle: int | None, what: str) -> None:
    if (confinement := confinements.this_thread.current) and not capture_of(handle or 0):
        confinement.refuse(what)


def _export(capture_of: CaptureOf, original: Any) -> object:
    """A consumer that names no stream is taken for PyTorch, whose compiled code has no frame."""

    def export(array: Any, *args: Any, **kwargs: Any) -> Any:
        # Given a stream, DLPack makes it follow the capture, and so join it.
        joins = isinstance(stream := kwargs.get("stream"), int) and stream > PER_THREAD
        if confinements.this_thread.current and not joins and not _is_harmless(sys._getframe(1)):
            _require_capture(capture_of, _torch_stream(), _HANDED_OVER)
        return original(array, *args, **kwargs) if callable(original) else original.__get__(array)

    return export if callable(original) else property(export)


def _is_harmless(caller: FrameType) -> bool:
    """Numba's launches are checked one by one, and `hasattr` takes nothing from the array."""
    if str(caller.f_globals.get("__name__")).startswith("numba."):
        return True
    code = caller.f_code
    before = [each for each in dis.get_instructions(code) if each.offset < caller.f_lasti]
    operand = next((each for each in reversed(before) if "CALL" not in each.opname), None)
    asks_by_name = operand is not None and operand.opname == "LOAD_CONST"
    asks_by_name = asks_by_name and cast(dis.Instruction, operand).argval == _INTERFACE
    return asks_by_name and "hasattr" in code.co_names and "getattr" not in code.co_names


def _torch_stream(device: int | None = None) -> int | None:
    cuda: Any = sys.modules.get("torch.cuda")
    in_use = getattr(cuda, "is_initialized", bool)()
    return int(cuda.current_stream(device).cuda_stream) if in_use else None


@cache
def _torch_mode() -> Callable[[CaptureOf], AbstractContextManager[object]]:
    torch: Any = sys.modules["torch"]
    leaves = torch.utils._pytree.tree_leaves

    class Mode(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc]
        """Sees each of PyTorch's operators on this thread."""

        def __init__(self, capture_of: CaptureOf) -> None:
            super().__init__()
            self._capture_of = capture_of

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            devices = [getattr(each, "device", each) for each in leaves((args, kwargs))]
            gpus = {d.index for d in devices if isinstance(d, torch.device) and d.type == "cuda"}
            if not getattr(op, "is_view", False):
                for gpu in gpus:
                    what = "PyTorch queues it on a stream of its own"
                    _require_capture(self._capture_of, _torch_stream(gpu), what)
            return op(*args, **(kwargs or {}))

    return Mode


def _numba_launch(capture_of: CaptureOf, original: Callable[..., Any]) -> object:
    def launch(configuration: Any, *args: Any) -> Any:
        handle = getattr(configuration.stream, "handle", configuration.stream)
        handle = int(getattr(handle, "value", handle) or 0)
        _require_capture(capture_of, handle, "Numba queues it on a stream of its own")
        return original(configuration, *args)

    return launch
