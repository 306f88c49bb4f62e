"""Stream objects for the bare handles that another library gives."""

from dataclasses import dataclass

import cupy

from allocator.backends.base import Stream
from allocator.backends.cuda_driver import address_of


@dataclass
class _Handle:
    value: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.value


class _Fleeting(cupy.cuda.ExternalStream):  # type: ignore[misc]
    """The backend never queries one of these later. This skips CuPy's deprecation warning."""

    def __init__(self, handle: int, device: int) -> None:
        super(cupy.cuda.ExternalStream, self).__init__(handle, device)


class CudaHandles:
    def functions(self) -> tuple[int, int]:
        return address_of("cuStreamIsCapturing"), address_of("cuStreamGetId")

    def wrap(self, device: int, handle: int, *, lasting: bool) -> Stream:
        if handle <= 2:
            return cupy.cuda.Stream.ptds if handle == 2 else cupy.cuda.Stream.null
        if not lasting:
            return _Fleeting(handle, device)
        stream = cupy.cuda.Stream.from_external(_Handle(handle))
        stream.device_id = device
        return stream
