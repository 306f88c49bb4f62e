"""Stream objects for the bare handles that another library gives."""

from typing import cast

import cupy

from allocator.backends.base import Stream
from allocator.backends.cuda.driver import driver_table
from allocator.backends.cupy_internals.stream_lives import Lasting
from allocator.backends.cupy_internals.streams import external_stream


class CudaHandles:
    """`Handles` for CUDA."""

    functions = staticmethod(driver_table)

    def wrap(self, device: int, handle: int, *, lasting: bool) -> Stream:
        if handle <= 2:
            return cast(Stream, cupy.cuda.Stream.ptds if handle == 2 else cupy.cuda.Stream.null)
        if not lasting:
            return external_stream(handle, device)  # The backend never queries one of these later.
        stream = cupy.cuda.Stream.from_external(Lasting(device, handle))
        stream.device_id = device
        return cast(Stream, stream)
