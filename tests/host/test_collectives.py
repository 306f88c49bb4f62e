"""A collective may register the physical memory of its buffers, so that memory stays in place."""

import pytest

import allocator
from tests.rigs import MiB, cache_of, run_python

SIZE = 4 * MiB


def collective(rig, address):
    """Queue a kernel that is named as NCCL's are."""
    if rig.name == "host":

        def ncclDevKernel(address):
            pass

        return rig.current_stream().launch(ncclDevKernel, address)
    kernel = rig.cp.RawKernel('extern "C" __global__ void ncclDevKernel(char*) {}', "ncclDevKernel")
    return kernel((1,), (1,), (rig.cp.uint64(address),))


def backings(pool, address):
    """Those of the block of SIZE at the address."""
    cache = cache_of(pool)
    span = cache.ranges.by_chunk[cache.inventory.chunk_at(address)]
    pages = [span.pages[offset] for offset, _ in span.between(address, address + SIZE)]
    return [(page.location, page.handle) for page in pages]


def test_a_pool_lends_nothing_while_one_of_its_graphs_has_a_collective(rig, cp):
    pool, pool_id, graphs = rig.current_pool(limit=16 * SIZE), allocator.new_pool_id(), []
    collective(rig, 0)
    for queue in (collective, lambda rig, address: rig.fill(address, SIZE, 1)):
        with allocator.capture(pool_id) as graph:
            temporary = pool.malloc(12 * SIZE)
            queue(rig, address := temporary.ptr)
            del temporary
        graphs.append(graph)
    del graph
    before = backings(pool, address)
    with pytest.raises(allocator.OutOfMemoryError):
        pool.malloc(12 * SIZE)
    pool.offload()
    assert backings(pool, address) == before
    del graphs[0]
    assert pool.malloc(12 * SIZE)


@pytest.mark.parametrize("discard", [False, True])
def test_offload_leaves_a_collectives_buffers_until_its_graph_is_gone(rig, cp, discard):
    pool = rig.current_pool()
    with allocator.tagged("a"):
        buffer, weights = rig.filled(pool, SIZE, 1), rig.filled(pool, SIZE, 2)
    collective(rig, 0)
    with allocator.capture() as graph:
        rig.add(buffer.ptr, weights.ptr, SIZE, 1)
        collective(rig, buffer.ptr)
    before = backings(pool, buffer.ptr)
    assert pool.offload("a", discard=discard) == SIZE
    assert pool.restore("a") == SIZE
    assert backings(pool, buffer.ptr) == before
    assert rig.holds(buffer, SIZE, 1)
    graph.close()
    assert pool.offload("a") == 2 * SIZE


def test_where_collectives_register_no_page_of_their_graph_changes(rig, cp, monkeypatch):
    pool = rig.current_pool()
    monkeypatch.setattr(cache_of(pool).backend.captures, "collectives_register", lambda: True)
    with allocator.tagged("a"):
        hidden = rig.filled(pool, SIZE, 1)
    collective(rig, 0)
    with (
        pytest.warns(RuntimeWarning, match="NCCL_GRAPH_REGISTER"),
        allocator.capture(allocator.new_pool_id()) as graph,
    ):
        rig.chain(pool, hidden, SIZE), collective(rig, 0)
    assert (graph.shared_bytes, pool.offload("a")) == (0, 0)


@pytest.mark.gpu
def test_nccl_itself():
    """With one rank, only a send to itself has a kernel."""
    try:
        from cupy_backends.cuda.libs import nccl  # noqa: F401
    except ImportError:
        pytest.skip("needs NCCL")
    source = """
        import os, warnings, cupy as cp, pytest, allocator
        from cupy_backends.cuda.libs import nccl
        pool = allocator.install(limit="256MiB")
        warnings.filterwarnings("ignore", "A graph uses device memory")  # NCCL's own
        assert os.environ["NCCL_GRAPH_REGISTER"] == "0"
        communicator = nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)

        def exchange(x):
            sent, received, stream = x + 1, cp.empty_like(x), cp.cuda.get_current_stream().ptr
            nccl.groupStart()
            communicator.send(sent.data.ptr, x.size, nccl.NCCL_FLOAT32, 0, stream)
            communicator.recv(received.data.ptr, x.size, nccl.NCCL_FLOAT32, 0, stream)
            nccl.groupEnd()
            return received.sum()

        with allocator.tagged("a"):
            x = cp.ones(1 << 23, "f")
        exchange(x).get()
        with allocator.capture(allocator.new_pool_id()) as graph:
            total = exchange(x)
        with pytest.raises(allocator.OutOfMemoryError):
            cp.empty(200 << 20, "b")
        assert pool.offload() == x.nbytes
        graph.launch()
        assert total == 2 * x.size
        graph.close()
    """
    run_python(source)


def test_restore_gives_memory_to_a_discarded_buffer_that_a_collective_names(rig, cp):
    pool = rig.current_pool()
    with allocator.tagged("a"):
        buffer = rig.filled(pool, SIZE, 1)
    collective(rig, 0)
    rig.add(buffer.ptr, buffer.ptr, SIZE, 1)
    pool.offload("a", discard=True)
    with allocator.capture() as graph:
        collective(rig, buffer.ptr)
        rig.add(buffer.ptr, buffer.ptr, SIZE, 1)
    assert pool.restore("a") == SIZE
    rig.fill(buffer.ptr, SIZE, 1)
    graph.launch()
    assert rig.holds(buffer, SIZE, 2)
