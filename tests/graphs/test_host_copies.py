"""`get` and `set` in a capture, which become copy nodes."""

import gc
import threading
import weakref

import numpy as np
import pytest

import allocator

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["CuPy's pinned pool", "ours"])
def pinned(cp, request):
    import cupyx

    allocator.install(**({"pinned": 0} if request.param == "ours" else {}))
    return cupyx.zeros_pinned


def launched(cp, graph):
    graph.launch()
    cp.cuda.get_current_stream().synchronize()


@pytest.mark.parametrize("mode", ["relaxed", "global"])
@pytest.mark.parametrize("made", ["before", "in the capture"])
@pytest.mark.parametrize(
    ("shape", "order"), [((), "C"), ((0,), "C"), ((3, 5), "F"), (1 << 20, "C")]
)
def test_each_launch_reads_and_writes_the_buffers(cp, pinned, mode, made, shape, order):
    source, target = pinned(shape, "f", order), pinned(shape, "f", order)
    x = cp.zeros(shape, "f", order)
    x * 2
    with allocator.capture(allocator.new_pool_id(ordered=True), mode=mode) as graph:
        x = x if made == "before" else cp.empty(shape, "f", order)
        x.set(source)
        assert (x * 2).get(out=target, blocking=False) is target
    for step in (1, 2):
        source[...] = step * np.arange(source.size).reshape(source.shape)
        launched(cp, graph)
        assert (target == 2 * source).all()


def test_views_other_layouts_and_other_streams(cp, pinned):
    buffer, x = pinned((4, 6), "i"), cp.zeros((4, 6), "i")
    side = cp.cuda.Stream(non_blocking=True)
    with allocator.capture() as graph:
        origin = cp.cuda.get_current_stream()
        x[1].set(buffer[0])
        side.wait_event(origin.record())
        x[1, ::-1].get(side, out=buffer[2], blocking=False)
        assert cp.cuda.get_current_stream() is origin
        origin.wait_event(side.record())
        cp.asnumpy(x[:, 5], out=buffer[3, 1:5], blocking=False)
    buffer[0] = range(6)
    launched(cp, graph)
    assert buffer[2:].tolist() == [[5, 4, 3, 2, 1, 0], [0, 0, 5, 0, 0, 0]]


def test_the_graph_holds_its_buffers_for_its_life(cp, pinned):
    source, target, x = pinned(1000), pinned(1000), cp.zeros(1000)
    source[:] = 3
    with allocator.capture() as graph:
        x.set(source)
        x.get(out=target, blocking=False)
    held = weakref.ref(source)
    del source, target
    cp.get_default_pinned_memory_pool().free_all_blocks()
    others = [pinned(1000) for _ in range(4)]
    launched(cp, graph)
    assert (int(x.min()), [each.any() for each in others]) == (3, [False] * 4)
    allocator.teardown()
    gc.collect()
    assert held() is None


REFUSED = {
    "pageable source": (lambda x, _: x.set(np.zeros(4)), "pageable.*empty_pinned.*asarray"),
    "to a new array": (lambda x, _: type(x)(4).set(np.zeros(4)), "pageable"),
    "strided source": (lambda x, pinned: x.set(pinned[::2]), "contiguous"),
    "pageable target": (lambda x, _: x.get(out=np.zeros(4), blocking=False), "pageable.*pinned"),
    "blocking": (lambda x, pinned: x.get(out=pinned[:4]), "cannot wait.*blocking=False"),
    "no target": (lambda x, _: x.get(blocking=False), "out=pinned"),
    "a scalar": (lambda x, _: float(x[0]), "cannot wait"),
    "another shape": (lambda x, pinned: x.set(pinned), "Shape mismatch"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_the_remedy_and_leaves_the_capture_valid(cp, pinned, case):
    x, buffer, (copy, message) = cp.zeros(4), pinned(8), REFUSED[case]
    with allocator.capture() as graph:
        with pytest.raises((RuntimeError, ValueError), match=message):
            copy(x, buffer)
        x += 1
    graph.launch()
    assert x.get().tolist() == [1] * 4


def test_copies_outside_the_capture_are_cupys_own(cp, pinned):
    x, aside, seen = cp.ones(4), cp.cuda.Stream(non_blocking=True), []
    cp.cuda.Device().synchronize()

    def download():
        seen.append(x.get(aside).tolist())

    with allocator.capture():
        download()
        (thread := threading.Thread(target=download)).start()
        thread.join()
    assert seen == [[1] * 4] * 2
    assert not {"get", "set"} & vars(cp.ndarray).keys()
