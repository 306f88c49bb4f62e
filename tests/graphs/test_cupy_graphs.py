"""The graph programs that CuPy's users have reported. A failure could fault the context, so each
runs in a process of its own."""

import textwrap

import pytest

from tests.rigs import run_python

pytestmark = pytest.mark.gpu

PRELUDE = """
import sys, warnings
import cupy as cp
import allocator
from cuda.bindings import driver

warnings.simplefilter("error", RuntimeWarning)
if sys.argv[1] == "cupy":
    pool = cp.get_default_memory_pool()
elif sys.argv[1] == "install":
    pool = allocator.install(growth=sys.argv[2])
else:
    pool = allocator.Allocator(growth=sys.argv[2])
    cp.cuda.set_allocator(pool.malloc)
N = 1 << 18
stream = cp.cuda.Stream(non_blocking=True).use()
x = cp.ones(N, "f")

def captured(body, mode=None):
    stream.begin_capture(mode)
    result = body()
    return stream.end_capture(), result

def bystanders(n=N):
    return [cp.full(n, 7, "f") for _ in range(12)]

def values(*arrays):
    print(*sorted({value for array in arrays for value in cp.unique(array).tolist()}))
"""

REPORTED = {
    "temporary": (
        """
        graph, y = captured(lambda: x * 2 + 1)
        others = bystanders()
        graph.launch()
        values(*others); values(y)
        """,
        "7.0\n3.0\n",
    ),
    "rebound": (
        """
        stream.begin_capture()
        x = x + 1
        graph = stream.end_capture()
        others = bystanders()
        graph.launch(); graph.launch()
        values(x)
        """,
        "2.0\n",
    ),
    "dropped input": (
        """
        y = cp.empty_like(x)
        graph, _ = captured(lambda: cp.add(x, x, out=y))
        del x
        others = bystanders()
        graph.launch()
        values(y)
        """,
        "2.0\n",
    ),
}


@pytest.fixture
def run(growth, monkeypatch):
    monkeypatch.setenv("CUPY_ACCELERATORS", "cub")  # A capture cannot use nvmath's FFT plans.
    return lambda source, how="install": run_python(PRELUDE + textwrap.dedent(source), how, growth)


@pytest.mark.parametrize("name", REPORTED)
def test_what_cupys_pool_gets_wrong(run, name):
    source, right = REPORTED[name]
    assert run(source, "install") == run(source, "set_allocator") == right != run(source, "cupy")


@pytest.mark.parametrize("copy", ["instantiate", "clone", "update"])
def test_a_copy_of_a_graph_keeps_its_memory_frozen(run, copy):
    source = f"""
        runtime = cp.cuda.runtime
        other, _ = captured(lambda: x * 5 + 1)
        graph, y = captured(lambda: x * 2 + 1)
        if {copy!r} == "update":
            executable = other.graphExec
            assert not driver.cuGraphExecUpdate(executable, graph.graph)[0]
        elif {copy!r} == "clone":
            clone = int(driver.cuGraphClone(graph.graph)[1])
            executable = runtime.graphInstantiate(clone)
            runtime.graphDestroy(clone)
        else:
            executable = runtime.graphInstantiate(graph.graph)
        frozen = pool.stats().frozen_bytes
        del graph
        pool.trim()
        assert pool.stats().frozen_bytes == frozen > 0
        others = bystanders()
        runtime.graphLaunch(executable, stream.ptr)
        values(*others); values(y)
        if executable != other.graphExec:
            runtime.graphExecDestroy(executable)
        del other
        pool.trim()
        print(pool.stats().frozen_bytes)
    """
    assert run(source).split() == ["7.0", "3.0", "0"]


def test_growth_in_every_mode_then_a_trim(run):
    source = """
        x * 2 + 1, cp.tile(x, 2)
        for mode in range(3):
            graph, y = captured(lambda: cp.tile(x, 8 << mode) * 2 + 1, mode)
            pool.free_all_blocks()
            graph.launch()
            values(y)
    """
    assert run(source) == "3.0\n" * 3


def test_every_kind_of_node_is_scanned(run):
    source = """
        def replay(body):
            _front, source, y = cp.empty(512, "f"), cp.ones(N, "f"), cp.zeros(N, "f")
            body(source, y)
            graph, _ = captured(lambda: body(source, y))
            del source
            y.fill(0)
            others = bystanders()
            graph.launch()
            values(y[:1])

        def child(source, y):
            with cp.cuda.Stream(non_blocking=True) as inner:
                cp.cuda.runtime.streamBeginCapture(inner.ptr)
                cp.add(source, 1, out=y)
                graph = cp.cuda.runtime.streamEndCapture(inner.ptr)
            if stream.is_capturing():
                outer = driver.cuStreamGetCaptureInfo(stream.ptr)[3]
                status, node = driver.cuGraphAddChildGraphNode(outer, None, 0, graph)
                assert not status
                update = driver.cuStreamUpdateCaptureDependencies
                update = getattr(driver, f"{update.__name__}_v2", update)  # its name in CUDA 12
                update(stream.ptr, [node], None, 1, 0)

        def pitched(source, y):
            copy = cp.cuda.runtime.memcpy2DAsync
            copy(y.data.ptr, 64, source[8:].data.ptr, 128, 64, 4, 3, stream.ptr)

        replay(lambda source, y: y.data.copy_from_device_async(source[5:].data, 64))
        replay(pitched)
        replay(lambda source, y: cp.add(source[::-1], 1, out=y))
        replay(lambda source, y: cp.copyto(y, source[:100].sum()))
        replay(lambda source, y: cp.cumsum(source, out=y))
        replay(child)
    """
    assert run(source).split() == ["1.0", "1.0", "2.0", "100.0", "1.0", "2.0"]


def test_a_graph_holds_the_fft_plans_that_it_used(run):
    source = """
        import cupyx.scipy.fft

        cache = cp.fft.config.get_plan_cache()

        def replay(transform, *shapes, plan_for=lambda a: None):
            inputs = [cp.random.random(shape, "f").astype("F") for shape in shapes]
            plans = [plan_for(a) for a in inputs]
            expected = [transform(a, plan) for a, plan in zip(inputs, plans)]
            graph, results = captured(lambda: [transform(a, plans.pop(0)) for a in inputs])
            cache.clear()
            pool.free_all_blocks()
            junk = [cp.cuda.Memory(8 << 20) for _ in range(8)], bystanders(1 << 24)
            for memory in junk[0]:
                cp.cuda.runtime.memsetAsync(memory.ptr, 255, memory.size, stream.ptr)
            graph.launch()
            print(all(bool((a == b).all()) for a, b in zip(results, expected)))

        def within(a, plan):
            with plan:
                return cp.fft.fft(a)

        def evicting(a, _):
            result = cp.fft.fft(a)
            if stream.is_capturing():
                cache.clear()
            return result

        def planned_afresh(a, _):
            cache.clear()
            return cp.fft.fft(a)

        explicit = lambda a: cupyx.scipy.fft.get_fft_plan(a, axes=-1)
        replay(lambda a, _: cp.fft.fft(a), (64, 100_003), (4, 100), (4, 1009))
        replay(lambda a, _: cp.fft.fft2(a), (100, 300))
        replay(within, (4, 1009), plan_for=explicit)
        replay(lambda a, plan: cupyx.scipy.fft.fft(a, plan=plan), (4, 1009), plan_for=explicit)
        replay(evicting, (4, 768))
        replay(planned_afresh, (4, 1 << 22))
        stream.synchronize()
        del x
        pool.trim()
        print(pool.stats().frozen_bytes, pool.used_bytes() < 16 << 20)
    """
    assert run(source).split() == ["True"] * 6 + ["0", "True"]


def test_a_plan_dies_safely_during_a_global_capture(run):
    source = """
        z = cp.ones((8, 1009), "F")
        cp.fft.fft(z), x + 1
        old = [captured(lambda: cp.fft.fft(z))]
        cp.fft.config.get_plan_cache().clear()
        graph, y = captured(lambda: (old.clear(), pool.trim(), x + 1)[2], 0)
        graph.launch()
        values(y)
    """
    assert run(source) == "2.0\n"


def test_memory_that_is_not_ours_gets_one_warning(run):
    source = """
        allocator.install(growth=sys.argv[2])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ours = cp.ones(N, "f")
            captured(lambda: (ours * 2.5).sum())
            print(len(caught))
            captured(lambda: x + 1), captured(lambda: x + 2)
        print(len(caught), "older than install()" in str(caught[0].message))
    """
    assert run(source, "cupy").split() == ["0", "1", "True"]


def test_a_driver_without_parameter_info_freezes_everything(run):
    source = """
        from allocator.device.cuda.driver import address_of
        from allocator.support._driver_table import DriverTable
        older = DriverTable(lambda n, v: 0 if n == "cuFuncGetParamInfo" else address_of(n, v))
        allocator.runtime.runtime_of(pool).backend.captures._walker.__init__(older)
        unrelated = cp.empty(N, "f")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            graphs = [captured(lambda: cp.add(x, 1, out=x))[0] for _ in range(2)]
        del x, unrelated
        print(len(caught), "cuFuncGetParamInfo" in str(caught[0].message))
        print(pool.stats().frozen_bytes // (4 * N))
    """
    assert run(source).split() == ["1", "True", "2"]


def test_keep_protects_an_address_stored_in_device_memory(run):
    source = """
        read = cp.RawKernel('extern "C" __global__ void r(float** t, float* y) { *y = **t; }', "r")
        table, y = cp.array([x.data.ptr], "uint64"), cp.zeros(1, "f")
        read((1,), (1,), (table, y))
        with allocator.capture() as graph:
            read((1,), (1,), (table, y))
            graph.keep(x)
        del x, table
        others = bystanders()
        graph.launch()
        values(y)
    """
    assert run(source) == "1.0\n"


def test_a_capture_leaves_the_current_stream_as_it_was(run):
    source = """
        with allocator.capture():
            pass
        print(cp.cuda.get_current_stream() is stream)
    """
    assert run(source) == "True\n"


def test_copies_and_transforms_work_in_a_shared_pool_and_exit_is_clean(run):
    source = """
        z = cp.ones((64, 10_007), "F")
        step = lambda k: cp.fft.ifft(cp.fft.fft((z * k).copy()) + cp.zeros_like(z)).real.round()
        step(1)  # cuFFT cannot make this plan during a capture.
        pool_id, graphs = allocator.new_pool_id(), []
        for k in (1, 2, 3):
            with allocator.capture(pool_id, stream=stream) as graph:
                graphs.append((graph, step(k)))
        for graph, _ in reversed(graphs):
            graph.launch()
        for _, y in graphs:
            values(y)
        pool.check()
    """
    assert run(source).split() == ["1.0", "2.0", "3.0"]


def test_a_capture_on_a_blocking_stream_is_spared_by_allocations_on_the_null_stream(run):
    source = """
        x + 1
        with allocator.capture(stream=cp.cuda.Stream()) as graph:
            y = x + 1
            with cp.cuda.Stream.null:
                beside = cp.empty(8 * N, "f")
                pool.record_stream(x, cp.cuda.Stream.null)
            pool.trim()
        beside.fill(7)
        graph.launch()
        values(y, beside)
    """
    assert run(source) == "2.0 7.0\n"


def test_a_capture_can_be_a_threads_first_cuda_call(run):
    source = """
        from concurrent.futures import ThreadPoolExecutor

        def first_call():
            stream.begin_capture()
            with stream:
                y = x + 1
            return stream.end_capture(), y

        x + 1
        graph, y = ThreadPoolExecutor().submit(first_call).result()
        graph.launch()
        values(y)
    """
    assert run(source) == "2.0\n"


def test_a_stream_dropped_in_mid_capture_withholds_nothing(run):
    source = """
        warnings.simplefilter("ignore")
        doomed = cp.cuda.Stream(non_blocking=True)
        doomed.begin_capture()
        del doomed, x
        cp.empty(N, "f")
        stats = pool.stats()
        print(stats.pending_bytes)
    """
    assert run(source) == "0\n"


@pytest.mark.parametrize("watch", [True, False])
def test_a_graph_dropped_by_rebinding_spares_a_global_capture(run, watch):
    source = f"""
        allocator.install(growth=sys.argv[2], watch_captures={watch})
        x = cp.ones(N, "f") + 0
        for k in range(3):
            with allocator.capture(mode="global") as graph:
                y = x + k
        graph.launch()
        values(y)
    """
    assert run(source, "cupy") == "3.0\n"
