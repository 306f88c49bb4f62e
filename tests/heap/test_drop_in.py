"""What CuPy and its users expect of a `MemoryPool`."""

import ctypes
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import allocator
from allocator.device.select import why_no_gpu
from allocator.heap._fast_path import CudaLocator, fill_directly
from tests.rigs import MiB, table_of

pytestmark = pytest.mark.filterwarnings('ignore:backend="host" gives CuPy')


@pytest.fixture(params=[True, False], ids=["layouts", "constructors"])
def either_way(request, cp):
    assert fill_directly(request.param) == request.param
    yield
    fill_directly(True)


def test_every_method_of_memory_pool_exists(cp):
    assert {name for name in dir(cp.cuda.MemoryPool) if name[0] != "_"} <= set(
        dir(allocator.Allocator)
    )


def test_malloc_returns_what_cupy_requires(rig, cp, either_way):
    pool = rig.pool()
    pointer = pool.malloc(size=np.uint32(1000))
    assert type(pointer) is cp.cuda.MemoryPointer
    assert isinstance(pointer.mem, cp.cuda.BaseMemory)
    assert (pointer.ptr % 512, pointer.mem.ptr, pointer.mem.size) == (0, pointer.ptr, 1024)
    assert (pointer.device_id, pointer.mem.device_id, pointer.mem.identity) == (0, 0, "Memory")
    view = pointer + 8
    del pointer
    assert pool.used_bytes() == 1024
    del view
    assert pool.used_bytes() == 0


@pytest.mark.growth("chunks")
def test_size_zero_is_a_null_pointer(rig, either_way):
    pool = rig.pool(padding=32)
    pointer = pool.malloc(0)
    assert (pointer.ptr, pointer.mem.size, pointer.device_id, pool.total_bytes()) == (0, 0, 0, 0)


def test_an_early_free_happens_once(rig, either_way):
    pool = rig.pool()
    pointer = pool.malloc(1)
    pointer.mem.free()
    _successor = pool.malloc(1)
    pointer.mem.free()
    del pointer
    assert pool.used_bytes() == 512


def test_the_counters_add_up(rig):
    pool = rig.pool()
    blocks = [pool.malloc(size) for size in (1, 1000, 4 * MiB)]
    assert pool.used_bytes() == 512 + 1024 + 4 * MiB == pool.total_bytes() - pool.free_bytes()
    del blocks
    with pytest.warns(DeprecationWarning, match="free_all_blocks"):
        pool.free_all_free()
    assert (pool.total_bytes(), pool.n_free_blocks()) == (0, 0)


def test_set_limit(rig):
    pool, total = rig.pool(), rig.pool(limit="100%").get_limit()
    for arguments, limit in [
        ({"size": 4096}, 4096),
        ({}, 0),
        ({"fraction": 0.5}, total // 2),
        ({"size": 1.5 * MiB}, 3 * MiB // 2),
        ({"size": "1MiB"}, MiB),
    ]:
        pool.set_limit(**arguments)
        assert pool.get_limit() == limit
    for arguments in ({"size": -1}, {"fraction": 1.1}, {"size": 1, "fraction": 0.1}):
        with pytest.raises(ValueError, match=r"size|fraction"):
            pool.set_limit(**arguments)
    with pytest.raises(TypeError, match="size"):
        pool.set_limit(0.8)
    assert pool.get_limit() == MiB


@pytest.fixture
def hook(cp):
    class Log(cp.cuda.MemoryHook):
        def __init__(self):
            self.calls = []
            for name in ("malloc", "alloc", "free"):
                for method in (f"{name}_preprocess", f"{name}_postprocess"):
                    setattr(self, method, lambda m=method, **k: self.calls.append((m, k)))

    return Log()


def test_hooks_get_the_calls_of_cupys_pool(rig, hook, no_gc):
    pool = rig.pool()
    pool.malloc(4 * MiB)
    with hook:
        pointer = pool.malloc(1000)
        address, identity = pointer.ptr, id(pointer.mem)
        del pointer
    pool.malloc(1)
    block = {"device_id": 0, "mem_size": 1024}
    placed = {**block, "mem_ptr": address, "pmem_id": identity}
    assert hook.calls == [
        ("malloc_preprocess", {**block, "size": 1000}),
        ("alloc_preprocess", {"device_id": 0, "mem_size": 2 * MiB}),
        ("alloc_postprocess", {"device_id": 0, "mem_size": 2 * MiB, "mem_ptr": address}),
        ("malloc_postprocess", {**placed, "size": 1000}),
        ("free_preprocess", placed),
        ("free_postprocess", placed),
    ]


def test_hooks_see_a_failure_and_a_free_during_it(rig, hook, no_gc):
    pool = rig.pool(limit="4MiB")
    with hook, pytest.raises(allocator.OutOfMemoryError):
        _ = [pool.malloc(4 * MiB), pool.malloc(1)]
    (method, arguments), *freed = hook.calls[-3:]
    assert (method, arguments["mem_ptr"], arguments["pmem_id"]) == ("malloc_postprocess", 0, 0)
    assert [method for method, _ in freed] == ["free_preprocess", "free_postprocess"]


def test_a_hook_may_allocate_while_the_pool_grows(rig, hook):
    pool, inner = rig.pool(), []

    def allocate_once(**_):
        hook.alloc_preprocess = lambda **_: None
        inner.append(rig.filled(pool, 3 * MiB, 1))

    hook.alloc_preprocess = allocate_once
    with hook:
        outer = rig.filled(pool, 4 * MiB, 2)
    assert rig.holds(inner[0], 3 * MiB, 1)
    assert rig.holds(outer, 4 * MiB, 2)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("step", ["malloc", "alloc", "free"])
@pytest.mark.parametrize("side", ["pre", "post"])
def test_a_hook_that_raises_leaks_nothing(rig, hook, step, side):
    pool = rig.pool()
    setattr(hook, f"{step}_{side}process", lambda **_: 1 / 0)
    with hook:
        try:
            pool.malloc(1)
        except ZeroDivisionError:
            assert step != "free"
    pool.trim()
    assert pool.total_bytes() == 0


def test_cupys_own_hooks_work(rig, cp):
    from cupy.cuda import memory_hooks

    pool, printed, report = rig.pool(), io.StringIO(), io.StringIO()
    with memory_hooks.DebugPrintHook(printed), memory_hooks.LineProfileHook() as profile:
        pool.malloc(1000)
    profile.print_report(report)
    assert len(printed.getvalue().splitlines()) == 3
    assert report.getvalue().startswith("_root (1.00KB, 2.00MB)")


@pytest.mark.growth("chunks")
def test_using_allocator(rig, cp):
    pool = rig.pool()
    with cp.cuda.using_allocator(pool.malloc):
        pointer = cp.cuda.alloc(100)
    assert pool.used_bytes() == pointer.mem.size == 512


def test_install_and_uninstall(rig, cp):
    before = cp.cuda.get_allocator(), cp.get_default_memory_pool()
    first = allocator.install(backend=rig.name)
    kept = cp.cuda.alloc(100)
    cp.cuda.alloc(8 * MiB)
    second = allocator.install(backend=rig.name, limit="1MiB")
    assert cp.get_default_memory_pool() is cp.cuda.get_allocator().__self__ is second
    assert (first.used_bytes(), first.total_bytes()) == (kept.mem.size, 2 * MiB)
    allocator.uninstall()
    allocator.uninstall()
    assert (cp.cuda.get_allocator(), cp.get_default_memory_pool()) == before


@pytest.mark.growth("chunks")
def test_a_failed_install_changes_nothing(rig, cp):
    before = cp.cuda.get_allocator(), cp.get_default_memory_pool()
    with pytest.raises(ValueError, match="limit"):
        allocator.install(backend=rig.name, limit="lots")
    with cp.cuda.using_allocator(before[0]), pytest.raises(ValueError, match="using_allocator"):
        allocator.install(backend=rig.name)
    assert (cp.cuda.get_allocator(), cp.get_default_memory_pool()) == before


@pytest.mark.skipif(why_no_gpu() is None, reason="needs a machine without a GPU")
def test_without_a_gpu_the_error_offers_the_host_backend(cp):
    with pytest.raises(RuntimeError, match=r'no usable GPU.*backend="host"'):
        allocator.Allocator()


def test_the_compiled_locator_against_a_scripted_driver():
    state = {"device": (0, 1), "context": (0, 0x700), "handle": 0, "capturing": (0, 0)}
    state["asked_for_id"] = 0

    def answer(name, out):
        status, out[0] = state[name]
        return status

    def stream_id(handle, out):
        state["asked_for_id"] += 1
        out[0] = 41
        return 0

    integer, handle, out = ctypes.c_int, ctypes.c_ssize_t, ctypes.POINTER(ctypes.c_int)
    functions = [
        ctypes.PYFUNCTYPE(handle, integer)(lambda device: state["handle"]),
        ctypes.PYFUNCTYPE(integer, out)(lambda out: answer("device", out)),
        ctypes.PYFUNCTYPE(integer, handle, ctypes.POINTER(handle))(
            lambda _, out: answer("context", out)
        ),
        ctypes.PYFUNCTYPE(integer, handle, out)(lambda _, out: answer("capturing", out)),
        ctypes.PYFUNCTYPE(integer, handle, ctypes.POINTER(ctypes.c_uint64))(stream_id),
    ]
    get_stream, get_device, *others = [ctypes.cast(f, ctypes.c_void_p).value for f in functions]
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, handle)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    table = table_of(
        cuCtxGetDevice=get_device,
        **dict(zip(("cuCtxGetId", "cuStreamIsCapturing", "cuStreamGetId"), others, strict=True)),
    )
    locate = CudaLocator(lambda: (7, 7), table)
    assert locate() == (7, 7)
    locate.connect(new_capsule(get_stream, b"intptr_t (int)", 0), None, True)

    _, legacy = locate()
    state["handle"] = 1
    assert locate() == (1, legacy)
    without_capsule, first = CudaLocator(lambda: (7, 7), table), locate.context()
    assert (without_capsule(), without_capsule.context()) == ((7, 7), first)
    state["context"] = (0, 0x900)
    assert (locate(), without_capsule.context()) == ((1, legacy + 0x200), first + 0x200)
    state["context"] = (201, 0)
    assert (locate(), locate.context()) == ((7, 7), 0)
    state["handle"] = 0x5000
    assert locate() == (1, 42)
    state["capturing"] = (0, 1)
    assert (locate(), state["asked_for_id"]) == ((1, None), 1)
    state["device"] = (201, 0)
    assert locate() == (7, 7)
    with pytest.raises(ValueError, match="PyCapsule"):
        locate.connect(new_capsule(get_stream, b"int (void)", 0), None, True)


def test_the_locator_asks_cupy_only_when_the_threads_entry_has_changed():
    def get_stream(device):
        if not hasattr(local, "tls"):
            local.tls = ([0x1000],)  # Like CuPy's object, it refers to the list alone.
        asked.append(device)
        return local.tls[0][device]

    def store(value, out):
        out[0] = value
        return 0

    local, asked, word = threading.local(), [], ctypes.c_ssize_t
    functions = [ctypes.PYFUNCTYPE(word, ctypes.c_int)(get_stream)]
    functions += [
        ctypes.PYFUNCTYPE(ctypes.c_int, word, ctypes.POINTER(kind))(function)
        for kind, function in ((word, store), (ctypes.c_int, lambda *_: 0), (word, store))
    ]
    first, *others = [ctypes.cast(each, ctypes.c_void_p).value for each in functions]
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, word)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    table = table_of(
        **dict(zip(("cuCtxGetId", "cuStreamIsCapturing", "cuStreamGetId"), others, strict=True))
    )
    (locate := CudaLocator(None, table)).connect(new_capsule(first, b"intptr_t (int)", 0), local, 0)
    assert locate() == (0, 0x1001)
    local.tls[0][0] = 0x2000
    assert locate() == (0, 0x2001)
    asked.clear()
    assert (locate(), asked) == ((0, 0x2001), [])
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(locate).result() == (0, 0x1001)
        assert locate() == (0, 0x2001)
    del local.tls
    assert locate() == (0, 0x1001)
