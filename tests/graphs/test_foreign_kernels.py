"""Kernels and nodes that CuPy itself would not make."""

import ctypes
import gc
import struct
import weakref

import numpy as np
import pytest

import allocator
from tests.rigs import CudaRig, MiB

pytestmark = pytest.mark.gpu

N = MiB // 4


@pytest.fixture
def cuda(cp, growth):
    (rig := CudaRig()).growth = growth
    rig.current_pool()
    yield rig
    allocator.teardown()
    rig.pools[0].check()


def copier(cp, fields, layout, source="s.in[i]", *, takes_array=False):
    """A kernel that takes a struct, and copies from its `in` to its `out`.

    With `takes_array` it has an argument like a CArray, as CuPy's generated kernels do.
    """
    code = f"""
    struct __attribute__((packed)) S {{ {fields} }};
    struct CArray {{ long long data, size, shape, stride; }};
    extern "C" __global__ void k(S s, CArray) {{
        int i = blockIdx.x * 256 + threadIdx.x;
        s.out[i] = {source};
    }}"""
    kernel = cp.RawKernel(code, "k")
    kernel.compile()

    def launch(*values):
        words = [each.data.ptr if isinstance(each, cp.ndarray) else each for each in values]
        packed = struct.pack(f"<{layout}", *words)
        array = struct.pack("4q", 0, *[takes_array] * 3)
        kernel((N // 256,), (256,), tuple(np.frombuffer(b, f"V{len(b)}") for b in (packed, array)))

    return launch


STRUCTS = {
    "int first": ("int n; float* in; float* out;", "iQQ", lambda x, out: (7, x, out)),
    "char first": ("char n; float* in; float* out;", "bQQ", lambda x, out: (7, x, out)),
    "short between": ("float* out; short n; float* in;", "QhQ", lambda x, out: (out, 7, x)),
    "like an array": (
        "float* out; long long rows, cols; float* in;",
        "QqqQ",
        lambda x, out: (out, 512, 512, x),
    ),
    "like an indexer": (
        "long long size, rows, cols; float* in; float* out;",
        "qqqQQ",
        lambda x, out: (N, 512, 512, x, out),
    ),
}


def test_a_stale_address_in_an_indexer_gets_no_warning(cp, cuda):
    """CuPy leaves the second half of an indexer uninitialised."""
    fields = "long long size, rows, cols; float* stale; float* out;"
    launch = copier(cp, fields, "qqqQQ", "1", takes_array=True)
    foreign, out = cp.cuda.Memory(MiB), cp.zeros(N, "f")
    with allocator.capture():
        launch(N, 512, 512, foreign.ptr, out)
    with pytest.warns(RuntimeWarning, match="did not hand out"), allocator.capture():
        launch(N + 1, 512, 512, foreign.ptr, out)


@pytest.mark.parametrize("name", STRUCTS)
def test_an_array_in_a_struct_is_frozen_and_can_be_rebound(cp, cuda, name):
    fields, layout, arguments = STRUCTS[name]
    launch, x, out = copier(cp, fields, layout), cp.full(N, 1, "f"), cp.zeros(N, "f")
    with allocator.capture() as graph:
        launch(*arguments(x, out))
    with allocator.capture() as rebound:
        launch(*arguments(x, out))
    rebound.rebind(x, cp.full(N, 2, "f"))
    rebound.rebind(out, other := cp.zeros(N, "f"))
    del x
    _bystanders = cuda.bystanders(cuda.pools[0], MiB)
    graph.launch()
    rebound.launch()
    assert ((out == 1).all(), (other == 2).all()) == (True, True)


@pytest.mark.parametrize("sizes", [(N, 512, 512), (0, 0, 7)], ids=["sizes", "zeros"])
def test_an_ordered_pool_sees_a_reader_whose_struct_looks_like_an_indexer(cp, cuda, sizes):
    """PyTorch's reductions have such a struct, which often begins with zeros."""
    launch = copier(cp, *STRUCTS["like an indexer"][:2], takes_array=not sizes[0])
    pool_id, out = allocator.new_pool_id(ordered=True), cp.zeros(N, "f")
    with allocator.capture(pool_id) as make:
        hidden = cp.full(4 * N, 1, "f")
    with allocator.capture(pool_id) as read:
        launch(*sizes, hidden, out)
    del hidden
    with allocator.capture(pool_id) as other:
        cp.full(4 * N, 2, "f")
    make.launch(), other.launch(), read.launch()
    assert (out == 1).all()


def test_a_pointer_past_the_end_moves_with_its_array(cp, cuda):
    launch = copier(cp, "float *out, *in, *end;", "QQQ", "s.end - s.in")
    out, x = cp.zeros(N, "f"), cp.zeros(1000, "f")
    with allocator.capture() as graph:
        launch(out, x, x.data.ptr + x.nbytes)
    graph.rebind(x, cp.zeros(1000, "f"))
    graph.launch()
    assert (out == 1000).all()


def test_small_integers_side_by_side_are_not_an_address(cp, cuda):
    launch = copier(cp, "float *out, *in; int a, b;", "QQii", "s.in[i] + s.b")
    x, out = cp.zeros(256 * MiB, "f"), cp.zeros(N, "f")
    with allocator.capture() as graph:
        launch(out, x, 0x10000000, 3)
    graph.rebind(x, cp.zeros(256 * MiB, "f"))
    graph.launch()
    assert (x.data.ptr >> 44 > 0, (out == 3).all()) == (True, True)


def texture_over(cp, x, kind):
    """A texture object, and an expression that reads it from the field `t`."""
    runtime, texture = cp.cuda.runtime, cp.cuda.texture
    channel = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
    if kind == "linear":
        how, fetch = {"sizeInBytes": x.nbytes}, "tex1Dfetch<float>(s.t, i)"
    else:
        how, fetch = {"width": 512, "height": 512, "pitchInBytes": 2048}, "tex2D<float>(s.t, 1, 1)"
    kinds = {"linear": runtime.cudaResourceTypeLinear, "pitched": runtime.cudaResourceTypePitch2D}
    reader = texture.TextureObject(
        texture.ResourceDescriptor(kinds[kind], arr=x, chDesc=channel, **how),
        texture.TextureDescriptor((runtime.cudaAddressModeClamp,) * 2, 0, 0),
    )
    return reader, fetch


@pytest.mark.parametrize("kind", ["linear", "pitched"])
def test_an_array_that_a_texture_also_reads_is_not_rebound(cp, cuda, kind):
    x, y, out = (cp.full(N, value, "f") for value in (1, 10, 0))
    reader, fetch = texture_over(cp, x, kind)
    fields = "float *out, *in, *y; cudaTextureObject_t t;"
    launch = copier(cp, fields, "QQQQ", f"s.in[i] + s.y[i] + {fetch}")
    with allocator.capture() as graph:
        launch(out, x, y, reader.ptr)
    with pytest.raises(ValueError, match="through a texture object"):
        graph.rebind(x, cp.zeros(N, "f"))
    graph.rebind(y, cp.full(N, 20, "f"))
    graph.launch()
    assert (out == 22).all()


@pytest.mark.parametrize(
    ("fields", "layout", "between"), [("short n;", "h", [7]), ("long long m, n;", "qq", [N, N])]
)
def test_a_texture_is_found_anywhere_in_a_struct(cp, cuda, fields, layout, between):
    x, out = cp.ones(N, "f"), cp.zeros(N, "f")
    reader, fetch = texture_over(cp, x, "linear")
    launch = copier(cp, f"float* out; {fields} cudaTextureObject_t t;", f"Q{layout}Q", fetch)
    with allocator.capture() as graph:
        launch(out, *between, reader.ptr)
        out.data.copy_from_device_async(x.data, 4)
    with pytest.raises(ValueError, match="through a texture object"):
        graph.rebind(x, cp.zeros(N, "f"))


def launch_dependently(cp, kernel, address):
    from cuda.bindings import driver

    attribute, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX = config.gridDimY = config.gridDimZ = 1
    config.blockDimX = config.blockDimY = config.blockDimZ = 1
    config.hStream, config.attrs, config.numAttrs = cp.cuda.get_current_stream().ptr, [attribute], 1
    arguments = (address,), (ctypes.c_void_p,)
    assert not driver.cuLaunchKernelEx(config, kernel.kernel.ptr, arguments, 0)[0]


def test_a_programmatic_dependent_launch_costs_a_forked_capture_no_memory(cp, cuda):
    if int(cp.cuda.Device().compute_capability) < 90:
        pytest.skip("needs Hopper or later")
    code = (
        'extern "C" __global__ void k(char* p) { asm volatile("griddepcontrol.wait;"); *p += 0; }'
    )
    kernel, pool, size, sizes = cp.RawKernel(code, "k"), cuda.pools[0], 16 * MiB, []
    source, side = cuda.filled(pool, size, 1), cuda.new_stream()
    kernel.compile()
    for dependent in (False, True):
        with allocator.capture() as graph:
            main = cuda.current_stream()
            side.wait_event(main.record())
            with side:
                cuda.stall(1)
            y = cuda.plus(pool, source, size, 0)
            if dependent:
                launch_dependently(cp, kernel, y.ptr)
            for _ in range(39):
                y = cuda.plus(pool, y, size, 1)
            main.wait_event(side.record())
        graph.launch()
        assert cuda.holds(y, size, 40)
        sizes.append(graph.private_bytes)
    assert sizes == [2 * size] * 2


@pytest.mark.parametrize("kind", ["capture", "begin_capture", "graphed"])
def test_host_functions_outlast_their_graph(cp, cuda, kind):
    class Callback:
        def __call__(self, argument):
            calls.append(argument[0])

    @allocator.pure
    def work():
        cuda.stall(50)
        cuda.current_stream().launch_host_func(callback := Callback(), ["called"])
        alive.append(weakref.ref(callback))

    calls, alive = [], []
    if kind == "capture":
        with allocator.capture() as graph:
            work()
        launch = graph.launch
    elif kind == "begin_capture":
        launch = (graph := cuda.captured(work)[0]).launch
    else:
        launch = graph = allocator.graphed(work)
        launch(), launch()
    cuda.synchronize()
    calls.clear()
    for _ in range(5):
        launch()
    del graph, launch
    gc.collect()
    assert alive[-1]() is not None or len(calls) == 5
    cuda.synchronize()
    cuda.pools[0].trim()
    assert (calls, alive[-1]()) == (["called"] * 5, None)
