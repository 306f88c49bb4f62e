"""The table of every patch of PyTorch, and of every use of its private parts.

PyTorch lets another allocator take the place of its own, but then turns off much that programs rely
on: statistics, snapshots, memory pools and cuDNN's benchmarks. It also tells the allocator nothing
of its streams and graphs. The rows below put each of those back.

A patch is applied only through its row, which refuses a name that it does not list. The methods of
the C++ allocator are the exception, and are found by their symbols. A patch that does not fit the
installed PyTorch is left out, with one warning that says what is lost. `make fit-torch` applies
every row to the newest PyTorch. Run it at each new release.

The table never changes, so it has no lock.
"""

import ctypes
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from allocator.support.call_sites import users_stack_level
from allocator.support.patches import PatchRow, PatchTable

_GRAPH_METHODS = "capture_begin capture_end replay reset instantiate"
_OPTIONAL_METHODS = "raw_cuda_graph raw_cuda_graph_exec register_generator_state"
_HISTORY_PARAMETERS = ["enabled", "context", "stacks", "max_entries", "device", "clear_history"]


def parameters_of(function: Any) -> list[str]:
    """Return the names of a function's parameters, or none if it is not a Python function."""
    return [*inspect.signature(function).parameters] if inspect.isfunction(function) else []


def _takes_the_known_options(memory: object) -> bool:
    found = parameters_of(getattr(memory, "_record_memory_history_impl", None))
    return found[: len(_HISTORY_PARAMETERS)] == _HISTORY_PARAMETERS


def _graph_can_be_followed(kind: type, shows_its_pool: bool) -> bool:
    return shows_its_pool and vars(kind).keys() >= {*_GRAPH_METHODS.split(), "pool"}


class Patch(PatchTable):
    """What is patched or relied on, and what is lost if it does not fit the installed PyTorch.

    `replace` and `symbols` check that their targets exist. A row whose check is `bool` needs no
    more than that, or is given the outcome of a probe.
    """

    # __init__.py
    OUT_OF_MEMORY = PatchRow(
        "the use of c10::OutOfMemoryError",
        "running out of memory raises a plain RuntimeError",
        check=bool,
    )
    PROFILER = PatchRow(
        "the use of c10::reportMemoryUsageToProfiler",
        "torch.profiler sees no device memory",
        check=bool,
    )

    # client.py
    STREAMS = PatchRow(
        "the patch of torch.cuda.Stream",
        "an allocation can wait without bound for a kernel on one of PyTorch's streams",
        replaces={"torch.cuda:Stream": "__new__"},
        check=lambda kind: hasattr(kind, "cuda_stream") and hasattr(kind, "stream_id"),
    )
    CURRENT_STREAM = PatchRow(
        "the use of aoti_torch_get_current_cuda_stream",
        "replaying a graph takes a few microseconds longer",
        check=bool,
    )
    METHODS = PatchRow(
        "the patch of the pluggable allocator's virtual methods",
        "torch.backends.cudnn.benchmark raises. Leave it False",
        check=bool,
    )
    DEVICE_ALLOCATOR = PatchRow(
        "the use of c10::SetAllocator",
        "torch.accelerator's memory functions do nothing. Use those of torch.cuda",
        check=bool,
    )
    PEER_COPIES = PatchRow(
        "the patch of the pluggable allocator's copy between devices",
        "copying a paged tensor between devices that are not peers raises. Copy it by the host",
        check=bool,
    )

    # statistics.py
    STATISTICS = PatchRow(
        "the patch of the functions behind torch.cuda.memory_stats",
        "it and its relatives raise. Use pool.stats()",
        replaces={
            "torch._C": "_cuda_memoryStats _cuda_resetPeakMemoryStats "
            "_cuda_resetAccumulatedMemoryStats _cuda_getMemoryFraction"
        },
        check=bool,
    )
    ACCELERATOR_STATISTICS = PatchRow(
        "the patch of the functions behind torch.accelerator.memory_stats",
        "it and its relatives do not work. Use pool.stats()",
        replaces={
            "torch._C": "_accelerator_getDeviceStats _accelerator_resetPeakStats "
            "_accelerator_resetAccumulatedStats"
        },
        check=bool,
    )
    HISTORY = PatchRow(
        "the patch of the functions behind torch.cuda.memory._snapshot",
        "PyTorch cannot record or take one. Use pool.record_events() and pool.snapshot()",
        replaces={
            "torch._C": "_cuda_record_memory_history _cuda_record_memory_history_legacy "
            "_cuda_isHistoryEnabled _cuda_memorySnapshot _cuda_attach_out_of_memory_observer"
        },
        uses={"torch.cuda.memory": "_record_memory_history_impl"},
        check=_takes_the_known_options,
    )

    # tags.py
    BACKWARD = PatchRow(
        "the patch that gives a backward pass its caller's tag",
        "gradients have no tag. Use torch.autograd.set_multithreading_enabled(False)",
        replaces={"torch.autograd": "_engine_run_backward"},
        uses={"torch._C": "_current_graph_task_id"},
        check=bool,
    )
    WORKSPACES = PatchRow(
        "the use of torch._C._cuda_clearCublasWorkspaces",
        "a tag's offload can take cuBLAS's workspace along. Run the first step outside any tag",
        uses={"torch._C": "_cuda_clearCublasWorkspaces"},
        check=bool,
    )

    # graphs.py
    GRAPHS = PatchRow(
        "the patch of a graph class",
        "its graphs freeze only what they allocate, and share no scratch. Keep their inputs alive",
        replaces={
            "torch.cuda:CUDAGraph": f"{_GRAPH_METHODS} {_OPTIONAL_METHODS} __init__ __del__",
            "torch.accelerator:Graph": _GRAPH_METHODS,
        },
        check=_graph_can_be_followed,
    )
    MEM_POOL = PatchRow(
        "the patch of torch.cuda.MemPool",
        "making one raises",
        replaces={"torch.cuda:MemPool": "__new__", "torch.cuda:CUDAGraph": "_retain_pool"},
        check=lambda kind: parameters_of(kind.__init__)[1:2] == ["allocator"],
    )
    SYMMETRIC_MEMORY = PatchRow(
        "the patch that keeps symmetric memory out of a MemPool",
        "symmetric_memory.empty() raises. Set TORCH_SYMMMEM_IMPLICIT_POOL=0",
        replaces={"torch.distributed._symmetric_memory": "_should_use_implicit_mempool"},
        check=bool,
    )
    GRAPH_TREES = PatchRow(
        "the patch that turns off torch.compile's CUDA graphs",
        'mode="reduce-overhead" raises. Use the default mode',
        replaces={
            "torch._dynamo.backends.cudagraphs": "check_for_skip",
            "torch._inductor.output_code:CompiledFxGraph": "post_compile",
        },
        check=lambda post_compile: parameters_of(post_compile)[3:] == ["graph_kwargs"],
    )
    TRACING = PatchRow(
        "the patch that hides this package from torch.compile",
        "it may trace an allocation, which is slow and can fail",
        uses={"torch._dynamo.trace_rules": "add", "torch._C:_dynamo.eval_frame": "set_eval_frame"},
        check=lambda rules: parameters_of(getattr(rules, "add", None)) == ["import_name"],
    )

    def warn(self) -> None:
        what, loss = self._value_.what, self._value_.loss
        message = f"allocator: {what} does not fit this version of PyTorch, so {loss}."
        warnings.warn(message, RuntimeWarning, stacklevel=users_stack_level())

    def replace(self, owner: object, functions: Mapping[str, Callable[..., object]]) -> None:
        """Put all of these functions in place of the owner's, or none if it lacks any."""
        if self.report(all(callable(getattr(owner, name, None)) for name in functions)):
            for name, function in functions.items():
                self.put(owner, name, function)

    def symbols(self, torch: Any, *names: str) -> tuple[int, ...]:
        """Return the addresses of these symbols in PyTorch's libraries, or all zeros."""
        try:
            library = ctypes.CDLL(torch._C.__file__)
            return tuple(ctypes.addressof(ctypes.c_char.in_dll(library, name)) for name in names)
        except (OSError, ValueError):
            self.report(False)
            return (0,) * len(names)
