"""A CuPy that no longer fits a patch costs one warning, which says what is lost."""

import ctypes
import re
import sys
import threading
import types
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from allocator.cupy_patches import (
    Internal,
    array_argument,
    default_pool,
    graph_drops,
    memory_hooks,
    peer_copies,
    pinned,
    random_state,
    stream_lives,
    stream_use,
    streams,
    uploads,
)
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

    streams.wrap_methods(Stream, dict.fromkeys(["begin_capture", "end_capture"]))
    assert Stream().begin_capture() == "its own"


@misfit(Internal.STREAM_LIVES)
def _(cp, monkeypatch):
    monkeypatch.setattr(stream_lives, "_OWNER", "an_attribute_that_is_not_there")
    before = dict(vars(cp.cuda.Stream))
    assert stream_lives.watch(None, None, None) == []
    assert vars(cp.cuda.Stream) == before
    assert not stream_lives.keeps_handle(cp.cuda.Stream.null)


@misfit(Internal.LIBRARY_LOADER)
def _(cp, monkeypatch):
    from allocator.cupy_patches.libraries import loading

    monkeypatch.setitem(sys.modules, loading._PACKAGE, types.SimpleNamespace(future=1))
    loading.when_loaded("future", id)


@misfit(Internal.LIBRARY_ROUTINES)
def _(cp, monkeypatch):
    from allocator.cupy_patches.libraries.routines import Library

    module = types.SimpleNamespace(__file__=None, sgemm=len)
    Library(module, "cublas", "noSuchPrefix").wrap("sgemm", None, None)
    assert module.sgemm is len


@misfit(Internal.LIBRARY_REFUSALS)
def _(cp, monkeypatch):
    from allocator.cupy_patches.libraries import refusals

    module = types.SimpleNamespace(sgemm=lambda: None)
    monkeypatch.setattr(refusals, "when_any_is_loaded", lambda wrap: wrap("cublas", module))
    refusals.install({})


@misfit(Internal.TEXTURE_FINALIZERS)
def _(cp, monkeypatch):
    from allocator.cupy_patches import finalizers

    kind = type("TextureObject", (), {"ptr": 0, "__del__": lambda self: None})
    monkeypatch.setattr(finalizers, "WITH_HANDLES", (kind,))
    monkeypatch.setattr(finalizers, "_watch_pinned", id)
    finalizers.install()


@misfit(Internal.PINNED_FINALIZERS)
def _(cp, monkeypatch):
    from allocator.cupy_patches import finalizers

    monkeypatch.delattr("cupy.cuda.pinned_memory.PooledPinnedMemory")
    before = dict(vars(cp.cuda.PinnedMemory))
    finalizers.install()
    assert vars(cp.cuda.PinnedMemory) == before


@misfit(Internal.PEER_COPIES)
def _(cp, monkeypatch):
    monkeypatch.setattr(peer_copies, "MemoryPointer", object)
    before = dict(vars(cp.ndarray))
    peer_copies._wrap.__wrapped__()
    assert vars(cp.ndarray) == before


@misfit(Internal.SPARSE_PRODUCTS)
def _(cp, monkeypatch):
    from allocator.cupy_patches.libraries import cusparse

    kind = type("csr_matrix", (), {"_matmul_dispatch": len})
    cusparse._wrap_products(None, Mock(csr_matrix=kind, csc_matrix=kind, coo_matrix=kind))
    assert kind._matmul_dispatch is len


@misfit(Internal.THREAD_ALLOCATOR)
def _(cp, monkeypatch):
    monkeypatch.delattr(cp.cuda.memory, "_get_thread_local_allocator")
    assert not default_pool.has_temporary_allocator()


@misfit(Internal.UPLOADS)
def _(cp, monkeypatch):
    monkeypatch.setattr(uploads, "MemoryPointer", object)
    assert uploads._core.__wrapped__() is None


@misfit(Internal.GRAPH_DEALLOCATOR)
def _(cp, monkeypatch):
    assert not graph_drops.watch(type("Graph", (), {"graphExec": 0}), 0)


@misfit(Internal.FFT_FUNCTIONS)
def _(cp, monkeypatch):
    from allocator.cupy_patches.libraries import cufft

    monkeypatch.delattr("cupy.fft._fft._exec_fftn")
    before = dict(vars(cp.fft._fft))
    cufft.install(None)
    assert vars(cp.fft._fft) == before


@misfit(Internal.FFT_WORK_AREA)
def _(cp, monkeypatch):
    from allocator.cupy_patches.libraries import cufft_plans

    monkeypatch.setitem(sys.modules, "cupy.cuda.cufft", types.SimpleNamespace(__file__=None))
    assert cufft_plans._set_work_area.__wrapped__() is None


@misfit(Internal.RANDOM_SEED)
def _(cp, monkeypatch):
    monkeypatch.setattr("cupy.random.RandomState", type("RandomState", (), {}))
    random_state.before_each_draw.__wrapped__(None)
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
    monkeypatch.setattr(pinned, "_upload", None)
    pinned.set_pinned_pool(cp.cuda.PinnedMemoryPool(), print)


@misfit(Internal.MEMORY_HOOKS)
def _(cp, monkeypatch):
    monkeypatch.delattr("cupy.cuda.memory_hook.get_memory_hooks")
    assert memory_hooks._getter.__wrapped__()() == {}


@misfit(Internal.ARRAY_ARGUMENT)
def _(cp, monkeypatch):
    monkeypatch.setattr(array_argument, "_FIELDS", re.compile("a field that is not there"))
    array_argument._check_header.__wrapped__()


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
        stream_use.watch(patches)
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


@pytest.mark.parametrize("internal", [x for x in Internal if x is not Internal.MEMORY_LAYOUT])
def test_a_misfit_says_what_is_lost(cp, monkeypatch, internal):
    with pytest.warns((RuntimeWarning, UserWarning)) as caught:
        MISFITS[internal](cp, monkeypatch)
    (warning,) = caught
    assert all(part in str(warning.message) for part in internal.value)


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
            import allocator
        pointer = allocator.Allocator(backend="host").malloc(1000)
        print(*(each.message for each in caught), pointer.more, pointer.mem.size, sep="\\n")
    """)
    message, *rest = output.splitlines()
    assert all(part in message for part in Internal.MEMORY_LAYOUT.value)
    assert rest == ["constructed", "1024"]
