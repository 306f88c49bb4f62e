"""Work that would escape a graphed function's capture is captured, or refused by its line."""

import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import allocator
from allocator import eager, graphed, scan
from tests.arrays import unwatched
from tests.rigs import CudaRig, run_python

pytestmark = pytest.mark.growth("chunks")


def allocates(rig, xp, other, x, buffer):
    with other:
        y = xp.add(x, 1)  # here
    other.synchronize()
    return y


def writes(rig, xp, other, x, buffer):
    with other:  # here
        xp.add(x, 1, out=buffer)  # here
        other.synchronize()
    return buffer


def never_waits(rig, xp, other, x, buffer):
    with other:  # here
        xp.add(x, 1, out=buffer)  # here
    return buffer


def joins_late(rig, xp, other, x, buffer):
    main = rig.current_stream()
    with other:  # here
        xp.add(x, 1, out=buffer)  # here
        other.wait_event(main.record())
    main.wait_event(other.record())
    return buffer


def swallows_the_error(rig, xp, other, x, buffer):
    with suppress(RuntimeError), other:  # here
        xp.add(x, 1, out=buffer)  # here
        other.synchronize()
    return buffer


def never_joins(rig, xp, other, x, buffer):
    other.wait_event(rig.current_stream().record())  # here
    with other:
        xp.add(x, 1, out=buffer)  # here
    return buffer


def marked_lines(function):
    lines, first = inspect.getsourcelines(function)
    return [first + n for n, line in enumerate(lines) if line.endswith("# here\n")]


@pytest.mark.parametrize("null", [False, True], ids=["another stream", "the null stream"])
@pytest.mark.parametrize(
    "work", [allocates, writes, never_waits, joins_late, swallows_the_error, never_joins]
)
def test_another_stream_is_refused_and_eager_mends_it(rig, xp, work, null):
    if null and work in (joins_late, never_joins):
        pytest.skip("the null stream cannot join a capture")

    def escape(x):
        rig.synchronize() if in_eager else None
        y = work(rig, xp, other, x, buffer)
        rig.synchronize() if in_eager else None
        return xp.add(y, 0)

    other, in_eager = rig.current_stream() if null else rig.new_stream(), False
    x, buffer = xp.asarray([0]), xp.asarray([0])
    fast = graphed(lambda x: xp.multiply(escape(x), 2))
    fast(x)
    rig.synchronize()
    for attempt in (lambda: fast(x), lambda: scan(lambda c, _: (escape(c), None), x, length=3)):
        with pytest.raises(RuntimeError, match=r"cannot be captured.*allocator\.eager") as caught:
            attempt()
        rig.synchronize()
        file, line = re.search(r"(\w+)\.py:(\d+)", str(caught.value)).groups()
        if rig.name == "cuda":  # The simulator's arrays are the tests' own code too.
            assert (file, int(line) in marked_lines(work)) == ("test_escapes", True)
    in_eager, mended = True, graphed(lambda x: xp.multiply(eager(escape)(x), 2))
    assert [xp.asnumpy(mended(xp.asarray([n]))).item() for n in range(5)] == [2, 4, 6, 8, 10]


@pytest.mark.parametrize("joins_inside", [False, True])
def test_a_stream_that_forks_and_joins_is_captured(rig, xp, joins_inside):
    def step(x):
        main = rig.current_stream()
        assert main != side
        fork = main.record()
        if not joins_inside:
            side.wait_event(fork)
        with side:
            if joins_inside:
                rig.current_stream().wait_event(fork)
            y = xp.add(x, 1)
        main.wait_event(side.record())
        return y

    fast, side = graphed(step), rig.new_stream()
    results = [fast(xp.asarray([n])) for n in range(5)]
    assert ([xp.asnumpy(y).item() for y in results], fast.stats().replays) == ([1, 2, 3, 4, 5], 3)


@pytest.mark.parametrize("has_cut", [False, True])
def test_a_replay_keeps_its_place_among_a_side_streams_other_work(rig, xp, has_cut):
    """The caller fills a buffer on the side stream, and relies on that stream's order alone."""

    def step(buffer):
        side.wait_event((main := rig.current_stream()).record())
        with side:
            rig.stall(5)
            y = xp.add(buffer, 0)
        main.wait_event(side.record())
        return eager(xp.add)(y, 0) if has_cut else y

    fast, side, buffer, results = graphed(step), rig.new_stream(), xp.asarray([0]), []
    xp.add(buffer, 0, out=buffer)
    rig.synchronize()
    for n in range(8):
        with side:
            rig.stall(20 * (n % 2))
            xp.add(buffer, 1, out=buffer)
        results.append(fast(buffer))
    assert [xp.asnumpy(y).item() for y in results] == [*range(1, 9)]
    assert fast.stats().replays == 6


def test_an_array_from_a_worker_thread_is_refused(rig, xp):
    def work(x):
        y = xp.add(x, 1)
        rig.current_stream().synchronize()
        return y

    with ThreadPoolExecutor(1) as worker:
        on_worker, x = unwatched(lambda x: worker.submit(work, x).result()), xp.asarray([0])
        fast = graphed(lambda x: xp.multiply(on_worker(x), 2))
        fast(x)
        with pytest.raises(RuntimeError, match=r"another thread.*allocator\.eager"):
            fast(x)


@pytest.mark.gpu
def test_a_stream_that_is_passed_to_a_call(cp, growth):
    def step(x, y):
        y.data.copy_from_device_async(x.data, x.nbytes, other)

    allocator.install(growth=growth)
    other, fast, x = CudaRig().new_stream(), graphed(step), cp.ones(1 << 20)
    fast(x, y := cp.empty_like(x))
    with pytest.raises(RuntimeError, match=rf"py:{step.__code__.co_firstlineno + 1} .*eager"):
        fast(x, y)
    assert (y == 1).all()
    asks = graphed(lambda x: x + hasattr(x, "__cuda_array_interface__"))
    assert [asks(x).max() for _ in range(3)] == [2] * 3


HANDED_OVER = {
    "as_tensor": "cp.asarray(torch.relu(torch.as_tensor(x, device='cuda')))",
    "dlpack": "cp.from_dlpack(torch.relu(torch.from_dlpack(x)))",
    "an older tensor": "(cp.copyto(shared, x), tensor.relu_(), shared)[2]",
    "numba": "(clip[1, 32](x), x)[1]",
    "an older device array": "(cp.copyto(shared, x), clip[1, 32](on_device), shared)[2]",
}
PRELUDE = """\
import warnings, cupy as cp, allocator
warnings.simplefilter("ignore", UserWarning)
allocator.install()
shared = cp.zeros(32)
"""
TORCH = "import torch; tensor = torch.as_tensor(shared, device='cuda')\n"
NUMBA = """\
import numpy as np
vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs it, and NumPy 2.5 has none.
from numba import cuda
warnings.filterwarnings("ignore", ".*Grid size")
on_device = cuda.as_cuda_array(shared, sync=False)
@cuda.jit
def clip(a):
    a[cuda.threadIdx.x] = max(a[cuda.threadIdx.x], 0)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("how", HANDED_OVER)
def test_another_library_is_refused_and_eager_mends_it(how):
    with_numba = "clip" in HANDED_OVER[how]
    pytest.importorskip("numba.cuda" if with_numba else "torch")
    start = PRELUDE + (NUMBA if with_numba else TORCH)
    source = f"""{start}relu = lambda x: {HANDED_OVER[how]}
fast, mended = (allocator.graphed(lambda x, f=f: f(x) * 2) for f in (relu, allocator.eager(relu)))
fast(cp.ones(32))
try:
    fast(cp.ones(32))
except RuntimeError as error:
    print(str(error).split()[0], "allocator.eager" in str(error))
print([int(mended(cp.full(32, n - 1.0))[0]) for n in range(5)])
"""
    line = start.count("\n") + 1
    assert run_python(source) == f"<string>:{line} True\n[0, 0, 2, 4, 6]\n"


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "numba.cuda"])
def test_another_library_on_the_current_stream_is_captured(library):
    pytest.importorskip(library)
    in_torch = """
def work(x, y, stream):
    with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
        torch.clamp(torch.as_tensor(x, device="cuda"), min=0, out=torch.from_dlpack(y))
"""
    in_numba = """
def work(x, y, stream):
    y[...] = x
    clip[1, 32, cuda.external_stream(stream)](cuda.as_cuda_array(y, sync=False))
"""
    source = f"""{PRELUDE}{TORCH + in_torch if library == "torch" else NUMBA + in_numba}
@allocator.graphed
def fast(x):
    work(x, y := cp.empty_like(x), cp.cuda.get_current_stream().ptr)
    return y * 2
with cp.cuda.Stream():
    print([int(fast(cp.full(32, n - 1.0))[0]) for n in range(5)], fast.stats().replays)
"""
    assert run_python(source) == "[0, 0, 2, 4, 6] 3\n"
