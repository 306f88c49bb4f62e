"""`share`, with real other processes, on both backends."""

import gc
import os
import pickle
import signal
import time
from collections import OrderedDict, namedtuple
from unittest import mock

import numpy as np
import pytest

import allocator
from allocator.integrations.sharing import wire
from allocator.integrations.sharing.owner import server
from tests.rigs import CudaRig, MiB, cache_of

pytest.importorskip("cupy")

from tests.readers import SPAWN, Reader

N = MiB // 2  # elements, which make 4 MiB


@pytest.fixture
def spawn(rig):
    made = []
    yield lambda: made.append(Reader(rig)) or made[-1]
    for each in made:
        each.kill()


@pytest.fixture
def reader(spawn):
    return spawn()


@pytest.fixture
def pool(rig, xp):
    return rig.pools[0]


def full(xp, value, count=N):
    return xp.asarray(np.full(count, float(value)))


def is_freed(rig, pool):
    return rig.eventually(lambda: pool.stats().allocated_bytes == 0)


def may_move_again(rig, pool):
    return rig.eventually(lambda: not any(page.shares for page in cache_of(pool).ranges.pages))


VIEWS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[::-1, 5::7],
    lambda a: a[1000:, 3],
    lambda a: a[7, 7, ...],
    lambda a: a.view("i2")[-1],
]


def test_a_reader_sees_each_view_as_it_is(xp, pool, reader):
    neighbours = [full(xp, 9, count) for count in (3, N, 100)]
    data = np.arange(1024 * 1024.0).reshape(1024, 1024)
    views = [view(xp.asarray(data)) for view in VIEWS]
    layouts = reader.open(*map(allocator.share, views))
    assert layouts == [(each.shape, each.dtype, each.strides) for each in views]
    for view, found in zip(VIEWS, reader.read(), strict=True):
        np.testing.assert_array_equal(found, view(data))
    reader.fill(-1)
    assert all((xp.asnumpy(each) == -1).all() for each in views)
    assert all((xp.asnumpy(each) == 9).all() for each in neighbours)


Pair = namedtuple("Pair", "first second")


def test_a_structure_opens_as_it_was_shared(xp, reader):
    def structure(make):
        a, b = make(np.arange(N)), make(np.ones((3, 5), "f"))
        nested = OrderedDict(z=Pair(a[::-3], b.T), a=[a[:1], (b[1, 1, ...],)], empty={})
        return {"tied": a, 7: a, "nested": nested}

    handle = allocator.share(structure(xp.asarray))
    found = reader.read_structure(handle)
    np.testing.assert_equal(found, structure(np.asarray))
    assert repr(found) == repr(structure(np.asarray))
    assert handle.open()["nested"]["z"].second.shape == (5, 3)
    x = full(xp, 1)
    assert [each.size for each in allocator.share([x[:0], x]).open()] == [0, N]
    assert repr(handle) == "<SharedArray of a dict of length 3>"
    assert [reader.read_structure(allocator.share(each)) for each in ([], (), {})] == [[], (), {}]


@pytest.mark.parametrize("together", [True, False])
def test_each_chunk_or_page_is_mapped_once(xp, pool, reader, together):
    arrays = [full(xp, value, 40_000) for value in range(30)]
    device = cache_of(pool).device
    with mock.patch.object(device, "wait", wraps=device.wait) as wait:
        handles = [allocator.share(arrays)] if together else [*map(allocator.share, arrays)]
    assert wait.call_count == len(handles)
    with mock.patch.object(wire, "send", wraps=wire.send) as send:
        reader.open(*handles)
    exports = [each for call in send.call_args_list for each in call.args[1].get("exports", ())]
    assert sum(size for size, *_ in exports) <= pool.total_bytes()
    assert reader.extremes() == [(value, value) for value in range(30)]


def test_a_page_stays_mapped_for_its_other_arrays_and_is_never_out_of_date(rig, xp, pool, reader):
    with allocator.tagged("a"):
        first, second, far = full(xp, 1, 100), full(xp, 2, 100), full(xp, 3, MiB // 8)
        others = [full(xp, 4, MiB // 8) for _ in range(3)]
    reader.open(*map(allocator.share, (first, second, others[-1])))
    reader.drop_first(1)
    assert reader.extremes() == [(2, 2), (4, 4)]
    reader.drop_first(1)
    assert rig.eventually(lambda: pool.offload("a") or pool.stats().host_bytes)
    rig.fill(first.data.ptr, first.nbytes, 0)  # Other memory now lies at its address.
    reader.open(allocator.share([first, far]))
    assert reader.extremes() == [(4, 4), (0, 0), (3, 3)]


def test_a_bad_item_is_named_and_nothing_is_left_shared(xp, pool):
    with allocator.tagged("a"):
        good = full(xp, 1)
    with allocator.tagged("b"):
        discarded = full(xp, 1)
    pool.offload("b", discard=True)
    for bad, kind in ((np.ones(3), TypeError), (None, TypeError), (discarded, RuntimeError)):
        with pytest.raises(kind, match=r"the item \['layers'\]\[1\]") as _error:
            allocator.share({"good": good, "layers": [good, bad]})
        assert not any(page.shares for page in cache_of(pool).ranges.pages)
    pool.restore()


def test_a_reader_sees_work_that_was_queued_on_any_stream(rig, xp, reader):
    x = full(xp, 1)
    reader.open(allocator.share(full(xp, 0)))
    reader.drop()
    xp.add(x, x, out=x)
    rig.synchronize()
    with rig.new_stream():
        rig.stall(1000)
        xp.add(x, x, out=x)
    reader.open(allocator.share(x))
    assert reader.extremes() == [(4, 4)]


@pytest.mark.parametrize("end", ["drop", "exit", "kill"])
def test_the_memory_lasts_until_the_last_reader_lets_go(rig, xp, pool, spawn, end):
    readers, handle = [spawn(), spawn()], allocator.share(full(xp, 3))
    for each in readers:
        each.open(pickle.dumps(handle))
    del handle
    for each in readers:
        time.sleep(0.05)
        pool.trim()
        bystanders = rig.bystanders(pool, 8 * N)
        rig.synchronize()
        assert each.extremes() == [(3, 3)]
        del bystanders
        assert pool.stats().allocated_bytes == 8 * N
        getattr(each, end)()
    assert is_freed(rig, pool)
    pool.trim()
    assert pool.total_bytes() == 0


def test_a_handle_keeps_the_memory_and_a_plain_pickle_does_not(rig, xp, pool, reader):
    handle = allocator.share(full(xp, 3))
    pickled = pickle.dumps(handle)
    reader.receive(pickled)
    del handle
    assert pool.stats().allocated_bytes == 8 * N
    reader.open()
    assert reader.extremes() == [(3, 3)]
    reader.drop()
    assert is_freed(rig, pool)
    for opening in (reader.open, lambda data: pickle.loads(data).open()):
        with pytest.raises(RuntimeError, match="has been let go"):
            opening(pickled)


def test_multiprocessing_keeps_the_memory_while_a_handle_is_on_its_way(rig, xp, pool, spawn):
    first, second = spawn(), spawn()
    os.kill(first.process.pid, signal.SIGSTOP)
    first.post("receive", allocator.share(full(xp, 3)))
    gc.collect()
    bystanders = rig.bystanders(pool, 8 * N)
    os.kill(first.process.pid, signal.SIGCONT)
    first.result()
    second.open(first.forward())
    first.exit()
    assert second.extremes() == [(3, 3)]
    del bystanders
    second.drop()
    assert is_freed(rig, pool)


def test_closing_gives_up_what_nobody_has_received(xp, pool):
    handle, (sending, _receiving) = allocator.share(full(xp, 3)), SPAWN.Pipe()
    sending.send(handle)
    opened = handle.open()
    handle.close()
    handle.close()
    assert (xp.asnumpy(opened) == 3).all()
    del opened
    assert pool.stats().allocated_bytes == 0
    for use in (handle.open, lambda: pickle.dumps(handle)):
        with pytest.raises(ValueError, match="has been closed"):
            use()


def test_the_owner_opens_its_own_array(xp):
    x = full(xp, 3)[::-2]
    again = pickle.loads(pickle.dumps(handle := allocator.share(x))).open()
    assert (again.data.ptr, again.shape, again.strides) == (x.data.ptr, x.shape, x.strides)
    assert handle._description.key not in repr(handle)
    assert pickle.loads(pickle.dumps(allocator.share(x[:0]))).open().shape == (0,)


def test_an_open_array_outlives_its_owner(growth, spawn):
    owner, reader = spawn(), spawn()
    handle = owner.share(growth, 5.0)
    reader.open(handle)
    owner.kill()
    assert reader.extremes() == [(5, 5)]
    reader.drop()
    with pytest.raises(RuntimeError, match="has ended"):
        handle.open()


def test_many_arrays_and_many_pages_take_few_descriptors(rig, cp, reader):
    pool = rig.current_pool(page_size="2MiB")
    large = cp.ndarray(3 * wire.MOST_FILES * 2 * MiB, "B")
    rig.fill(large.data.ptr, large.size, 5)
    small = [cp.ndarray(100, "B") for _ in range(300)]
    for each in small:
        rig.fill(each.data.ptr, 100, 6)
    reader.open(allocator.share(small[0]))
    before = len(os.listdir("/proc/self/fd")), reader.files()
    reader.open(*map(allocator.share, [large[::4096], *small[1:]]))
    assert reader.extremes() == [(6, 6), (5, 5), *[(6, 6)] * 299]
    assert len(os.listdir("/proc/self/fd")) < before[0] + 10
    assert reader.files() < before[1] + 10
    del large, small, each
    reader.drop()
    assert is_freed(rig, pool)


@pytest.mark.parametrize("discard", [False, True])
def test_shared_pages_stay_on_the_device(rig, xp, pool, reader, discard):
    with allocator.tagged("a"):
        x, other = full(xp, 1), full(xp, 2, 4 * N)
    reader.open(allocator.share(x))
    assert pool.offload("a", discard=discard) == other.nbytes
    xp.add(x, x, out=x)
    rig.synchronize()
    assert reader.extremes() == [(2, 2)]
    assert pool.stats().allocated_bytes == x.nbytes
    pool.check()
    pool.restore("a")
    reader.fill(5)
    assert (xp.asnumpy(x) == 5).all()
    reader.drop()
    assert may_move_again(rig, pool)
    assert pool.offload("a") == x.nbytes + other.nbytes


def test_shared_pages_stay_on_the_host(rig, xp, pool, reader):
    with allocator.tagged("a"):
        x, other = full(xp, 1), full(xp, 2)
    pool.offload("a")
    reader.open(allocator.share(x))
    assert pool.restore("a") == other.nbytes
    reader.fill(5)
    assert (xp.asnumpy(x) == 5).all()
    assert (pool.stats().host_bytes, pool.stats().allocated_bytes) == (x.nbytes, other.nbytes)
    pool.check()
    reader.drop()
    assert may_move_again(rig, pool)
    assert pool.restore("a") == x.nbytes
    assert (xp.asnumpy(x) == 5).all()
    assert (xp.asnumpy(other) == 2).all()


def test_a_reader_follows_the_replays_of_a_pooled_graph(rig, xp, reader):
    x = full(xp, 1, 4 * N)
    with allocator.capture(allocator.new_pool_id()) as graph:
        y = xp.add(xp.add(x, x), x)
        with pytest.raises(RuntimeError, match="during a capture"):
            allocator.share(y)
    reader.open(allocator.share(y))
    for value in (3, 6):
        graph.launch()
        xp.add(x, x, out=x)
        rig.synchronize()
        assert reader.extremes() == [(value, value)]


def test_what_cannot_be_shared_is_refused(xp, pool):
    with pytest.raises(TypeError, match="CuPy array"):
        allocator.share(np.ones(3))
    with allocator.tagged("a"):
        x = full(xp, 1)
    pool.offload("a", discard=True)
    with pytest.raises(RuntimeError, match="discard=True"):
        allocator.share(x)
    pool.restore()


@pytest.mark.growth("chunks")
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_refused(xp, reader):
    pickled = pickle.dumps(handle := allocator.share(full(xp, 1)))
    reader.become(65534)
    with pytest.raises(PermissionError, match="another user"):
        reader.open(pickled)
    with pytest.raises(ConnectionError):  # The owner checks too, and hangs up.
        reader.ask(server().address, handle._description.key)


@pytest.mark.growth("chunks")
def test_the_server_tells_nothing_without_the_key_and_survives_nonsense(xp, reader):
    handle = allocator.share(full(xp, 1))
    for data in (b'{"key": "0", "pieces": [0], "serial": 1}', b"\xff", b"[]", b"7", b'{"key": []}'):
        with wire.new_socket() as connection:
            connection.connect(f"\0{server().address}")
            connection.send(data)
            assert connection.recv(1000) in (b"", b'{"is_gone": true, "serial": 1}')
    reader.open(handle)
    assert reader.extremes() == [(1, 1)]


@pytest.fixture
def cuda(cp, growth):
    (rig := CudaRig()).current_pool(growth=growth)
    yield rig, (reader := Reader(rig))
    reader.kill()


@pytest.mark.gpu
def test_a_reader_s_queued_kernels_keep_the_memory(cp, cuda):
    rig, reader = cuda
    reader.open(allocator.share(cp.ones(N)))
    reader.sum_late_and_drop()
    time.sleep(0.05)
    bystanders = [cp.zeros(N) for _ in range(4)]
    assert reader.late_sum() == N
    del bystanders
    assert is_freed(rig, rig.pools[0])


@pytest.mark.gpu
@pytest.mark.growth("chunks")
def test_memory_that_is_not_ours(cp, cuda):
    _, reader = cuda
    with cp.cuda.using_allocator(cp.cuda.MemoryPool().malloc):
        reader.open(allocator.share(cp.full(N, 3)[5:]))
    assert reader.extremes() == [(3, 3)]
    with (
        cp.cuda.using_allocator(cp.cuda.malloc_async),
        pytest.raises(ValueError, match="cannot be"),
    ):
        allocator.share(cp.ones(N))
