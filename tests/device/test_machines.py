"""Machines that no test can run on, whose drivers' rules the simulator keeps."""

import copy
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import allocator
from allocator.device.pages import PageFlags
from allocator.device.simulator.backend import SimulatedBackend
from allocator.device.simulator.pages import Machine
from allocator.runtime import runtime_of
from allocator.support.host_memory import memory_nodes, read_host_figures
from tests.rigs import GiB, HostRig, MiB, run_python

SIZE = 4 * MiB
EVERY_KIND = {PageFlags(rdma, exports) for rdma in (False, True) for exports in (False, True)}


def rig_for(device_count=1, **machine):
    return HostRig(SimulatedBackend(device_count=device_count, machine=Machine(**machine)))


def shared_bytes_of_a_pooled_capture(rig):
    pool = rig.current_pool()
    source = rig.filled(pool, SIZE, 1)
    with allocator.capture(allocator.new_pool_id()) as graph:
        output = rig.chain(pool, source, SIZE)
    graph.launch()
    assert rig.holds(output, SIZE, 4)
    shared = graph.shared_bytes
    del source, output
    allocator.teardown()
    assert rig.backend.devices[0].used == 0
    return shared


@pytest.mark.parametrize("flag", ["rdma", "exports"])
def test_a_flag_with_which_pages_do_not_map_is_dropped(cp, flag):
    rig = rig_for(unmappable={each for each in EVERY_KIND if getattr(each, flag)})
    assert shared_bytes_of_a_pooled_capture(rig) >= SIZE
    assert rig.backend.devices[0].pages.flags == PageFlags(True, True)._replace(**{flag: False})


def test_sharing_a_page_that_cannot_be_exported_says_why(cp):
    rig_for(unmappable=EVERY_KIND - {PageFlags()}).current_pool(growth="virtual")
    with pytest.raises(ValueError, match="cannot hand its pages to another process"):
        allocator.share(cp.ndarray(100, "B"))


@pytest.mark.parametrize(
    "machine", [{"unmappable": EVERY_KIND}, {"device_count": 10, "most_peers": 8}]
)
def test_a_device_on_which_no_page_maps_counts_as_having_none(cp, machine):
    rig = rig_for(**machine)
    with pytest.warns(RuntimeWarning, match="cannot map pages"):
        assert shared_bytes_of_a_pooled_capture(rig) == 0
    with pytest.raises(RuntimeError, match='Use growth="chunks"'):
        rig.pool(growth="virtual").malloc(1)


def test_eight_peers_are_not_too_many(cp):
    assert shared_bytes_of_a_pooled_capture(rig_for(device_count=9, most_peers=8)) >= SIZE


def test_a_device_that_is_too_full_for_the_trial_makes_it_with_its_first_page():
    machine = Machine(unmappable={each for each in EVERY_KIND if each.rdma})
    backend = SimulatedBackend(capacity=SIZE, machine=machine)
    taken = backend.devices[0].allocate(SIZE)
    pool = (rig := HostRig(backend)).pool(growth="virtual")
    with pytest.raises(allocator.OutOfMemoryError):
        pool.malloc(SIZE)
    backend.devices[0].release(taken, SIZE)
    assert rig.holds(rig.filled(pool, SIZE, 5), SIZE, 5)


def test_pages_are_copied_between_devices_that_are_not_peers(cp):
    """CuPy's own copy would call CUDA, and so raise on the simulator."""
    run_python("""
        import cupy
        from tests.device.test_machines import SIZE, rig_for
        rig = rig_for(device_count=2, has_peer_access=False)
        pool = rig.pool(growth="virtual")

        def array(device, value):
            with rig.backend.devices[device].made_current():
                return cupy.ndarray(SIZE, "B", rig.filled(pool, SIZE, value))

        for copy in (
            lambda to, of: to.data.copy_from_device_async(of.data, SIZE),
            lambda to, of: to.data.copy_from_async(mem=of.data, size=SIZE, stream=None),
            lambda to, of: to.__setitem__(slice(None), of),
            cupy.copyto,
        ):
            target, source = array(0, 1), array(1, 2)
            rig.synchronize()
            copy(target, source)
            assert rig.holds(target.data, SIZE, 2)
    """)


@pytest.mark.gpu
def test_each_way_to_copy_reaches_the_peer_call():
    """One GPU stands for two: arrays claim another device, and the call gets the real one."""
    run_python("""
        import cupy as cp, numpy as np, allocator
        from allocator.device.cuda import pages
        from allocator.device.cuda.copies import runtime
        from allocator.cupy_patches import peer_copies
        from allocator.runtime import runtime_of
        pool = allocator.install(growth="virtual")
        real = cp.arange(24.0).reshape(4, 6)
        peer_copies.install(runtime_of(pool).backend.copies)
        pages.are_peers = lambda user, owner: user == owner
        calls, peer_copy = [], runtime.memcpyPeerAsync
        runtime.memcpyPeerAsync = lambda to, _, of, __, *rest: calls.append(
            peer_copy(to, 0, of, 0, *rest))
        cp.ndarray.device = property(lambda _: cp.cuda.Device(0))
        astype = cp.ndarray.astype
        cp.ndarray.astype = lambda x, *a, **k: x if x.data.device_id else astype(x, *a, **k)
        memory = cp.cuda.UnownedMemory(real.data.ptr, real.nbytes, real, device_id=1)
        far = cp.ndarray(real.shape, real.dtype, cp.cuda.MemoryPointer(memory, 0))
        targets = [cp.zeros_like(real) for _ in range(3)]
        cp.copyto(targets[0], far)
        targets[1][...] = far
        targets[2].data.copy_from_device(far.data, far.nbytes)
        targets += [far.copy(), cp.asarray(far), cp.array(far), far.T.copy("K").T]
        assert len(calls) == len(targets), calls
        assert all((each.get() == real.get()).all() for each in targets)
    """)


def test_a_wait_covers_the_known_streams_where_cudafree_does_not(cp, monkeypatch):
    from allocator.device.cuda import device as cuda

    stream, freed = (rig := HostRig()).new_stream(), []
    context = SimpleNamespace(device=0, id=0)
    contexts = SimpleNamespace(primary=lambda _: context, known_on=lambda _: [context])
    fence = SimpleNamespace(wait=stream.synchronize)
    known = SimpleNamespace(is_idle=print, all_known_work=lambda _: ([fence], True))
    runtime = SimpleNamespace(malloc=abs, free=lambda _: freed.append(stream.done))
    fakes = {"contexts": contexts, "activity": lambda: known, "runtime": runtime}
    for name, fake in (fakes | {"relaxed_in": nullcontext}).items():
        monkeypatch.setattr(cuda, name, fake)
    device = cuda.CudaDevice(0, SimpleNamespace(note_address=None))
    for wait in (device.wait, lambda: device.release(1, 1)):
        with stream:
            rig.stall()
        assert wait()
    assert freed == [True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["non-blocking", "blocking", "null", "per-thread", "dropped"])
def test_memory_changes_streams_safely_if_cudafree_does_not_wait(cp, monkeypatch, kind):
    from allocator.device.cuda import device as cuda
    from tests.rigs import CudaRig, cache_of

    rig, Stream = CudaRig(), cp.cuda.Stream
    pool, freed = rig.pool(), []
    stream = {"null": Stream.null, "per-thread": Stream.ptds}.get(kind) or Stream(
        non_blocking=kind != "blocking"
    )
    with stream:
        block = rig.filled(pool, SIZE, 1)
        rig.stall(300)
        rig.expect(address := block.ptr, SIZE, 1)
    del block, stream
    with monkeypatch.context() as patch, rig.new_stream():
        patch.setattr(cuda.runtime, "free", freed.append)
        assert cache_of(pool).streams.clean()
        assert rig.filled(pool, SIZE, 2).ptr == address
    assert (len(freed), rig.mismatches()) == (1, 0)


@pytest.fixture
def grace(tmp_path):
    """Node 0 is the host's 480 GiB, node 1 the GPU's 96, and the rest are empty."""

    def meminfo(prefix, **gibibytes):
        return "".join(f"{prefix}{name}:   {n << 20} kB\n" for name, n in gibibytes.items())

    nodes = "sys/devices/system/node"
    files = {
        "proc/meminfo": meminfo("", MemTotal=576, MemAvailable=126),
        "proc/self/status": "Mems_allowed:\t00000003\n",
        f"{nodes}/has_cpu": "0\n",
        f"{nodes}/has_memory": "0-1\n",
        f"{nodes}/node0/meminfo": meminfo(
            "Node 0 ", MemTotal=480, MemFree=20, **{"Active(file)": 10}
        ),
        f"{nodes}/node1/meminfo": meminfo("Node 1 ", MemTotal=96, MemFree=96),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_a_gpu_that_is_a_numa_node_is_not_the_host(grace):
    assert read_host_figures(grace) == (480 * GiB, 30 * GiB)
    assert memory_nodes(grace) == [0]
    (grace / "sys/devices/system/node/has_cpu").write_text("0,1\n")
    assert read_host_figures(grace) == (576 * GiB, 126 * GiB)
    assert memory_nodes(grace) == [0, 1]


@pytest.mark.gpu
def test_the_decoy_for_another_devices_stream_takes_no_work(cp):
    """A second context on the one GPU stands for the other device."""
    run_python("""
        import cupy as cp, pytest, allocator
        from cuda.bindings import driver
        from allocator.functions.capture.other_devices import OtherDevices
        from allocator.runtime import runtime_of
        cache, x = runtime_of(allocator.install()).cache(), cp.ones(9, "b")
        others = OtherDevices(cache)
        others._real = {cache.device: cp.cuda.Stream.null}
        _, context = driver.cuCtxCreate(None, 0, 0)
        (kernel := cp.RawKernel('extern "C" __global__ void nothing() {}', "nothing")).compile()
        driver.cuCtxPopCurrent()
        with others.diverted():
            others.begin_segment()
            cp.empty(1 << 22)
            assert not others.end_segment()
            others.begin_segment()
            x.data.memset_async(0, 9)
            assert others.end_segment()
            with others.restored():
                assert x.all()
            others.begin_segment()
            driver.cuCtxPushCurrent(context)
            with pytest.raises(RuntimeError) as caught:
                kernel((1,), (1,), ())
            driver.cuCtxPopCurrent()
            assert others.explains(caught.value)
        assert cp.cuda.get_current_stream().ptr == 0 and x.all()
    """)


@pytest.mark.gpu
def test_functions_are_captured_beside_the_decoy(cp, monkeypatch):
    from allocator.functions.capture import other_devices

    def step(x):
        y = allocator.eager(cp.sort)(x @ x)
        return allocator.while_loop(lambda y: y.max() > 1, lambda y: y / 2, cp.fft.fft(y).real)

    backend, diverted = runtime_of(allocator.install()).backend, []
    (peer := copy.copy(backend.devices[0])).number = 1
    monkeypatch.setattr(backend, "devices", [backend.devices[0], peer])
    monkeypatch.setattr(backend, "devices_in_use", lambda: backend.devices)
    monkeypatch.setattr(other_devices, "_current_on", lambda *a: nullcontext(diverted.append(a)))
    fast = allocator.graphed(step)
    for _ in range(6):
        x = cp.random.random((8, 8))
        expected = step(x).get()
        assert (fast(x).get() == expected).all()
    assert diverted
    assert fast.stats().replays >= 3
