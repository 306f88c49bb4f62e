"""One way to queue real reads and writes on either backend, so that a suite runs on both."""

import ctypes
import gc
import subprocess
import sys
import textwrap
import threading
import time
import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import allocator
from allocator.cache import streams
from allocator.device.pages import DeviceFull
from allocator.device.simulator.backend import SimulatedBackend, SimulatedDevice
from allocator.functions.python import trust
from allocator.runtime import runtime_of
from allocator.support._driver_table import DriverTable

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
DEADLOCK = 8  # seconds
_Memory = ctypes.c_char * (1 << 40)  # One type serves every size, since ctypes keeps each.

# The rigs and the host's array functions stand for CuPy, so a graphed function trusts them too.
trust.LIBRARIES |= {"tests.rigs": True, "tests.arrays": True}
trust.INSTANCES |= {"tests.rigs": trust.IDENTITY, "tests.arrays": trust.IDENTITY}


def _bytes_at(address, size):
    """Return a view of the memory. A copy would cost a page fault for each 4 KiB."""
    return np.frombuffer(_Memory.from_address(address), "B", size)


def _add(target, source, size, amount):
    np.add(_bytes_at(source, size), np.uint8(amount), out=_bytes_at(target, size))


class Rig:
    growth = "chunks"

    def pool(self, **options):
        pool = allocator.Allocator(backend=self.backend, **{"growth": self.growth, **options})
        self.pools.append(pool)
        return pool

    def current_pool(self, **options):
        """A pool that CuPy is using, as `capture` requires. The `cp` fixture undoes that."""
        import cupy

        pool = self.pool(**options)
        cupy.cuda.set_allocator(pool.malloc)
        return pool

    def plus(self, pool, source, size, amount):
        target = pool.malloc(size)
        self.add(target.ptr, source.ptr, size, amount)
        return target

    def chain(self, pool, source, size, steps=3):
        """source + steps, by way of temporaries."""
        for _ in range(steps):
            source = self.plus(pool, source, size, 1)
        return source

    def captured(self, body):
        """Capture by the stream's own methods: (graph, what `body` returned)."""
        with self.new_stream() as stream:
            stream.begin_capture()
            try:
                result = body()
            finally:
                graph = stream.end_capture()
        return graph, result

    def bystanders(self, pool, size):
        """Blocks of 7s that take up whatever any stream has cached."""
        self.synchronize()
        cache_of(pool).streams.clean()
        count = min(pool.free_bytes() // size + 4, 3000)
        return [self.filled(pool, size, 7) for _ in range(count)]

    def eventually(self, condition):
        """The driver reports the end of a graph that CuPy did not make in its own time."""
        deadline = time.monotonic() + 10
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.001)
        return condition()

    @contextmanager
    def without_waiting(self):
        """The block must end before earlier work on the current stream does."""
        self.stall(500)
        stalled = self.current_stream().record()
        yield
        assert not self.is_done(stalled)

    @contextmanager
    def spinning(self, stream=None):
        """A kernel waits for the host to reach the end of this block, as a collective would.

        It gives up after a while, so that a deadlock fails the test and does not hang it.
        """
        gc.collect()  # An earlier rig's own memory goes back by cudaFree, which would wait.
        with stream or self.new_stream():
            release = self.spin()
        del stream
        stuck, thread = [], threading.get_ident()

        def position():
            frame = sys._current_frames()[thread]
            return frame, frame.f_lasti

        def give_up():
            """The report tells a call that is blocked from many that are slow."""
            stuck.extend(
                "".join(traceback.format_stack(f, 8)) for f in sys._current_frames().values()
            )
            before = position()
            time.sleep(1)
            stuck.append("it stayed in one call" if position() == before else "it was still moving")
            release()

        (watchdog := threading.Timer(DEADLOCK, give_up)).start()
        try:
            yield
            if stuck:
                watchdog.join()
            assert not stuck, "\n".join(["the block waited for the spinning kernel", *stuck])
        finally:
            watchdog.cancel()
            release()
            self.synchronize()

    def all_hold(self, pointers, size, value):
        before = self.mismatches()
        for pointer in pointers:
            self.expect(pointer.ptr, size, value)
        return self.mismatches() == before

    def filled(self, pool, size, value):
        pointer = pool.malloc(size)
        self.fill(pointer.ptr, size, value)
        return pointer

    def holds(self, pointer, size, value):
        """Whether the block holds the value once everything queued has run."""
        return self.all_hold([pointer], size, value)


class HostRig(Rig):
    name = "host"

    def __init__(self, backend=None):
        self.backend = backend or SimulatedBackend()
        self.pools = []
        self._mismatches = 0

    def new_stream(self):
        return self.backend.new_stream()

    def current_stream(self):
        return self.backend.current_device().current_stream()

    def is_done(self, event):
        return event.done()

    def stall(self, milliseconds=100):
        """Make the work that is queued next on this stream run late."""
        self.current_stream().launch(lambda: None)

    @contextmanager
    def slow_waits(self, seconds=0.002):
        """A wait for the device takes this long. Only the yielded `sleep` also moves the clock."""
        device, clock = self.backend.devices[0], [1.0]
        wait = device.wait

        def sleep(duration):
            clock[0] += duration

        def slow_wait(*args, **options):
            sleep(seconds)
            return wait(*args, **options)

        with (
            mock.patch.multiple(device, is_timed=True, wait=slow_wait),
            mock.patch.object(streams, "time", mock.Mock(monotonic=lambda: clock[0])),
        ):
            yield sleep

    def spin(self):
        """Queue a kernel that ends once the result is called."""
        self.current_stream().spin_until(flag := threading.Event())
        return flag.set

    def fill(self, address, size, value):
        self.current_stream().launch(ctypes.memset, address, value, size)

    def unreadable(self):
        """Capture a node that no walk can read."""
        self.current_stream().launch(lambda: None, opaque=True)

    def expect(self, address, size, value):
        """Queue a check, whose failure `mismatches` counts."""
        self.current_stream().launch(self._expect, address, size, value)

    def add(self, target, source, size, amount):
        """Queue target = source + amount, byte by byte."""
        self.current_stream().launch(_add, target, source, size, amount)

    def _expect(self, address, size, value):
        data = _bytes_at(address, size)
        if size and not data.min() == data.max() == value:
            self._mismatches += 1

    def synchronize(self):
        for device in self.backend.devices:
            if not SimulatedDevice.wait(device):
                raise DeviceFull

    def mismatches(self):
        self.synchronize()
        return self._mismatches


class CudaRig(Rig):
    name = backend = "cuda"
    _SOURCE = r"""
    __device__ long long now() {
        long long nanoseconds;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
        return nanoseconds;
    }
    extern "C" __global__ void stall(long long nanoseconds) {
        long long start = now();
        while (now() - start < nanoseconds);
    }
    extern "C" __global__ void spin(volatile int* flag) {
        long long start = now();
        while (!*flag && now() - start < 20000000000LL);
    }
    extern "C" __global__ void expect(unsigned char* p, long long size, int value, int* wrong) {
        long long step = gridDim.x * blockDim.x;
        for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < size; i += step)
            if (p[i] != value) { atomicAdd(wrong, 1); return; }
    }
    extern "C" __global__ void add(unsigned char* to, unsigned char* p, long long size, int n) {
        long long step = gridDim.x * blockDim.x;
        for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < size; i += step)
            to[i] = p[i] + n;
    }
    """

    def __init__(self):
        import cupy

        self.cp = cupy
        self.pools = []
        module = cupy.RawModule(code=self._SOURCE)
        self._stall, self._expect = module.get_function("stall"), module.get_function("expect")
        self._add, self._spin = module.get_function("add"), module.get_function("spin")
        self._pinned = cupy.cuda.alloc_pinned_memory(4)
        self._flag = np.frombuffer(self._pinned, "i", 1)
        with cupy.cuda.using_allocator(lambda n: cupy.cuda.MemoryPointer(cupy.cuda.Memory(n), 0)):
            self._wrong = cupy.zeros(1, "i")
        # Loading a kernel waits for the device, which would hide a race.
        self._stall((1,), (1,), (cupy.int64(1),))
        self.expect(self._wrong.data.ptr, 0, 0)
        self.add(0, 0, 0, 0)
        self._flag[0] = 1
        self._spin((1,), (1,), (cupy.uint64(self._pinned.ptr),))
        self.fill(self._wrong.data.ptr, 4, 0)
        self.synchronize()

    def new_stream(self):
        return self.cp.cuda.Stream(non_blocking=True)

    def current_stream(self):
        return self.cp.cuda.get_current_stream()

    def is_done(self, event):
        return event.done

    def stall(self, milliseconds=100):
        self._stall((1,), (1,), (self.cp.int64(milliseconds * 1_000_000),))

    def spin(self):
        self._flag[0] = 0
        self._spin((1,), (1,), (self.cp.uint64(self._pinned.ptr),))
        return lambda: self._flag.fill(1)

    def fill(self, address, size, value):
        self.cp.cuda.runtime.memsetAsync(address, value, size, self.current_stream().ptr)

    def unreadable(self):
        from cuda.bindings import driver

        stream, always = self.current_stream().ptr, 0  # CU_STREAM_WAIT_VALUE_GEQ
        assert not driver.cuStreamWaitValue32(stream, self._wrong.data.ptr, 0, always)[0]

    def expect(self, address, size, value):
        cp = self.cp
        self._expect(
            (64,), (256,), (cp.uint64(address), cp.int64(size), cp.int32(value), self._wrong)
        )

    def add(self, target, source, size, amount):
        cp = self.cp
        self._add(
            (64,), (256,), (cp.uint64(target), cp.uint64(source), cp.int64(size), cp.int32(amount))
        )

    def synchronize(self):
        self.cp.cuda.runtime.deviceSynchronize()

    def mismatches(self):
        self.synchronize()
        return int(self._wrong.get()[0])


def cache_of(pool):
    return runtime_of(pool).cache()


def placement(pool, size):
    """Where a block goes. It is freed at once, which one made inside an `assert` is not."""
    return pool.malloc(size).ptr


def driver_calls(pool):
    return pool.stats().driver_calls


def run_python(source, *arguments, env=None):
    """Run a program in a process of its own, which must end cleanly and silently."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source), *arguments],
        cwd=Path(__file__).parent.parent,
        env=env,
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    assert (done.returncode, done.stderr) == (0, ""), f"status {done.returncode}\n{done.stderr}"
    return done.stdout


def table_of(**addresses):
    """A table of the driver's functions that has only these."""
    return DriverTable(lambda name, version: addresses.get(name, 0))


def operation_output(pool, size):
    """Allocate from an operator with no frame of its own, as CuPy's and PyTorch's operations do."""
    return type("Operand", (), {"__mul__": staticmethod(pool.malloc)})() * size
