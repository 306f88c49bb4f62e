"""A CuPy that no longer fits a patch costs one warning, which says what is lost."""

import ctypes
import sys
import threading
import types
from contextlib import ExitStack, nullcontext
from unittest.mock import Mock

import pytest

from allocator.cupy_patches import (
    LIBRARIES,
    Internal,
    default_pool,
    escapes,
    holding_back,
    host_copies,
    host_objects,
    libraries,
    memory_hooks,
    operands,
    peer_copies,
    streams,
    uploads,
)
from allocator.cupy_patches.libraries import cufft, cusparse, handles, routines
from tests.rigs import run_python

MISFITS = {}


def misfit(internal):
    """Register a function that changes CuPy as a new version might, and then relies on it."""
    return lambda function: MISFITS.setdefault(internal, function)


@misfit(Internal.STREAM_METHODS)
def _(cp, monkeypatch):
    class Stream:
        def begin_capture(self):
            return "its own"

    streams.wrap_methods(Stream, dict.fromkeys(["begin_capture", "end_capture"]), {})
    assert Stream().begin_capture() == "its own"


@misfit(Internal.STREAM_LIVES)
def _(cp, monkeypatch):
    monkeypatch.delattr(cp.cuda.Stream.null, "_foreign_stream_ref")
    before = dict(vars(cp.cuda.Stream))
    streams.watch_lives(None, None, None)
    assert vars(cp.cuda.Stream) == before
    assert not streams.keeps_handle(cp.cuda.Stream.null)


@misfit(Internal.LIBRARY_LOADER)
def _(cp, monkeypatch):
    monkeypatch.delattr(sys.modules[LIBRARIES], "__path__")
    routines.when_loaded("future", id)


@misfit(Internal.LIBRARY_ROUTINES)
def _(cp, monkeypatch):
    module = types.SimpleNamespace(__file__=None, sgemm=len)
    routines.Library(module, "cublas", "noSuchPrefix").wrap("sgemm", None, None)
    assert module.sgemm is len


@misfit(Internal.LIBRARY_REFUSALS)
def _(cp, monkeypatch):
    module = types.SimpleNamespace(__name__="cublas", sgemm=lambda: None)
    monkeypatch.setattr(routines, "when_loaded", lambda _, wrap: wrap(module))
    routines.refuse_other_routines({})


@misfit(Internal.TEXTURE_FINALIZERS)
def _(cp, monkeypatch):
    kind = type("TextureObject", (), {"ptr": 0, "__del__": lambda self: None})
    monkeypatch.setattr(host_objects, "WITH_HANDLES", (kind,))
    monkeypatch.setattr(host_objects, "_watch_pinned", id)
    host_objects.install_finalizers()


@misfit(Internal.PINNED_FINALIZERS)
def _(cp, monkeypatch):
    monkeypatch.delattr("cupy.cuda.pinned_memory.PooledPinnedMemory")
    before = dict(vars(cp.cuda.PinnedMemory))
    host_objects.install_finalizers()
    assert vars(cp.cuda.PinnedMemory) == before


@misfit(Internal.PEER_COPIES)
def _(cp, monkeypatch):
    monkeypatch.setattr(peer_copies, "MemoryPointer", object)
    before = dict(vars(cp.ndarray))
    peer_copies._wrap.__wrapped__()
    assert vars(cp.ndarray) == before


@misfit(Internal.SPARSE_PRODUCTS)
def _(cp, monkeypatch):
    kind = type("csr_matrix", (), {"_matmul_dispatch": len})
    cusparse._wrap_products(None, Mock(csr_matrix=kind, csc_matrix=kind, coo_matrix=kind))
    assert kind._matmul_dispatch is len


@misfit(Internal.THREAD_ALLOCATOR)
def _(cp, monkeypatch):
    monkeypatch.delattr(cp.cuda.memory, "_get_thread_local_allocator")
    assert not default_pool.has_temporary_allocator()


@misfit(Internal.UPLOADS)
def _(cp, monkeypatch):
    monkeypatch.setattr(cp.cuda, "MemoryPointer", object)
    assert uploads._patches.__wrapped__() == ()


@misfit(Internal.GRAPH_DEALLOCATOR)
def _(cp, monkeypatch):
    assert not streams.watch_graph_drops(type("Graph", (), {"graphExec": 0}), 0)


@misfit(Internal.FFT_FUNCTIONS)
def _(cp, monkeypatch):
    monkeypatch.delattr("cupy.fft._fft._exec_fftn")
    before = dict(vars(cp.fft._fft))
    cufft.install(None)
    assert vars(cp.fft._fft) == before


@misfit(Internal.FFT_WORK_AREA)
def _(cp, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda.cufft", types.SimpleNamespace(__file__=None))
    assert cufft._set_work_area.__wrapped__() is None


@misfit(Internal.RANDOM_SEED)
def _(cp, monkeypatch):
    monkeypatch.setattr("cupy.random.RandomState", type("RandomState", (), {}))
    escapes.before_each_draw.__wrapped__(None)
    assert not hasattr(cp.random.RandomState, "_rk_seed")


@misfit(Internal.DEFAULT_POOL)
def _(cp, monkeypatch):
    pool = cp.get_default_memory_pool()
    monkeypatch.setattr(cp, "_default_memory_pool", pool)
    monkeypatch.setattr(cp, "get_default_memory_pool", lambda: pool)
    default_pool.set_default_pool(object())


@misfit(Internal.PINNED_POOL)
def _(cp, monkeypatch):
    pool = cp.get_default_pinned_memory_pool()
    monkeypatch.setattr(cp, "_default_pinned_memory_pool", pool)
    monkeypatch.setattr(cp, "get_default_pinned_memory_pool", lambda: pool)
    monkeypatch.setattr(cp.cuda, "set_pinned_memory_allocator", id)
    monkeypatch.setattr(default_pool, "_upload", None)
    default_pool.set_pinned_pool(cp.cuda.PinnedMemoryPool(), print)


@misfit(Internal.MEMORY_HOOKS)
def _(cp, monkeypatch):
    monkeypatch.delattr("cupy.cuda.memory_hook.get_memory_hooks")
    assert memory_hooks._getter.__wrapped__()() == {}


@misfit(Internal.ARRAY_ARGUMENT)
def _(cp, monkeypatch):
    monkeypatch.setattr("allocator.cupy_patches._ARRAY_FIELDS", "a field that is not there")
    operands._check_header.__wrapped__()


@misfit(Internal.STREAM_CONSTRUCTOR)
def _(cp, monkeypatch):
    class ExternalStream:
        def __init__(self, ptr, device_id):
            self.ptr = ptr

    monkeypatch.setattr("cupy.cuda.ExternalStream", ExternalStream)
    assert streams.external_stream(77, 0).ptr == 77


@misfit(Internal.STREAM_USE)
def _(cp, monkeypatch):
    monkeypatch.delattr(cp.cuda.Stream.__base__, "priority")
    with ExitStack() as patches:
        escapes._watch_streams(patches)
        assert "ptr" not in vars(cp.cuda.Stream.__base__)


@misfit(Internal.CURRENT_STREAM)
def _(cp, monkeypatch):
    changed = types.SimpleNamespace(__pyx_capi__={"get_stream_ptr": ctypes.c_void_p()})
    monkeypatch.setitem(sys.modules, "cupy_backends.cuda.stream", changed)
    assert streams.current_stream_function() is None


@misfit(Internal.STREAM_STORAGE)
def _(cp, monkeypatch):
    stream = types.SimpleNamespace(ptr=7, use=lambda: stream)
    local = threading.local()
    local.tls = type("State", (), {"__module__": "cupy_backends.cuda.stream"})()
    monkeypatch.setattr("cupy.cuda.get_current_stream", lambda: stream)
    monkeypatch.setattr("cupy.cuda.Stream", types.SimpleNamespace(null=stream, ptds=stream))
    assert streams.stream_storage.__wrapped__() is None


@misfit(Internal.HOST_FUNCTIONS)
def _(cp, monkeypatch):
    monkeypatch.delattr(cp.cuda.Stream.null, "_graph_host_funcargs")
    assert streams.take_host_functions(types.SimpleNamespace()) is None


@misfit(Internal.AFFINE_OFFSET)
def _(cp, monkeypatch):
    uploads._keep_offsets_on_device(types.ModuleType("_util"))


@misfit(Internal.ARRAY_EXPORTS)
def _(cp, monkeypatch):
    monkeypatch.setattr(cp, "ndarray", type("ndarray", (), {}))
    with ExitStack() as patches:
        escapes._watch_other_libraries(patches, id)


@misfit(Internal.NUMBA_LAUNCHES)
def _(cp, monkeypatch):
    changed = types.SimpleNamespace(_LaunchConfiguration=type("Launch", (), {}))
    monkeypatch.setitem(sys.modules, "numba.cuda.dispatcher", changed)
    with ExitStack() as patches:
        escapes._watch_other_libraries(patches, id)


@misfit(Internal.HOST_COPIES)
def _(cp, monkeypatch):
    monkeypatch.setattr(cp.cuda, "MemoryPointer", object)
    assert host_copies._patches.__wrapped__() == ()


@misfit(Internal.DOWNLOADS)
def _(cp, monkeypatch):
    monkeypatch.setattr(cp, "ndarray", type("ndarray", (), {}))
    with escapes.watching_downloads(id):
        assert not hasattr(cp.ndarray, "get")


@misfit(Internal.DEVICE_WAITS)
def _(cp, monkeypatch):
    monkeypatch.setattr(cp.cuda, "Device", type("Device", (), {}))
    others = Internal.DEVICE_WAITS.value.replaces.keys() - {"cupy.cuda:Device"}
    monkeypatch.setattr(holding_back, "_patched", others)
    holding_back.hold_back_waits(id)


@misfit(Internal.SCALAR_OPERANDS)
def _(cp, monkeypatch):
    monkeypatch.setattr(cp, "full", len)
    with operands.accepting(operands.Operands()):
        assert cp.full is len


@misfit(Internal.IN_PLACE_METHODS)
def _(cp, monkeypatch):
    monkeypatch.setattr(cp, "ndarray", type("ndarray", (), {}))
    monkeypatch.setattr(operands, "accepting", nullcontext)
    with operands.standing_for_numpy([]):
        pass


@misfit(Internal.KERNEL_TYPES)
def _(cp, monkeypatch):
    monkeypatch.setattr(cp, "ElementwiseKernel", object)
    with pytest.raises(AttributeError):
        operands.dtypes_for(types.SimpleNamespace(nin=0, in_params=()), (), {})


@misfit(Internal.PURE_FUNCTIONS)
def _(cp, monkeypatch):
    monkeypatch.setattr(cp.linalg, "svd", len)
    with libraries.cutting(id):
        assert cp.linalg.svd is len


@misfit(Internal.HANDLE_CONSTRUCTORS)
def _(cp, monkeypatch):
    module = types.SimpleNamespace(create=len, createGenerator=len)  # cuSOLVER has one more.
    monkeypatch.setattr(handles, "when_loaded", lambda _, wrap: wrap(module))
    handles._wrap_each(Internal.HANDLE_CONSTRUCTORS, lambda create: create)


@misfit(Internal.HANDLE_DESTRUCTORS)
def _(cp, monkeypatch):
    module = types.SimpleNamespace(destroy=len)
    monkeypatch.setattr(handles, "when_loaded", lambda _, wrap: wrap(module))
    handles._wrap_each(Internal.HANDLE_DESTRUCTORS, lambda destroy: destroy)


@misfit(Internal.FFT_PLANS)
def _(cp, monkeypatch):
    kind = type("Plan", (), {"work_area": None, "fft": None})
    cufft._Plans(None).watch(kind())
    assert kind.fft is None


@misfit(Internal.FFT_PLANNING)
def _(cp, monkeypatch):
    monkeypatch.delattr("cupyx.scipy.fft.get_fft_plan")
    monkeypatch.setattr(cufft, "held_back", lambda function: function)
    cufft.hold_back_planning.__wrapped__()


@pytest.mark.parametrize("internal", [x for x in Internal if x is not Internal.MEMORY_LAYOUT])
def test_a_misfit_says_what_is_lost(cp, monkeypatch, internal):
    monkeypatch.setattr(Internal, "fits_once", Internal.fits)
    with pytest.warns((RuntimeWarning, UserWarning)) as caught:
        MISFITS[internal](cp, monkeypatch)
    (warning,) = caught
    assert all(part in str(warning.message) for part in (internal.value.what, internal.value.loss))


def test_memory_objects_with_another_layout_are_made_by_their_constructors(cp):
    output = run_python("""
        import warnings, cupy
        class Larger(cupy.cuda.MemoryPointer):
            __slots__ = ("more",)
            def __init__(self, memory, offset):
                super().__init__(memory, offset)
                self.more = "constructed"
        cupy.cuda.MemoryPointer = cupy.cuda.memory.MemoryPointer = Larger
        with warnings.catch_warnings(record=True) as caught:
            from allocator import Allocator
        pointer = Allocator(backend="host").malloc(1000)
        print(*(each.message for each in caught), pointer.more, pointer.mem.size, sep="\\n")
    """)
    message, *rest = output.splitlines()
    row = Internal.MEMORY_LAYOUT.value
    assert row.what in message
    assert row.loss in message
    assert rest == ["constructed", "1024"]
