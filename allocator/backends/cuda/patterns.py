"""`Patterns` for CUDA."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache

import cupy
from cuda.bindings import driver

from allocator.backends.base import Stream
from allocator.backends.cuda import contexts
from allocator.backends.cuda.driver import NON_BLOCKING, address_of, checked
from allocator.backends.patterns import (
    LAYOUT,
    MOST_OTHERS,
    OFFSET_BITS,
    PATTERNS,
    SLOTS,
    Damage,
    Guarded,
    Launch,
    Task,
    pattern_of,
)

_THREADS, _MOST_BLOCKS = 256, 4096
_BYTES_PER_BLOCK = 4 * 16 * _THREADS
_HEADER = struct.Struct("qQQQ")
_HIGHEST_PRIORITY = -100  # The driver takes the nearest that it has.
_CONSTANTS = {
    **{task.name: task.value for task in Task},
    "MOST_OTHERS": MOST_OTHERS,
    "OFFSET_BITS": OFFSET_BITS,
    "PATTERNS": PATTERNS,
    "SLOTS": SLOTS,
    "FIRST_PATTERN": pattern_of(0),
}
SOURCE = "".join(f"#define {name} {value}\n" for name, value in _CONSTANTS.items())
SOURCE += r"""
typedef long long Word;
struct Guarded { Word negated_address, size, after, number; };
struct Launch { Word negated_table, before, tasks, others; Guarded each[1 + MOST_OTHERS]; };

__device__ unsigned pattern_of(Guarded array) {
    return FIRST_PATTERN + (int)array.number % PATTERNS;
}

__device__ unsigned char expected(Guarded array, Word at) {
    return pattern_of(array) >> 8 * ((at < array.size ? at : at - array.size) & 3);
}

// Threads race for a slot, and any of their offsets will do.
__device__ void report(const Launch& launch, Guarded array, Word at) {
    volatile unsigned long long* table = (unsigned long long*)-launch.negated_table;
    Word part = (at >= 0) + (at >= array.size);
    table[1 + (3 * array.number + part) % SLOTS] =
        (unsigned long long)array.number << OFFSET_BITS | (at + launch.before);
    __threadfence_system();
    table[0] = 1;
}

__device__ void visit(const Launch& launch, Guarded array, Word first, Word end, bool fills) {
    unsigned char* start = (unsigned char*)-array.negated_address;
    for (Word at = first + threadIdx.x; at < end; at += blockDim.x) {
        if (fills) start[at] = expected(array, at);
        else if (start[at] != expected(array, at)) report(launch, array, at);
    }
}

extern "C" __global__ void patterns(Launch launch) {
    Guarded array = launch.each[0], own = array;
    #pragma unroll
    for (int i = 1; i <= MOST_OTHERS; i++) if (i == blockIdx.x) own = launch.each[i];
    if (blockIdx.x ? blockIdx.x <= launch.others : launch.tasks & (FILL_GUARDS | CHECK_GUARDS)) {
        bool fills = !blockIdx.x && launch.tasks & FILL_GUARDS;
        visit(launch, own, -launch.before, 0, fills);
        Word from = blockIdx.x && launch.tasks & CHECK_ARRAY ? 0 : own.size;
        visit(launch, own, from, own.size + own.after, fills);
    }
    if (!(launch.tasks & (FILL_ARRAY | CHECK_ARRAY))) return;
    uint4* start = (uint4*)-array.negated_address;
    unsigned word = pattern_of(array);
    Word units = array.size / 16, step = (Word)gridDim.x * blockDim.x, changed = -1;
    Word first = (Word)blockIdx.x * blockDim.x + threadIdx.x;
    if (launch.tasks & FILL_ARRAY) {
        for (Word i = first; i < units; i += step) start[i] = make_uint4(word, word, word, word);
    } else {
        #pragma unroll 4
        for (Word i = first; i < units; i += step) {
            uint4 found = start[i];
            if ((found.x ^ word) | (found.y ^ word) | (found.z ^ word) | (found.w ^ word))
                changed = 16 * i;
        }
    }
    if (changed >= 0) {
        unsigned char* bytes = (unsigned char*)start;
        while (changed % 16 < 15 && bytes[changed] == expected(array, changed)) changed++;
        report(launch, array, changed);
    }
    if (!blockIdx.x) visit(launch, array, 16 * units, array.size, launch.tasks & FILL_ARRAY);
}
"""

_pointer, _number = ctypes.c_void_p, ctypes.c_uint
_Driver = ctypes.CFUNCTYPE(ctypes.c_int, _pointer, *[_number] * 7, _pointer, _pointer, _pointer)


@cache
def _loaded_in(context: contexts.Context) -> tuple[object, int, int]:
    """The module, its kernel and a stream for it. Loading waits for the device."""
    with contexts.relaxed_in(context):
        module = cupy.RawModule(code=SOURCE)
        stream = checked(driver.cuStreamCreateWithPriority, NON_BLOCKING, _HIGHEST_PRIORITY)
        return module, module.get_function("patterns").kernel.ptr, int(stream)


class CudaPatterns:
    """The caller holds its cache's lock, which guards the kernel's argument."""

    def __init__(
        self, device: int, before: int, damage: Damage, is_reachable: Callable[[Stream, int], bool]
    ) -> None:
        self.damage = damage
        self._before, self._is_reachable = before, is_reachable
        self._context = contexts.primary(device)
        _, self._kernel, self._stream = _loaded_in(self._context)
        self._argument = ctypes.create_string_buffer(_HEADER.size + (1 + MOST_OTHERS) * LAYOUT.size)
        self._arguments = (_pointer * 1)(ctypes.addressof(self._argument))
        self._launch_kernel = _Driver(address_of("cuLaunchKernel"))

    def run(self, launches: Sequence[Launch]) -> None:
        with contexts.relaxed_in(self._context):
            try:
                for tasks, array, others in launches:
                    self._launch(self._stream, tasks, array, others)
            finally:
                checked(driver.cuStreamSynchronize, self._stream)

    def queue(self, stream: Stream, stream_id: int, tasks: int, array: Guarded) -> bool:
        with contexts.relaxed_in(self._context):
            if is_reachable := self._is_reachable(stream, stream_id):
                self._launch(stream.ptr, tasks, array, ())
        return is_reachable

    def capture(
        self, stream: Stream, tasks: int, array: Guarded, others: Sequence[Guarded] = ()
    ) -> None:
        # The kernel is loaded only in the primary context, so another's captures go unchecked.
        if contexts.current_on(self._context.device) is self._context:
            with contexts.relaxed_in(self._context):
                self._launch(stream.ptr, tasks, array, others)

    def _launch(self, stream: int, tasks: int, array: Guarded, others: Sequence[Guarded]) -> None:
        header = _HEADER.pack(-self.damage.address, self._before, tasks, len(others))
        self._argument.raw = header + array + b"".join(others)
        size = LAYOUT.unpack(array)[1] if tasks >= Task.FILL_ARRAY else 0
        blocks = max(min(size // _BYTES_PER_BLOCK + 1, _MOST_BLOCKS), 1 + len(others))
        shape = blocks, 1, 1, _THREADS, 1, 1, 0
        if status := self._launch_kernel(self._kernel, *shape, stream, self._arguments, None):
            raise RuntimeError(f"cuLaunchKernel failed: {driver.CUresult(status).name}")
