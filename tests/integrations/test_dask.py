"""The worker plugin, on real clusters on the loopback interface."""

import asyncio
import ctypes
import os
from contextlib import contextmanager
from unittest import mock

import pytest

import allocator
from allocator.cupy_types import current_allocator
from tests.rigs import MiB

distributed = pytest.importorskip("distributed")
pytest.importorskip("cupy")

LOCAL = {
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
    "threads_per_worker": 2,
}


def hold(size):
    """A task whose result is an array that stays on its worker."""
    import cupy

    return cupy.ndarray(size, "b")


def uses_ours():
    return isinstance(current_allocator(), allocator.Allocator)


@pytest.fixture
def threads(cp):
    with (
        distributed.LocalCluster(n_workers=2, processes=False, **LOCAL) as cluster,
        cluster.get_client() as client,
    ):
        yield client


@pytest.mark.parametrize("backend", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.filterwarnings("ignore:backend=.host")
def test_every_worker_gets_its_own_late_joiners_included(backend):
    with distributed.LocalCluster(n_workers=1, **LOCAL) as cluster, cluster.get_client() as client:
        client.register_plugin(allocator.DaskPlugin(backend=backend, limit="64MiB", pinned=0))
        cluster.scale(2)
        client.wait_for_workers(2, timeout=120)
        sizes = dict(zip(client.nthreads(), (MiB, 5 * MiB), strict=True))
        arrays = [client.submit(hold, size, workers=[worker]) for worker, size in sizes.items()]
        distributed.wait(arrays)
        stats = allocator.dask_stats(client)
        assert {worker: each.requested_bytes for worker, each in stats.items()} == sizes
        assert {each.limit_bytes for each in stats.values()} == {64 * MiB}
        assert os.getpid() not in client.run(os.getpid).values()
        with pytest.raises(allocator.OutOfMemoryError, match="limit 64"):
            client.submit(hold, 100 * MiB).result()
        client.unregister_worker_plugin("allocator")
        assert not any(client.run(uses_ours).values())


@pytest.mark.gpu
def test_a_dask_array_of_cupy_arrays(cp, growth):
    import dask.array

    with distributed.LocalCluster(n_workers=2, **LOCAL) as cluster, cluster.get_client() as client:
        client.register_plugin(allocator.DaskPlugin(growth=growth))
        x = dask.array.ones((2048, 2048), chunks=256).map_blocks(cp.asarray)
        assert float((x + x.T * 2).sum().compute()) == 3 * 2048 * 2048
        assert all(stats.allocs for stats in allocator.dask_stats(client).values())


@pytest.mark.gpu
def test_a_job_that_needs_overflow_to_finish(cp, growth):
    import dask.array

    def job(**options):
        """Each has a cluster of its own, since a scheduler remembers which tasks have failed."""
        with (
            distributed.LocalCluster(n_workers=1, **LOCAL) as cluster,
            cluster.get_client() as client,
        ):
            client.register_plugin(allocator.DaskPlugin(growth=growth, limit="256MiB", **options))
            x = dask.array.ones((8192, 8192), chunks=1024).map_blocks(cp.asarray).persist()
            distributed.wait(x)
            return float((x + x.T * 2).sum().compute()), *allocator.dask_stats(client).values()

    with pytest.raises(allocator.OutOfMemoryError):
        job()
    total, stats = job(overflow="2GiB")
    assert total == 3 * 8192 * 8192
    assert stats.peak_reserved_bytes <= 256 * MiB <= stats.peak_host_bytes


@pytest.mark.filterwarnings("ignore:backend=.host", "ignore:Device 0 is out of memory")
def test_the_scheduler_hears_of_each_worker_s_memory(threads):
    def metrics():
        for worker in threads.cluster.workers.values():
            threads.sync(worker.heartbeat)
        states = threads.cluster.scheduler.workers.values()
        return [{k: v for k, v in s.metrics.items() if k.startswith("allocator")} for s in states]

    options = {"backend": "host", "limit": "8MiB", "overflow": "64MiB", "chunk_size": "8MiB"}
    threads.register_plugin(allocator.DaskPlugin(**options))
    arrays = []
    for size in (16 * MiB, 2 * MiB):
        arrays.append(threads.submit(hold, size))
        distributed.wait(arrays)
    found = {"used": 2 * MiB, "reserved": 8 * MiB, "host": 16 * MiB}
    assert metrics() == [{f"allocator_{name}_bytes": size for name, size in found.items()}] * 2
    threads.unregister_worker_plugin("allocator")
    assert metrics() == [{}, {}]


@pytest.mark.filterwarnings("ignore:backend=.host")
def test_workers_in_one_process_share_one_until_the_last_leaves(threads):
    for limit in (8 * MiB, 16 * MiB):
        threads.register_plugin(allocator.DaskPlugin(backend="host", limit=limit))
        array = threads.submit(hold, MiB, pure=False)
        distributed.wait(array)
        figures = {
            (s.limit_bytes, s.requested_bytes) for s in allocator.dask_stats(threads).values()
        }
        assert figures == {(limit, MiB)}
    threads.cluster.scale(1)
    threads.cluster.sync(threads.cluster._correct_state)
    assert len(allocator.dask_stats(threads)) == 1
    assert uses_ours()
    threads.unregister_worker_plugin("allocator")
    assert not uses_ours()


@pytest.mark.filterwarnings("ignore:backend=.host")
def test_an_asynchronous_client(cp):
    async def main():
        options = {"processes": False, "asynchronous": True, **LOCAL}
        async with (
            distributed.LocalCluster(n_workers=1, **options) as cluster,
            cluster.get_client() as client,
        ):
            await client.register_plugin(allocator.DaskPlugin(backend="host"))
            return await allocator.dask_stats(client)

    (stats,) = asyncio.run(main()).values()
    assert (stats.reserved_bytes, uses_ours()) == (0, False)


def test_a_worker_with_no_allocator_says_why(threads):
    with pytest.raises(RuntimeError, match=r"no allocator: register allocator\.DaskPlugin"):
        allocator.dask_stats(threads)
    with pytest.raises(allocator.OutOfMemoryError):
        threads.register_plugin(allocator.DaskPlugin(backend="host", preallocate="1TiB"))
    with pytest.raises(RuntimeError, match="installing it failed: Out of memory"):
        allocator.dask_stats(threads)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"backend": "gpu"}, ValueError, "backend must be"),
        ({"limit": 0.8}, TypeError, "limit"),
        ({"growht": "virtual"}, TypeError, "growht"),
    ],
)
def test_a_bad_option_is_caught_on_the_client(options, error, text):
    with pytest.raises(error, match=text):
        allocator.DaskPlugin(**options)


def made_by(library):
    import cupy

    array = cupy.full(4 * MiB, 3, "B")
    if library == "numba":
        from numba import cuda

        return cuda.as_cuda_array(array)
    if library == "rmm":
        import rmm

        return rmm.DeviceBuffer(ptr=array.data.ptr, size=array.nbytes)
    return array.reshape(1024, -1).T


@contextmanager
def two_workers_of_64_mib(has_rmm):
    pytest.importorskip("rmm" if has_rmm else "numba.cuda")
    with distributed.LocalCluster(n_workers=2, **LOCAL) as cluster, cluster.get_client() as client:
        if not has_rmm:
            client.run(exec, "import sys; sys.modules['rmm'] = None")
        client.register_plugin(allocator.DaskPlugin(limit="64MiB"))
        yield client


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("library", "has_rmm"),
    [("cupy", True), ("cupy", False), ("numba", True), ("numba", False), ("rmm", True)],
)
def test_arrays_from_other_workers_count(cp, library, has_rmm):
    with two_workers_of_64_mib(has_rmm) as client:
        sender, receiver = client.nthreads()
        arrays = [client.submit(made_by, library, workers=[sender], pure=False) for _ in range(3)]
        total = client.submit(
            lambda *arrays: sum(int(cp.asarray(each).sum()) for each in arrays),
            *arrays,
            workers=[receiver],
        )
        assert total.result() == 3 * 3 * 4 * MiB
        assert allocator.dask_stats(client)[receiver].requested_bytes == 3 * 4 * MiB


@pytest.mark.gpu
@pytest.mark.parametrize(("library", "has_rmm"), [("cupy", False), ("numba", True), ("rmm", True)])
def test_a_task_runs_though_its_inputs_exceed_the_limit(cp, library, has_rmm):
    with two_workers_of_64_mib(has_rmm) as client:
        sender, receiver = client.nthreads()
        distributed.wait(held := client.submit(hold, 62 * MiB, workers=[receiver]))
        array = client.submit(made_by, library, workers=[sender])
        copy = client.submit(lambda x: cp.asarray(x).get(order="A"), array, workers=receiver)
        assert copy.result(60).sum() == 3 * 4 * MiB
        assert allocator.dask_stats(client)[receiver].host_bytes >= 4 * MiB
        del held


@pytest.mark.filterwarnings("ignore:backend=.host")
def test_what_does_not_fit_is_received_into_host_memory(threads, cp):
    from distributed.protocol import deserialize, serialize

    class Arrival:
        def __reduce__(self):
            return hold, (12 * MiB,)

    threads.register_plugin(allocator.DaskPlugin(backend="host", limit="16MiB"))
    fitting = deserialize(*serialize(Arrival()))
    with pytest.warns(RuntimeWarning, match="no room for an array that it was sent"):
        other = deserialize(*serialize(Arrival()))
    stats = current_allocator().stats()
    assert (stats.host_bytes, stats.requested_bytes) == (other.nbytes, fitting.nbytes)


@pytest.mark.filterwarnings("ignore:backend=.host")
def test_an_array_is_received_into_the_allocators_memory(threads, cp):
    from distributed.protocol.serialize import dask_deserialize

    threads.register_plugin(allocator.DaskPlugin(backend="host"))
    header = {"shape": (2, 3), "typestr": "|u1", "strides": (1, 2)}
    with mock.patch("cupy.asarray", lambda array: array):  # It would ask for the current GPU.
        array = dask_deserialize.dispatch(cp.ndarray)(header, [memoryview(b"abcdef")])
    assert (array.shape, array.strides) == ((2, 3), (1, 2))
    assert ctypes.string_at(array.data.ptr, 6) == b"abcdef"
    assert {each.requested_bytes for each in allocator.dask_stats(threads).values()} == {6}
