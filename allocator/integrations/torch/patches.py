"""Every patch of PyTorch, and every use of its private parts. Check this at each new PyTorch."""

import ctypes
import inspect
import warnings
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

from allocator.support.call_sites import users_stack_level


class Patch(Enum):
    """What is patched or relied on, and what is lost if it does not fit the installed PyTorch."""

    OUT_OF_MEMORY = (  # __init__.py
        "the use of c10::OutOfMemoryError",
        "running out of memory raises a plain RuntimeError",
    )
    PROFILER = (  # __init__.py
        "the use of c10::reportMemoryUsageToProfiler",
        "torch.profiler sees no device memory",
    )
    STREAMS = (  # client.py
        "the patch of torch.cuda.Stream",
        "an allocation can wait without bound for a kernel on one of PyTorch's streams",
    )
    METHODS = (  # vtable.py
        "the patch of the pluggable allocator's virtual methods",
        "torch.backends.cudnn.benchmark raises. Leave it False",
    )
    DEVICE_ALLOCATOR = (  # vtable.py
        "the use of c10::SetAllocator",
        "torch.accelerator's memory functions do nothing. Use those of torch.cuda",
    )
    STATISTICS = (  # statistics.py
        "the patch of the functions behind torch.cuda.memory_stats",
        "it and its relatives raise. Use pool.stats()",
    )
    ACCELERATOR_STATISTICS = (  # statistics.py
        "the patch of the functions behind torch.accelerator.memory_stats",
        "it and its relatives do not work. Use pool.stats()",
    )
    HISTORY = (  # history.py
        "the patch of the functions behind torch.cuda.memory._snapshot",
        "PyTorch cannot record or take one. Use pool.record_events() and pool.snapshot()",
    )
    GRAPHS = (  # graphs.py
        "the patch of a graph class",
        "its graphs freeze only what they allocate, and share no scratch. Keep their inputs alive",
    )
    MEM_POOL = ("the patch of torch.cuda.MemPool", "making one raises")  # mem_pool.py
    SYMMETRIC_MEMORY = (  # mem_pool.py
        "the patch that keeps symmetric memory out of a MemPool",
        "symmetric_memory.empty() raises. Set TORCH_SYMMMEM_IMPLICIT_POOL=0",
    )
    PEER_COPIES = (  # vtable.py
        "the patch of the pluggable allocator's copy between devices",
        "copying a paged tensor between devices that are not peers raises. Copy it by the host",
    )
    GRAPH_TREES = (  # compiler.py
        "the patch that turns off torch.compile's CUDA graphs",
        'mode="reduce-overhead" raises. Use the default mode',
    )
    TRACING = (  # compiler.py
        "the patch that hides this package from torch.compile",
        "it may trace an allocation, which is slow and can fail",
    )

    def fits(self, verdict: object) -> bool:
        """Pass on the verdict of a check, and tell the user what is lost if it failed."""
        what, loss = self.value
        if not verdict:
            message = f"allocator: {what} does not fit this version of PyTorch, so {loss}."
            warnings.warn(message, RuntimeWarning, stacklevel=users_stack_level())
        return bool(verdict)

    def replace(self, owner: object, functions: Mapping[str, Callable[..., object]]) -> None:
        """Put all of these in place of the owner's own, or none."""
        if self.fits(all(callable(getattr(owner, name, None)) for name in functions)):
            for name, function in functions.items():
                setattr(owner, name, function)

    def symbols(self, torch: Any, *names: str) -> tuple[int, ...]:
        """Their addresses in PyTorch's libraries, or all zeros."""
        try:
            library = ctypes.CDLL(torch._C.__file__)
            return tuple(ctypes.addressof(ctypes.c_char.in_dll(library, name)) for name in names)
        except (OSError, ValueError):
            self.fits(False)
            return (0,) * len(names)


def parameters_of(function: Any) -> list[str]:
    """None of them, if it is not a Python function."""
    return [*inspect.signature(function).parameters] if inspect.isfunction(function) else []
