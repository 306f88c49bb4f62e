"""A graph holds the pinned memory, textures, surfaces and CUDA arrays that it uses."""

import gc
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import allocator
from tests.rigs import MiB

SIZE = MiB
gpu = pytest.mark.gpu


def view(pinned):
    return np.frombuffer(pinned, "B", SIZE)


@pytest.fixture
def pool(rig, cp):
    """The device's. CuPy's pinned pool is ours too."""
    pool = allocator.install(backend=rig.backend, growth=rig.growth, pinned=8 * SIZE)
    rig.pools.append(pool)
    return pool


def copy(rig, target, source):
    if rig.name == "host":
        return rig.add(target, source, SIZE, 0)
    runtime = rig.cp.cuda.runtime
    return runtime.memcpyAsync(
        target, source, SIZE, runtime.memcpyDefault, rig.current_stream().ptr
    )


def bystanders(cp, count=4):
    blocks = [cp.cuda.alloc_pinned_memory(SIZE) for _ in range(count)]
    for block in blocks:
        view(block)[:] = 7
    return blocks


def round_trip(rig, cp, pool, how, dropped):
    """A graph that copies pinned 3s to the device and on to other pinned memory, and its output."""
    pinned, middle = [cp.cuda.alloc_pinned_memory(SIZE) for _ in range(2)], pool.malloc(SIZE)
    view(pinned[0])[:] = 3

    def body():
        copy(rig, middle.ptr, pinned[0].ptr)
        copy(rig, pinned[1].ptr, middle.ptr)
        if dropped == "in the capture":
            pinned.clear()
        elif dropped == "by another thread":
            (thread := threading.Thread(target=pinned.clear)).start()
            thread.join()

    if how == "begin_capture":
        return rig.captured(body)[0], middle
    with allocator.capture(allocator.new_pool_id() if how == "pooled" else None) as graph:
        body()
    return graph, middle


WAYS = pytest.mark.parametrize("how", ["capture", "pooled", "begin_capture"])
MOMENTS = pytest.mark.parametrize("dropped", ["afterwards", "in the capture", "by another thread"])


@WAYS
@MOMENTS
@pytest.mark.growth("chunks")
def test_a_pinned_array_is_frozen_until_its_graph_is_gone(rig, cp, pool, how, dropped):
    graph, middle = round_trip(rig, cp, pool, how, dropped)
    pinned_pool, others = cp.get_default_pinned_memory_pool(), bystanders(cp)
    pinned_pool.trim()
    stats = pinned_pool.stats()
    assert (stats.frozen_bytes, stats.allocated_bytes) == (2 * SIZE, 4 * SIZE)
    graph.launch()
    assert rig.holds(middle, SIZE, 3)
    assert all((view(each) == 7).all() for each in others)
    del graph
    others += bystanders(cp)  # These need the whole limit.
    assert pinned_pool.stats().frozen_bytes == 0


@gpu
@WAYS
@MOMENTS
def test_so_is_one_from_cupys_own_pool(cp, how, dropped):
    from tests.rigs import CudaRig

    rig, pool, pinned_pool = CudaRig(), allocator.install(), cp.get_default_pinned_memory_pool()
    pinned_pool.free_all_blocks()
    graph, middle = round_trip(rig, cp, pool, how, dropped)
    assert pinned_pool.n_free_blocks() == 0
    pinned_pool.free_all_blocks()
    others = bystanders(cp)
    graph.launch()
    assert rig.holds(middle, SIZE, 3)
    assert all((view(each) == 7).all() for each in others)
    del graph
    pool.trim()
    assert pinned_pool.n_free_blocks() == 2


@pytest.mark.growth("chunks")
def test_a_pinned_array_that_the_graph_does_not_use_is_not_held(rig, cp, pool):
    pinned_pool, older = cp.get_default_pinned_memory_pool(), bystanders(cp, 1)

    def churn():
        for _ in range(40):
            cp.cuda.alloc_pinned_memory(SIZE)

    with allocator.capture() as graph:
        rig.filled(pool, SIZE, 1)
        older.clear()
        (thread := threading.Thread(target=churn)).start()
        thread.join()
        assert pinned_pool.stats().frozen_bytes == SIZE
    assert pinned_pool.used_bytes() == 0
    graph.launch()


@pytest.mark.growth("chunks")
def test_a_graph_that_cannot_be_read_holds_only_older_pinned_arrays(rig, cp, pool):
    older = bystanders(cp, 1)
    with pytest.warns(RuntimeWarning, match="could not be scanned"), allocator.capture() as graph:
        rig.unreadable()
    older.clear()
    bystanders(cp)
    assert cp.get_default_pinned_memory_pool().stats().frozen_bytes == SIZE
    graph.close()


SOURCE = """
struct Both { long long size; cudaTextureObject_t texture; };
extern "C" __global__ void linear(float* out, cudaTextureObject_t from) {
    out[threadIdx.x] = tex1Dfetch<float>(from, threadIdx.x);
}
extern "C" __global__ void in_struct(float* out, Both from) {
    out[threadIdx.x] = tex1Dfetch<float>(from.texture, threadIdx.x);
}
extern "C" __global__ void rows(float* out, cudaTextureObject_t from) {
    out[threadIdx.x] = tex2D<float>(from, threadIdx.x, 0);
}
extern "C" __global__ void surface(float* out, cudaSurfaceObject_t from) {
    out[threadIdx.x] = surf2Dread<float>(from, 4 * threadIdx.x, 0);
}
"""
KINDS = {"linear": "linear", "in_struct": "in_struct", "pitched": "rows", "array": "rows"}
KINDS |= {"surface": "surface"}


def texture_of(cp, kind, x):
    texture, runtime = cp.cuda.texture, cp.cuda.runtime
    channel = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
    if kind in ("array", "surface"):
        array = texture.CUDAarray(channel, 128, 2, flags=runtime.cudaArraySurfaceLoadStore)
        array.copy_from(x)
        memory = texture.ResourceDescriptor(runtime.cudaResourceTypeArray, cuArr=array)
    elif kind == "pitched":
        rows = {"width": 128, "height": 2, "pitchInBytes": 512}
        memory = texture.ResourceDescriptor(
            runtime.cudaResourceTypePitch2D, None, x, channel, **rows
        )
    else:
        memory = texture.ResourceDescriptor(runtime.cudaResourceTypeLinear, None, x, channel, 1024)
    if kind == "surface":
        return texture.SurfaceObject(memory)
    return texture.TextureObject(
        memory, texture.TextureDescriptor([runtime.cudaAddressModeClamp] * 2)
    )


def read(cp, kind, texture):
    if kind == "in_struct":
        texture = np.array([(9, texture.ptr)], "i8, u8")
    cp.RawKernel(SOURCE, KINDS[kind])((1,), (128,), (out := cp.empty(128, "f"), texture))
    return out


@gpu
@pytest.mark.parametrize("dropped", ["afterwards", "in the capture", "in a cycle"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_texture_and_its_memory_last_as_long_as_the_graph(cp, growth, kind, dropped):
    pool, x = allocator.install(growth=growth), cp.full((2, 128), 3, "f")
    box, array = [texture_of(cp, kind, x)], weakref.ref(x)
    read(cp, kind, box[0]).get()
    del x
    with allocator.capture() as graph:
        out = read(cp, kind, box[0])
        if dropped == "in the capture":
            box.clear()
    if dropped == "in a cycle":
        box.append(box)
    del box
    gc.collect()
    pool.trim()
    others = [texture_of(cp, kind, cp.full((2, 128), 7, "f")) for _ in range(8)]
    graph.launch()
    assert out.tolist() == [3] * 128
    del graph, others, out
    pool.trim()
    assert (array(), pool.used_bytes()) == (None, 0)


@gpu
def test_a_texture_that_is_made_later_is_not_held(cp):
    pool, x = allocator.install(), cp.ones((2, 128), "f")
    with allocator.capture() as graph:
        x[:1, 1:3] += 1  # Its arguments have small numbers, like the handles below.
    used = pool.used_bytes()
    for _ in range(20):
        texture_of(cp, "linear", cp.ones((2, 128), "f"))
    assert pool.used_bytes() == used
    graph.launch()


@gpu
def test_a_cuda_array_that_only_copies_use_is_held(cp):
    allocator.install()
    x, y = cp.full((2, 128), 3, "f"), cp.zeros((2, 128), "f")
    array = texture_of(cp, "array", y).ResDesc.cuArr
    with allocator.capture() as graph:
        array.copy_from(x)
        array.copy_to(y)
    del array
    others = [texture_of(cp, "array", cp.full((2, 128), 7, "f")) for _ in range(4)]
    graph.launch()
    assert (y == 3).all()
    assert all((read(cp, "array", each) == 7).all() for each in others)


@gpu
@pytest.mark.filterwarnings("ignore:.*runs eagerly")
@pytest.mark.parametrize("of", ["an argument", "a temporary", "a NumPy array"])
@pytest.mark.parametrize("kind", ["linear", "array", "surface"])
def test_a_graphed_function_makes_a_texture(cp, growth, kind, of):
    def step(x):
        on_host = of == "a NumPy array" and kind != "linear"
        source = np.full((2, 128), 5, "f") if on_host else x if of == "an argument" else x * 2
        return read(cp, kind, texture_of(cp, kind, source)) + x[0]

    allocator.install(growth=growth)
    fast = allocator.graphed(step)
    for n in range(6):
        x = cp.full((2, 128), n, "f")
        assert_array_equal(fast(x).get(), step(x).get())


@gpu
@pytest.mark.parametrize("how", ["graphed", "scan", "capture"])
@pytest.mark.parametrize("shape", [(40, 50), (9, 10, 11)])
def test_an_affine_transform_through_a_texture(cp, shape, how):
    from cupyx.scipy import ndimage

    def step(x):
        return ndimage.affine_transform(x + 1, matrix, order=1, texture_memory=True) * 2

    allocator.install()
    matrix, xs = cp.eye(len(shape) + 1, dtype="f") * 0.9, cp.random.random((6, *shape), "f")
    expected, fast = cp.stack([step(x) for x in xs]), allocator.graphed(step)
    if how == "graphed":
        found = cp.stack([fast(x.copy()) for x in xs])
        assert fast.stats().replays == 4
    elif how == "scan":
        _, found = allocator.scan(lambda carry, x: (carry, step(x)), None, xs)
    else:
        with allocator.capture() as graph:
            found = cp.stack([step(x) for x in xs])
        graph.launch()
    assert_allclose(found.get(), expected.get())


@pytest.mark.growth("chunks")
@pytest.mark.parametrize("kind", ["device pointer", "pinned pointer"])
def test_a_graphed_function_follows_its_variable_to_other_memory(rig, cp, pool, kind):
    def make(value):
        if kind == "device pointer":
            return rig.filled(pool, SIZE, value)
        view(pointer := cp.cuda.alloc_pinned_memory(SIZE))[:] = value
        return pointer

    @allocator.graphed
    def load():
        out = cp.ndarray(SIZE, "B")
        rig.add(out.data.ptr, source.ptr, SIZE, 0)
        return out

    for value in (1, 2):
        source = make(value)
        assert all(rig.holds(load().data, SIZE, value) for _ in range(4))
    assert load.stats().replays >= 4


@pytest.mark.growth("chunks")
def test_pinned_arguments_with_equal_contents_are_each_written(rig, cp, pool):
    @allocator.graphed
    @allocator.pure
    def store(out):
        rig.add(out.ctypes.data, source.ptr, 64, 0)

    source = rig.filled(pool, 64, 5)
    outs = [np.frombuffer(cp.cuda.alloc_pinned_memory(64), "B", 64) for _ in range(5)]
    for out in outs:
        out[:] = 0
    with pytest.warns(RuntimeWarning, match="runs eagerly.*(the pinned array|it changes) out"):
        list(map(store, outs))
    rig.synchronize()
    assert_array_equal(outs, 5)


@gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_graphed_function_follows_its_variable_to_another_texture(cp, kind):
    allocator.install()
    textures = [texture_of(cp, kind, cp.full((2, 128), value, "f")) for value in (1, 2)]
    fast = allocator.graphed(lambda: read(cp, kind, textures[0]))
    for value in (1, 2):
        assert [float(fast()[0]) for _ in range(4)] == [value] * 4
        textures.reverse()
    assert fast.stats().replays >= 4
