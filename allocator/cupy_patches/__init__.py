"""The table of every patch of CuPy, and of every use of its private parts.

CuPy has no hooks for most of what a graph-safe allocator must see: captures, the lives of streams,
uploads, and the calls of CUDA's libraries. The modules of this package add them, and no other part
of the allocator touches CuPy's private names.

A patch is applied only through its row, which refuses a name that it does not list. The exceptions
are the C slots of two kinds of type, which compiled code fills once the row's check has passed. A
patch that does not fit the installed CuPy is left out, with one warning that says what is lost.
`make fit` applies every row to the oldest and the newest CuPy, and compares what has changed in
CuPy with this table. Run it at each new CuPy.

Every module here imports without CuPy and loads none of CUDA's libraries, since the host backend
needs neither. The table never changes, so it has no lock.
"""

import re
import warnings
from pathlib import Path
from types import GetSetDescriptorType, ModuleType
from typing import Any

from allocator.support.patches import ANY_NAME, PatchRow, PatchTable

LIBRARIES = "cupy_backends.cuda.libs"
"""The package that holds CuPy's module for each of CUDA's libraries."""

_SLOWER = "allocation is slower, but just as safe"
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_ARRAY_FIELDS = r"T\* data_;\s+ptrdiff_t size_;\s+ptrdiff_t shape_\[.*\s+ptrdiff_t strides_\["
_STREAM_METHODS = (
    "__enter__ __exit__ use wait_event synchronize "
    "__eq__ __hash__ __repr__ is_capturing is_non_blocking priority"
)
_POINTER_COPIES = "copy_from_device_async copy_from_async copy_from_device copy_from"
_SPARSE = "cupyx.scipy.sparse"


# The checks that need more than the presence of each target


def _has(owner: object, *names: str) -> bool:
    return all(hasattr(owner, name) for name in names)


def _defines(kind: type, names: str) -> bool:
    """Return whether the class itself has these attributes, and not only its bases."""
    return vars(kind).keys() >= {*names.split()}


def _are_mutable(*kinds: type | None) -> bool:
    return all(kind and not kind.__flags__ & _IMMUTABLE for kind in kinds)


def _streams_name_their_owner(kind: Any) -> bool:
    is_patchable = _defines(kind, "__init__ __del__ from_external")
    return is_patchable and hasattr(kind.null, "_foreign_stream_ref")


def _keeps_its_handle_in_a_dict(base: type) -> bool:
    return _defines(base, _STREAM_METHODS) and "ptr" in vars(base(0, -1))


def _is_compiled_graph(kind: type) -> bool:
    return isinstance(vars(kind).get("graphExec"), GetSetDescriptorType)


def _copies_can_be_wrapped(pointer: type, array: type) -> bool:
    return _defines(pointer, _POINTER_COPIES) and not {"copy", "__setitem__"} & vars(array).keys()


def _gives_one_dict(get_hooks: Any) -> bool:
    return isinstance(get_hooks(), dict) and get_hooks() is get_hooks()


def _reads_its_seed(kind: type) -> bool:
    codes = [each.__code__ for each in vars(kind).values() if hasattr(each, "__code__")]
    return any("_rk_seed" in code.co_names for code in codes)


def _header_declares_the_fields(cupy: Any) -> bool:
    headers = Path(cupy.__file__).parent.glob("_core/include/cupy/carray.cuh")
    return any(re.search(_ARRAY_FIELDS, each.read_text("utf-8")) for each in headers)


def _products_can_be_wrapped(kinds: list[Any], product: str) -> bool:
    if not all(_has(kind, product, "_from_parts") for kind in kinds):
        return False
    return "_has_canonical_format" in kinds[0].has_canonical_format.fget.__code__.co_names


def _routines_are_found(module: ModuleType, functions: list[object]) -> bool:
    return bool(functions) and all(functions) and hasattr(module, "check_status")


class Internal(PatchTable):
    """What is patched or relied on, and what is lost if it does not fit the installed CuPy.

    A row whose check is `bool` can be judged only by trying it, and is given the outcome.
    """

    # streams.py
    STREAM_METHODS = PatchRow(
        "the patch of Stream.begin_capture, end_capture and wait_event",
        "a graph from begin_capture does not freeze the older arrays that it uses. Keep them "
        "alive, or use allocator.capture",
        replaces={"cupy.cuda:Stream": "begin_capture end_capture wait_event"},
        check=_are_mutable,
    )
    STREAM_LIVES = PatchRow(
        "the patch of Stream's constructors and finalizer, and the use of _foreign_stream_ref",
        "an allocation can wait without bound for a kernel on a non-blocking stream",
        replaces={"cupy.cuda:Stream": "__init__ __del__ from_external"},
        uses={"cupy.cuda:Stream.null": "_foreign_stream_ref"},
        check=_streams_name_their_owner,
    )
    HOST_FUNCTIONS = PatchRow(
        "the use of Stream._graph_host_funcargs",
        "a graph may not hold the host functions that it calls. Do not capture launch_host_func",
        uses={"cupy.cuda:Stream.null": "_graph_host_funcargs"},
    )
    STREAM_CONSTRUCTOR = PatchRow(
        "the use of the constructor of ExternalStream's base class",
        "CuPy may warn of a deprecation when PyTorch allocates on a stream that it did not make",
        uses={"cupy.cuda:ExternalStream.__base__": "__init__"},
        check=bool,
    )
    CURRENT_STREAM = PatchRow(
        "the C function get_stream_ptr",
        _SLOWER,
        uses={"cupy_backends.cuda.stream": "__pyx_capi__"},
        check=lambda capsule: '"intptr_t (int)"' in repr(capsule),
    )
    STREAM_STORAGE = PatchRow(
        "the use of each thread's list of current streams", _SLOWER, check=bool
    )
    GRAPH_DEALLOCATOR = PatchRow(  # This replaces the type's tp_dealloc.
        "the patch of Graph's deallocator",
        "dropping a graph can invalidate a capture that is open in a strict mode",
        uses={"cupy.cuda:Graph": "graphExec"},
        check=_is_compiled_graph,
    )

    # _layouts.pxd
    MEMORY_LAYOUT = PatchRow(
        "the C layouts of BaseMemory and MemoryPointer",
        _SLOWER,
        uses={"cupy.cuda:MemoryPointer": "__pyx_vtable__"},
        check=bool,
    )

    # default_pool.py
    DEFAULT_POOL = PatchRow(
        "the replacement of cupy._default_memory_pool",
        "CuPy does not trim this allocator when cuFFT runs out of memory",
        replaces={"cupy": "_default_memory_pool"},
        check=lambda cupy, pool: cupy.get_default_memory_pool() is pool,
    )
    THREAD_ALLOCATOR = PatchRow(
        "the use of cupy.cuda.memory._get_thread_local_allocator",
        "reading the statistics inside using_allocator warns that install() has been displaced",
        uses={"cupy.cuda.memory": "_get_thread_local_allocator"},
        check=callable,
    )
    PINNED_POOL = PatchRow(
        "the replacement of cupy._default_pinned_memory_pool, and the patch of cupy._core.array",
        "an upload that is larger than the pinned pool is not staged, and CuPy warns of that",
        replaces={"cupy": "_default_pinned_memory_pool", "cupy._core": "array"},
        check=lambda cupy, pool: (
            cupy.get_default_pinned_memory_pool() is pool and hasattr(cupy._core, "array")
        ),
    )

    # memory_hooks.py
    MEMORY_HOOKS = PatchRow(
        "the use of each thread's dict from cupy.cuda.memory_hook.get_memory_hooks",
        "MemoryHooks are not called",
        uses={"cupy.cuda.memory_hook": "get_memory_hooks"},
        check=_gives_one_dict,
    )

    # peer_copies.py
    PEER_COPIES = PatchRow(
        "the patch of the copies between devices",
        "copying a paged array between devices that are not peers raises. Copy it through the host",
        replaces={"cupy.cuda:MemoryPointer": _POINTER_COPIES, "cupy:ndarray": "copy __setitem__"},
        check=_copies_can_be_wrapped,
    )

    # host_objects.py
    TEXTURE_FINALIZERS = PatchRow(  # This fills each type's tp_finalize.
        "the finalizer for textures, surfaces and CUDA arrays",
        "graphs cannot hold them. Keep each alive yourself",
        uses={"cupy.cuda.texture": "TextureObject SurfaceObject CUDAarray"},
        check=bool,
    )
    PINNED_FINALIZERS = PatchRow(
        "the patch of the constructors and finalizers of pinned memory",
        "graphs cannot hold arrays from CuPy's pinned pool. Keep each alive yourself",
        replaces={
            "cupy.cuda.pinned_memory:PinnedMemory": "__init__ __del__",
            "cupy.cuda.pinned_memory:PooledPinnedMemory": "__init__ __del__",
        },
        check=lambda *kinds: all(_defines(kind, "__del__") for kind in kinds),
    )

    # uploads.py
    UPLOADS = PatchRow(
        "the patch of cupy._core.array, and the override of MemoryPointer.copy_from_host_async",
        "an upload cannot be captured",
        replaces={"cupy._core": "array", "cupy:ndarray": "__new__"},
        uses={"cupy.cuda:MemoryPointer": "copy_from_host_async"},
    )
    AFFINE_OFFSET = PatchRow(
        "the patch of ndimage's _fix_sequence_arg",
        "ndimage.rotate, and affine_transform with an offset on the device, cannot be captured",
        replaces={"cupyx.scipy.ndimage._util": "_fix_sequence_arg"},
        check=lambda module: hasattr(module, "_fix_sequence_arg"),
    )

    # host_copies.py
    HOST_COPIES = PatchRow(
        "the patch of ndarray.get and ndarray.set",
        "a copy to or from pinned memory cannot be captured",
        replaces={"cupy:ndarray": "get set"},
        uses={"cupy.cuda:MemoryPointer": "copy_from_host_async copy_to_host_async"},
    )

    # escapes.py
    STREAM_USE = PatchRow(
        "the patch of Stream's handle and of the methods that make it current",
        "a graphed function that queues work on another stream is not refused, and replays omit it",
        replaces={"cupy.cuda:Stream.__base__": f"ptr {_STREAM_METHODS}"},
        check=_keeps_its_handle_in_a_dict,
    )
    ARRAY_EXPORTS = PatchRow(
        "the patch of the ways in which an array is handed to another library",
        "a graphed function that does so may not be refused, and replays omit that library's work",
        replaces={"cupy:ndarray": "__cuda_array_interface__ __dlpack__ toDlpack"},
        check=lambda kind: _has(kind, "__cuda_array_interface__", "__dlpack__"),
    )
    NUMBA_LAUNCHES = PatchRow(  # Numba is left alone if it has no such class.
        "the patch of Numba's launches",
        "a graphed function that launches on another stream is not refused, and replays omit it",
        replaces={"numba.cuda.dispatcher:_LaunchConfiguration": "__call__"},
        check=lambda kind: any("__call__" in vars(each) for each in kind.__mro__),
    )
    RANDOM_SEED = PatchRow(
        "the patch of RandomState._rk_seed",
        "a graphed function that draws from a RandomState is not refused, and repeats its numbers",
        replaces={"cupy.random:RandomState": "_rk_seed"},
        check=_reads_its_seed,
    )
    DOWNLOADS = PatchRow(
        "the patch of ndarray.get",
        "allocator.explain does not report copies to the host",
        replaces={"cupy:ndarray": "get"},
    )

    # holding_back.py
    DEVICE_WAITS = PatchRow(  # Each module is patched only if the program has imported it.
        "the patch of the functions that wait for the device",
        "another thread's wait can invalidate a graphed function's capture",
        replaces={
            "cupy.cuda:Device": "synchronize",
            "cupy.cuda.runtime": "deviceSynchronize",
            # `from cupy.cuda import runtime` gives this module until that one has been imported.
            "cupy_backends.cuda.api.runtime": "deviceSynchronize",
            "torch.cuda": "synchronize",
            "torch.accelerator": "synchronize",
            "numba.cuda": "synchronize",
        },
        check=lambda cuda: (
            _has(cuda.Device, "synchronize") and _has(cuda.runtime, "deviceSynchronize")
        ),
    )

    # operands.py
    SCALAR_OPERANDS = PatchRow(
        "the patch of indexing and of the functions that take a scalar",
        "they may refuse a graphed function's dynamic arguments",
        replaces={
            "cupy:ndarray": "__getitem__ __setitem__ fill dot",
            "cupy:matmul.__class__": "__call__",
            "cupy": "array asarray asanyarray full full_like copyto",
        },
    )
    IN_PLACE_METHODS = PatchRow(
        "the patch of the methods that write to an array",
        "a graphed function that writes to a dynamic NumPy argument may not be refused",
        replaces={
            "cupy:ndarray": "__array_ufunc__ sort partition put __iadd__ __isub__ __imul__ "
            "__itruediv__ __ifloordiv__ __imod__ __ipow__ __iand__ __ior__ __ixor__ __ilshift__ "
            "__irshift__"
        },
    )
    KERNEL_TYPES = PatchRow(
        "the use of ElementwiseKernel._decide_params_type",
        "an ElementwiseKernel cannot take a dynamic scalar",
        uses={"cupy:ElementwiseKernel": "_decide_params_type"},
    )
    ARRAY_ARGUMENT = PatchRow(
        "the layout of an array among a kernel's arguments",
        "rebind cannot tell how far a kernel reads, and does not refuse part of a larger array",
        check=_header_declares_the_fields,
    )

    # libraries/__init__.py
    PURE_FUNCTIONS = PatchRow(  # These return to the host, but are pure and have fixed shapes.
        "the patch of a function that cuts a graph by itself",
        "a graphed function that calls it is refused. Wrap the call in allocator.eager",
        replaces={
            "cupy.linalg": "eigh eigvalsh eig eigvals svd pinv lstsq matrix_rank cond",
            "cupy.linalg._decomposition": "_qr_batched",
            "cupyx._texture": "affine_transformation",
            "cupyx.scipy.linalg": "expm lu lu_factor lu_solve",
            "cupyx.scipy.sparse.linalg": "spsolve spsolve_triangular",
        },
    )

    # libraries/routines.py
    LIBRARY_LOADER = PatchRow(
        "the watch on the package that holds CUDA's libraries",
        "cuBLAS, cuSOLVER and cuSPARSE cannot be captured, and a first call to one can fail while "
        "idle memory fills the device",
        uses={LIBRARIES: "__path__"},
    )
    LIBRARY_ROUTINES = PatchRow(  # Each adapter has the pattern of the routines that it knows.
        "the patch of a library's routines, and the use of the C functions behind them",
        "they cannot be captured. Wrap such calls in allocator.eager",
        replaces={f"{LIBRARIES}.{name}": ANY_NAME for name in ("cublas", "cusolver", "cusparse")},
        check=_routines_are_found,
    )
    LIBRARY_REFUSALS = PatchRow(
        "the patch that refuses a library's other routines in a capture",
        "one may run outside the capture, and be missing from replays. Wrap it in allocator.eager",
        replaces={f"{LIBRARIES}.*": ANY_NAME},
        check=lambda routines: len(routines) > 0,
    )

    # libraries/handles.py
    HANDLE_CONSTRUCTORS = PatchRow(
        "the patch of the functions that make a library's handle",
        "a first call to that library can fail while free memory fills the device",
        replaces={
            f"{LIBRARIES}.cublas": "create",
            f"{LIBRARIES}.curand": "createGenerator",
            f"{LIBRARIES}.cusolver": "create spCreate",
            f"{LIBRARIES}.cusparse": "create",
            f"{LIBRARIES}.cutensor": "create",
        },
        check=_has,
    )
    HANDLE_DESTRUCTORS = PatchRow(
        "the patch of the functions that destroy a library's handle",
        "a thread that ends can invalidate another's capture",
        replaces={f"{LIBRARIES}.cublas": "destroy", f"{LIBRARIES}.cusolver": "destroy spDestroy"},
        check=_has,
    )

    # libraries/cusparse.py
    SPARSE_PRODUCTS = PatchRow(
        "the patch of the sparse matrices' products, and the use of their private flag and parts",
        "a product can be captured only if its matrix is CSR or CSC, and known to be canonical",
        replaces={  # CuPy 14.1 has only the first of these.
            f"{_SPARSE}:{layout}_matrix": "__mul__|_matmul_dispatch"
            for layout in ("csr", "csc", "coo")
        },
        uses={f"{_SPARSE}:csr_matrix": "_from_parts"},
        check=_products_can_be_wrapped,
    )

    # libraries/cufft.py
    FFT_FUNCTIONS = PatchRow(
        "the patch of the functions that find and run plans in CuPy's _fft modules",
        "graphs cannot hold FFT plans. Keep each plan alive yourself",
        replaces={
            "cupy.fft._fft": "_exec_fft _exec_fftn get_plan_cache _use_nvmath",
            "cupyx.scipy.fftpack._fft": "get_plan_cache _get_cufft_plan_nd",
        },
        check=_has,
    )
    FFT_PLANS = PatchRow(  # A plan with legacy callbacks has a class of its own, also patched.
        "the patch of the method by which an FFT plan runs",
        "graphs cannot hold FFT plans. Keep each plan alive yourself",
        replaces={"cupy.cuda:cufft.Plan1d": "fft", "cupy.cuda:cufft.PlanNd": "fft"},
        check=lambda kind: callable(kind.fft),
    )
    FFT_PLANNING = PatchRow(
        "the patch of the functions that make FFT plans",
        "another thread's first transform can invalidate a graphed function's capture",
        replaces={
            "cupy.fft._fft": "_exec_fft _exec_fftn _maybe_nvmath",
            "cupyx.scipy.fft": "get_fft_plan",
            "cupyx.scipy.fftpack": "get_fft_plan",
        },
        check=lambda *modules: all(hasattr(each, "get_fft_plan") for each in modules),
    )
    FFT_WORK_AREA = PatchRow(
        "the use of the cufftSetWorkArea that cupy.cuda.cufft links to",
        "FFT plans keep their work areas, and graphs that share a plan must not run side by side",
        uses={"cupy.cuda:cufft": "check_result"},
        check=lambda module, function: function is not None and hasattr(module, "check_result"),
    )

    def warn(self) -> None:
        what, loss = self._value_.what, self._value_.loss
        message = f"allocator: {what} does not fit this version of CuPy, so {loss}."
        warnings.warn(message, UserWarning if loss is _SLOWER else RuntimeWarning, stacklevel=4)
