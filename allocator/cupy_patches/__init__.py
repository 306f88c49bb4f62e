"""Every patch of CuPy, and every use of its private parts. Check this table at each new CuPy."""

import warnings
from enum import Enum

_SLOWER = "allocation is slower, but just as safe"


class Internal(Enum):
    """What is patched or relied on, and what is lost if it does not fit the installed CuPy."""

    STREAM_METHODS = (  # streams.py
        "the patch of Stream.begin_capture, end_capture and wait_event",
        "a graph from begin_capture does not freeze the older arrays that it uses. Keep them "
        "alive, or use allocator.capture",
    )
    STREAM_LIVES = (  # stream_lives.py
        "the patch of Stream's constructors and finalizer, and the use of _foreign_stream_ref",
        "an allocation can wait without bound for a kernel on a non-blocking stream",
    )
    LIBRARY_LOADER = (  # libraries/loading.py
        "the change of class of the package that holds CUDA's libraries",
        "cuBLAS, cuSOLVER and cuSPARSE cannot be captured, and a first call to one can fail while "
        "idle memory fills the device",
    )
    LIBRARY_ROUTINES = (  # libraries/routines.py
        "the patch of a library's routines, and the use of the C functions behind them",
        "they cannot be captured. Wrap such calls in allocator.eager",
    )
    LIBRARY_REFUSALS = (  # libraries/refusals.py
        "the patch that refuses a library's other routines in a capture",
        "one may run outside the capture, and be missing from replays. Wrap it in allocator.eager",
    )
    SPARSE_PRODUCTS = (  # libraries/cusparse.py
        "the patch of the sparse matrices' products, and the use of their private flag and parts",
        "a product can be captured only if its matrix is CSR or CSC, and known to be canonical",
    )
    UPLOADS = (  # uploads.py
        "the patch of cupy._core.array, and the override of MemoryPointer.copy_from_host_async",
        "an upload cannot be captured",
    )
    GRAPH_DEALLOCATOR = (  # graph_drops.py
        "the patch of Graph's deallocator",
        "dropping a graph can invalidate a capture that is open in a strict mode",
    )
    TEXTURE_FINALIZERS = (  # finalizers.py
        "the finalizer for textures, surfaces and CUDA arrays",
        "graphs cannot hold them. Keep each alive yourself",
    )
    PINNED_FINALIZERS = (  # finalizers.py
        "the patch of the constructors and finalizers of pinned memory",
        "graphs cannot hold arrays from CuPy's pinned pool. Keep each alive yourself",
    )
    PEER_COPIES = (  # peer_copies.py
        "the patch of the copies between devices",
        "copying a paged array between devices that are not peers raises. Copy it through the host",
    )
    FFT_FUNCTIONS = (  # libraries/cufft.py
        "the patch of _exec_fft, _exec_fftn, get_plan_cache and _use_nvmath in CuPy's _fft modules",
        "graphs cannot hold FFT plans. Keep each plan alive yourself",
    )
    FFT_WORK_AREA = (  # libraries/cufft_plans.py
        "the use of the cufftSetWorkArea that cupy.cuda.cufft links to",
        "FFT plans keep their work areas, and graphs that share a plan must not run side by side",
    )
    RANDOM_SEED = (  # random_state.py
        "the patch of RandomState._rk_seed",
        "a graphed function that draws from a RandomState is not refused, and repeats its numbers",
    )
    STREAM_USE = (  # stream_use.py
        "the patch of Stream's handle and of the methods that make it current",
        "a graphed function that queues work on another stream is not refused, and replays omit it",
    )
    DEFAULT_POOL = (  # default_pool.py
        "the replacement of cupy._default_memory_pool",
        "CuPy does not trim this allocator when cuFFT runs out of memory",
    )
    THREAD_ALLOCATOR = (  # default_pool.py
        "the use of cupy.cuda.memory._get_thread_local_allocator",
        "reading the statistics inside using_allocator warns that install() has been displaced",
    )
    PINNED_POOL = (  # pinned.py
        "the replacement of cupy._default_pinned_memory_pool, and the patch of cupy._core.array",
        "an upload that is larger than the pinned pool is not staged, and CuPy warns of that",
    )
    MEMORY_HOOKS = (  # memory_hooks.py
        "the use of each thread's dict from cupy.cuda.memory_hook.get_memory_hooks",
        "MemoryHooks are not called",
    )
    ARRAY_ARGUMENT = (  # array_argument.py
        "the layout of an array among a kernel's arguments",
        "rebind cannot tell how far a kernel reads, and does not refuse part of a larger array",
    )
    STREAM_CONSTRUCTOR = (  # streams.py
        "the use of the constructor of ExternalStream's base class",
        "CuPy may warn of a deprecation when PyTorch allocates on a stream that it did not make",
    )
    CURRENT_STREAM = ("the C function get_stream_ptr", _SLOWER)  # streams.py
    STREAM_STORAGE = ("the use of each thread's list of current streams", _SLOWER)  # streams.py
    MEMORY_LAYOUT = ("the C layouts of BaseMemory and MemoryPointer", _SLOWER)  # _layouts.pxd

    def fits(self, verdict: bool) -> bool:
        """Pass on the verdict of a check, and tell the user what is lost if it failed."""
        what, loss = self.value
        if not verdict:
            message = f"allocator: {what} does not fit this version of CuPy, so {loss}."
            warnings.warn(message, UserWarning if loss is _SLOWER else RuntimeWarning, stacklevel=2)
        return verdict
