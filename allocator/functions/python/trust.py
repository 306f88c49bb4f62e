"""The table of what a graphed function may use without being watched.

Python code that is not listed here is traced, so it needs no trust. Compiled code cannot be, so
whatever is not listed refuses the graph. Everything is listed by its dotted name, which imports
nothing, and the longest matching prefix decides.
"""

import builtins
import importlib
import sys
import types
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any

from allocator.functions.python._objects import defined_by, native_base


def _each(prefix: str, names: str, verdict: Any) -> dict[str, Any]:
    return {f"{prefix}.{name}".strip("."): verdict for name in names.split()}


LIBRARIES: dict[str, bool] = {
    **_each("", "cupy cupyx numpy numba.cuda", True),
    **_each("cupy", "cuda random testing _io _environment _core._accelerator", False),
    **_each("cupy.cuda", "device stream function texture cufft nccl nvtx is_available", True),
    **_each("cupy.cuda.memory", "alloc MemoryPointer UnownedMemory", True),
    **_each("cupy.random._generator_api", "Generator", True),
    **_each("cupyx", "distributed optimizing profiler._time profiler.profile", False),
    **_each("", "cupy_backends cuda numba torch allocator", False),
    "rmm.allocators.cupy": False,  # Once cuDF is imported, CuPy allocates through this module.
    **_each("cupy_backends.cuda.libs", "nccl nvtx", True),
    **_each("cupy_backends.cuda.api.runtime", "getDevice getDeviceCount runtimeGetVersion", True),
    **_each("cupy_backends.cuda.api.runtime", "getDeviceProperties deviceGetAttribute", True),
    **_each("numpy", "random testing ctypeslib lib._npyio_impl lib.npyio lib._datasource", False),
    **_each("torch", "nn functional fft linalg special amp _tensor _ops _jit_internal", True),
    **_each("torch", "Tensor Size dtype device is_tensor is_grad_enabled _VF utils.dlpack", True),
    **_each("torch", "autograd.grad_mode _C._nn _C._fft _C._linalg _C._special", True),
    **_each("torch", "_VariableFunctionsClass _C.TensorBase _C._TensorMeta cuda.streams", True),
    **_each("torch.cuda", "stream device current_stream current_device is_available", True),
    **_each("allocator.functions", "graphed.graphed eager pure loops", True),
    **_each("allocator", "cache.zones.tagged graphs.memory.persistent device.simulator", True),
}
"""These are never traced. True is trusted to depend only on its arguments, and False refuses."""

_IMPURE_NAMES = {
    *("fromfile", "from_file", "genfromtxt", "fromregex", "memmap", "datetime64", "seterr"),
    *("info", "test", "who", "disp", "setbufsize", "get_elapsed_time", "get_runtime_info"),
    *("seterrcall", "get_default_memory_pool", "get_default_pinned_memory_pool", "get_plan_cache"),
}
"""These refuse in any library, and so does a name that begins with one of `_IMPURE_VERBS`."""
_IMPURE_VERBS = ("set_", "show_", "clear_", "load", "save")

_COMPILED = {
    **_each("", "math cmath _operator operator itertools _functools functools _collections", True),
    **_each("", "collections _struct _bisect _heapq _weakref weakref types typing _typing", True),
    **_each("", "_string re _abc sys.intern", True),
    **_each("_warnings", "_filters_mutated _filters_mutated_lock_held", True),
    **_each("_warnings", "_acquire_lock _release_lock", True),
    **_each("_abc", "_abc_register _reset_registry _reset_caches", False),
    **_each("_thread", "_local lock RLock", True),
    **_each("ctypes", "c_void_p c_int c_uint c_long c_ulong c_float c_double c_bool", True),
    **_each("_ctypes", "_CData _SimpleCData Structure", True),
}
"""The compiled parts of the standard library that have no hidden state and no effects."""

_IMPURE_BUILTINS = "print open input eval exec compile globals breakpoint __import__"
_BUILTIN_CLASSES = {
    *(each for space in (builtins, types) for each in vars(space).values() if type(each) is type),
    *map(type, ({}.keys(), {}.values(), {}.items())),
}

IMPURE_ATTRIBUTES = {
    **dict.fromkeys(("tofile", "dump", "ctypes", "mem_info", "__getattribute__"), ""),
    "__get__": "fields",
    **dict.fromkeys(("from_address", "from_buffer", "in_dll"), "ctypes"),
    **dict.fromkeys(("backward", "grad", "grad_fn", "_base"), "torch"),
    **dict.fromkeys(("done", "query", "elapsed_time"), "events"),
    **dict.fromkeys(("acquire", "release", "locked"), "_thread"),
}
"""Trusted objects have these too. Each refuses once the run has reached that package, if any."""
ADDRESS_FUNCTIONS = ("data_ptr", "shares_memory", "may_share_memory", "byte_bounds")
"""Their results depend on where arrays lie."""

EAGER, LAUNCHER, REFLECTION = "eager", "launcher", "reflection"
MARKS_EAGER, MARKS_PURE, TESTS_CLASS = "marks eager", "marks pure", "tests class"
ROLES = {
    "allocator.functions.eager.eager": MARKS_EAGER,
    "allocator.functions.eager.eager_call": EAGER,
    "allocator.functions.pure.pure": MARKS_PURE,
    "allocator.functions.pure.pure_call": LAUNCHER,
    "cupy_backends.cuda.libs.nccl.NcclCommunicator": LAUNCHER,
    "builtins.isinstance": TESTS_CLASS,
    **_each("builtins", "getattr vars", REFLECTION),
    **_each("operator", "attrgetter methodcaller", REFLECTION),
}
"""The callees that change what it means to fetch their operands."""


def _describe_tensor(tensor: Any) -> tuple[object, ...]:
    """The host can read a tensor in host memory, so its contents count too."""
    if tensor.is_cpu and tensor.nbytes > 1 << 16:
        raise ValueError("a tensor in host memory is too large to compare at each call")
    contents = repr(tensor.tolist()) if tensor.is_cpu else None
    layout = tuple(tensor.shape), tensor.stride(), tensor.dtype
    return tensor.data_ptr(), layout, tensor.requires_grad, contents


IDENTITY, REFERENTS = "identity", "referents"
Rule = str | tuple[str, ...] | Callable[[Any], object]
INSTANCES: dict[str, Rule] = {
    **_each("builtins", "method_descriptor wrapper_descriptor classmethod_descriptor", IDENTITY),
    **_each("builtins", "member_descriptor getset_descriptor", IDENTITY),
    **_each("", "types.GenericAlias types.UnionType typing.Union typing.TypeVar", IDENTITY),
    **_each("", "_abc._abc_data _struct.Struct _thread.lock _thread.RLock", IDENTITY),
    **_each("", "_collections._tuplegetter collections._tuplegetter", IDENTITY),
    **_each("functools", "_lru_list_elem", IDENTITY),
    **_each("cupy._core", "raw _kernel _reduction _gufuncs fusion new_fusion", IDENTITY),
    **_each("cupy.cuda", "stream function cufft", IDENTITY),
    **_each("cupy", "_functional.vectorize random._generator_api random._bit_generator", IDENTITY),
    **_each("", "cupyx.jit cupy_backends.cuda.libs.nccl numba.cuda", IDENTITY),
    **_each("numpy", "ufunc finfo iinfo", IDENTITY),
    **_each(
        "torch", "dtype layout memory_format _ops cuda.streams _VariableFunctionsClass", IDENTITY
    ),
    **_each("allocator", "device.simulator functions.dynamic.scalars.Scalar", IDENTITY),
    **_each("builtins", "mappingproxy", REFERENTS),
    **_each("operator", "attrgetter itemgetter methodcaller", REFERENTS),
    **_each("functools", "_lru_cache_wrapper", REFERENTS),
    **_each("builtins", "staticmethod classmethod", ("__func__",)),
    "builtins.method": ("__func__", "__self__"),
    "builtins.property": ("fget", "fset", "fdel"),
    "builtins.slice": ("start", "stop", "step"),
    "functools.partial": ("func", "args", "keywords"),
    "allocator.functions.graphed._Graphed": ("_fn", "_bound"),
    **_each("cupy.cuda", "texture memory.MemoryPointer", attrgetter("ptr")),
    "cupy.cuda.pinned_memory.PinnedMemoryPointer": attrgetter("ptr"),
    "cupy.cuda.device.Device": attrgetter("id"),
    **_each("_ctypes", "_SimpleCData Structure", bytes),
    "torch.device": str,
    "torch.Tensor": _describe_tensor,
}
"""How the instances of these classes are compared: by their identity, by all that they refer to,
by some of their attributes, or by what a function says of them."""


def _torch_settings() -> tuple[object, ...]:
    torch: Any = sys.modules["torch"]
    autocast = torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")
    precision = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    return torch.is_grad_enabled(), torch.get_default_dtype(), autocast, precision


def torch_random_state() -> tuple[object, ...]:
    """PyTorch's operators are trusted as a whole, so only this shows that one has drawn."""
    torch: Any = sys.modules["torch"]
    offsets = [each.get_offset() for each in torch.cuda.default_generators]
    return torch.get_rng_state().numpy().tobytes(), *offsets


def attributes_sought_by(frame: types.FrameType | None) -> tuple[str, ...]:
    """All that a library's code reads of a `__dict__` that it asks for, if that is known."""
    if frame is None or frame.f_globals.get("__name__") != "torch.nn.modules.module":
        return ()
    is_accessor = frame.f_code.co_name in ("__getattr__", "__setattr__")
    return ("_parameters", "_buffers", "_modules") if is_accessor else ()


def _public(module: str, name: str) -> Callable[[], Callable[[], object]]:
    return lambda: attrgetter(name)(importlib.import_module(module))


SETTINGS: dict[str, Callable[[], Callable[[], object]]] = {
    "numpy": _public("numpy", "geterr"),
    **_each("", "cupy.linalg cupyx.lapack cupyx._ufunc_config", _public("cupyx", "geterr")),
    **_each("cupyx", "scipy.linalg scipy.sparse.linalg", _public("cupyx", "geterr")),
    "cupy.fft": _public("cupy.fft", "config.get_current_callback_manager"),
    "torch": lambda: _torch_settings,
    "_abc": _public("abc", "get_cache_token"),
}
"""For trusted code whose results depend on settings, this finds the function that reads those."""


def look_up(table: dict[str, Any], dotted: str) -> Any:
    """The entry for the longest prefix of the name, or None."""
    while dotted and dotted not in table:
        dotted = dotted.rpartition(".")[0]
    return table.get(dotted)


def name_of_class(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def dotted_name(value: Any) -> str:
    """The name of a function or class, or of any other value's class.

    A function is named by where its code is, since a decorator copies `__module__`. Only this
    package's own wrappers stand for what they wrap.
    """
    if not is_function(value):
        return name_of_class(value if issubclass(type(value), type) else type(value))
    module = str(getattr(value, "__globals__", {}).get("__name__", value.__module__))
    if module.startswith(_WRAPPERS) and hasattr(value, "__wrapped__"):
        return dotted_name(value.__wrapped__)
    if type(value) is types.FunctionType:
        return f"{module}.{value.__code__.co_name}"
    return f"{module}.{value.__qualname__}"


_WRAPPERS = (
    "allocator.cupy_patches",
    "allocator.device",
    "allocator.graphs",
    "allocator.integrations",
    "allocator.support",
)
_FUNCTION_CLASSES = (
    *("function", "builtin_function_or_method", "cython_function_or_method"),
    *("fused_cython_function", "_ArrayFunctionDispatcher"),
)


def is_function(value: object) -> bool:
    return type(value).__name__ in _FUNCTION_CLASSES


@lru_cache(maxsize=4096)
def verdict_on(dotted: str) -> bool | None:
    """Whether a library's function or class is trusted, or None if it is no library's."""
    verdict: bool | None = look_up(LIBRARIES, dotted)
    name = dotted.rpartition(".")[2]
    return verdict and not (name in _IMPURE_NAMES or name.startswith(_IMPURE_VERBS))


@lru_cache(maxsize=4096)
def is_library(dotted: str) -> bool:
    """Whether the name is that of a library which is not traced, or of anything in one."""
    return look_up(LIBRARIES, dotted) is not None


def is_librarys(value: object) -> bool:
    return is_library(dotted_name(value))


def is_gpu_librarys(value: object) -> bool:
    return is_librarys(value) and not dotted_name(value).startswith("allocator.")


def is_pure_compiled(value: Any) -> bool:
    """Whether a compiled function or class depends only on its arguments."""
    if isinstance(value, type):
        if value in _BUILTIN_CLASSES or issubclass(value, BaseException):
            return True
    elif getattr(value, "__self__", None) is builtins:
        return value.__name__ not in _IMPURE_BUILTINS.split()
    dotted = dotted_name(value)
    return bool(verdict_on(dotted) or look_up(_COMPILED, dotted))


def has_plain_instance_test(kind: type) -> bool:
    """Whether `isinstance` looks only at the instance, as the compiled test of JAX's does too."""
    is_default = defined_by(type(kind), "__instancecheck__") is vars(type)["__instancecheck__"]
    return is_default or type(kind).__module__.startswith("jaxlib.")


@lru_cache(maxsize=4096)
def _rule_by_name(dotted: str) -> Rule | None:
    rule: Rule | None = look_up(INSTANCES, dotted)
    return rule


@lru_cache(maxsize=4096)
def settings_for(dotted: str) -> Callable[[], object] | None:
    """The function that reads the settings on which a trusted function's results depend."""
    find = look_up(SETTINGS, dotted)
    return find() if find else None


def rule_for(kind: type) -> Rule | None:
    """How an instance is compared, if its class or one of the bases is listed."""
    if kind is object:
        return IDENTITY
    for base in kind.__mro__[:-1]:
        if rule := _rule_by_name(name_of_class(base)):
            return rule
        if native_base(base) is base:
            break
    return None
