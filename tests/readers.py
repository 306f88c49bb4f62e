"""Another process, with no allocator installed, which opens shared arrays when it is told to."""

import gc
import importlib
import multiprocessing
import os
import pickle
import warnings

import cupy
import numpy as np

import allocator
from allocator.device.simulator.kernels import viewer
from allocator.integrations.sharing import wire
from allocator.integrations.sharing.handle import _map_items
from tests.arrays import arrays_for
from tests.rigs import CudaRig, HostRig

SPAWN = multiprocessing.get_context("spawn")
ON_HOST = False


def contents(array):
    return viewer(array)(array.data.ptr).copy() if ON_HOST else array.get()


class Commands:
    def __init__(self):
        self.handles, self.arrays = [], []

    def receive(self, *handles):
        self.handles += [pickle.loads(h) if isinstance(h, bytes) else h for h in handles]

    def open(self, *handles):
        self.receive(*handles)
        for opened in (handle.open() for handle in self.handles):
            self.arrays += opened if isinstance(opened, list) else [opened]
        self.handles.clear()
        return [(array.shape, array.dtype, array.strides) for array in self.arrays]

    def read_structure(self, handle):
        return _map_items(lambda array, _: contents(array), handle.open())

    def drop_first(self, count):
        del self.arrays[:count]

    def read(self):
        return [*map(contents, self.arrays)]

    def extremes(self):
        return [(each.min(), each.max()) for each in self.read()]

    def fill(self, value):
        for array in self.arrays:
            if ON_HOST:
                viewer(array)(array.data.ptr)[...] = value
            else:
                array[...] = value
                array.device.synchronize()

    def sum_late_and_drop(self):
        """The array is dropped while a kernel that reads it is still queued."""
        rig, array = CudaRig(), self.arrays.pop()
        self.total = cupy.zeros((), array.dtype)
        array.sum(out=self.total)
        rig.stall(500)
        array.sum(out=self.total)

    def late_sum(self):
        return float(self.total)

    def drop(self):
        self.arrays.clear()
        self.handles.clear()
        gc.collect()

    def forward(self):
        return self.handles.pop()

    def become(self, user):
        importlib.import_module(allocator.share.__module__)  # That user may be unable to.
        os.setuid(user)

    def ask(self, address, key):
        with wire.new_socket() as connection:
            connection.connect(f"\0{address}")
            wire.send(connection, {"key": key, "pieces": [0], "serial": 1})
            return wire.receive(connection)

    def files(self):
        return len(os.listdir("/proc/self/fd"))

    def share(self, growth, value):
        """Become an owner."""
        rig = HostRig() if ON_HOST else CudaRig()
        rig.current_pool(growth=growth)
        return allocator.share(arrays_for(rig, cupy).asarray(np.full(1 << 20, value)))


def _serve(pipe, on_host):
    global ON_HOST
    ON_HOST, commands = on_host, Commands()
    warnings.simplefilter("error", RuntimeWarning)
    while _answer(pipe, commands):
        pass


def _answer(pipe, commands):
    name, arguments = pipe.recv()
    try:
        result = name and getattr(commands, name)(*arguments)
    except Exception as error:
        result = error.with_traceback(None)
    del arguments
    pipe.send(result)
    return name


class Reader:
    """`reader.open(handle)` runs that method of `Commands` in the other process."""

    def __init__(self, rig):
        self._pipe, theirs = SPAWN.Pipe()
        self.process = SPAWN.Process(target=_serve, args=(theirs, rig.name == "host"), daemon=True)
        self.process.start()

    def post(self, name, *arguments):
        self._pipe.send((name, arguments))

    def result(self):
        if isinstance(result := self._pipe.recv(), Exception):
            raise result
        return result

    def __getattr__(self, name):
        return lambda *arguments: (self.post(name, *arguments), self.result())[1]

    def exit(self):
        self.post(None)
        self.process.join()
        assert self.process.exitcode == 0

    def kill(self):
        self.process.kill()
        self.process.join()
