"""Stream objects for the bare handles that another library gives."""

from dataclasses import dataclass
from typing import cast

import cupy

from allocator.backends.base import Stream
from allocator.backends.cuda.driver import stream_functions
from allocator.backends.cupy_internals.streams import external_stream


@dataclass
class _Handle:
    """A bare handle, in the protocol that `Stream.from_external` takes."""

    value: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.value


class CudaHandles:
    """`Handles` for CUDA."""

    functions = staticmethod(stream_functions)

    def wrap(self, device: int, handle: int, *, lasting: bool) -> Stream:
        if handle <= 2:
            return cast(Stream, cupy.cuda.Stream.ptds if handle == 2 else cupy.cuda.Stream.null)
        if not lasting:
            return external_stream(handle, device)  # The backend never queries one of these later.
        stream = cupy.cuda.Stream.from_external(_Handle(handle))
        stream.device_id = device
        return cast(Stream, stream)
