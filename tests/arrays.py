"""CuPy's functions on a GPU, and the same few over the host backend's queues."""

import numpy as np

from allocator.cupy_patches import uploads
from allocator.device.simulator.kernels import viewer
from allocator.functions.python import trust
from allocator.functions.python._tracer import current_tracer, untraced


class HostArrays:
    """`xp.add(a, b, out=c)` queues NumPy's function. Those that CuPy cannot capture raise."""

    def __init__(self, rig, cupy):
        self._rig, self._cupy = rig, cupy

    def asarray(self, data):
        if isinstance(data, self._cupy.ndarray):
            return data
        data = np.array(data)
        array = self._cupy.ndarray(data.shape, data.dtype)
        if (offer := uploads.this_thread.receiver) and offer(array.data.ptr, data.tobytes(), None):
            return array
        self._refuse_in_capture(RuntimeError("the current stream is capturing, so no H2D"))
        view = viewer(array)
        if data.size:
            self._rig.current_stream().launch(lambda at: np.copyto(view(at), data), array.data.ptr)
        return array

    def asnumpy(self, array):
        self._refuse_in_capture(RuntimeError("the current stream is capturing, so no D2H"))
        self._rig.current_stream().synchronize()
        getattr(current_tracer(), "note_download", int)()  # As CuPy's `get` does under `explain`.
        return (
            viewer(array)(array.data.ptr).copy()
            if array.size
            else np.empty(array.shape, array.dtype)
        )

    def __getattr__(self, name):
        function = getattr(np, name)

        def kernel(*operands, **options):
            for each in operands:
                if override := getattr(each, "__cupy_override_elementwise_kernel__", None):
                    return override(kernel, *operands, **options)
            return self._queue(function, *operands, **options)

        if isinstance(function, np.ufunc):
            kernel.nin, kernel.types = function.nin, function.types
        return kernel

    def _queue(self, function, *operands, out=None, **options):
        places = [i for i, each in enumerate(operands) if isinstance(each, self._cupy.ndarray)]
        arrays = [operands[i] for i in places]
        constants = [None if i in places else each for i, each in enumerate(operands)]

        def compute(values):
            given = dict(zip(places, values, strict=True))
            with np.errstate(all="ignore"):
                return function(
                    *(given.get(i, each) for i, each in enumerate(constants)), **options
                )

        if out is None:
            like = compute([np.ones(array.shape, array.dtype) for array in arrays])
            out = self._cupy.ndarray(like.shape, like.dtype)
        views = [viewer(array) for array in (out, *arrays)]

        def kernel(*addresses):
            target, *values = (view(at) for view, at in zip(views, addresses, strict=True))
            np.copyto(target, compute(values))

        if out.size:
            self._rig.current_stream().launch(kernel, *(each.data.ptr for each in (out, *arrays)))
        return out

    def _refuse_in_capture(self, error):
        if self._rig.current_stream().capture:
            raise error


def arrays_for(rig, cupy):
    return cupy if rig.name == "cuda" else HostArrays(rig, cupy)


class _Counted:
    def __init__(self, function):
        self.calls, self._function = 0, function

    def __call__(self, *args, **kwargs):
        self.calls += 1
        return self._function(*args, **kwargs)


def counted(function):
    """The function, with `calls` counting how often Python ran it. The watch does not see that."""
    return _Counted(function)


trust.INSTANCES["tests.arrays._Counted"] = ("_function",)


def unwatched(function):
    """A graphed function sees nothing of what this does, so that a test can probe a capture."""

    def call(*args):
        return untraced(function, *args)

    return call
