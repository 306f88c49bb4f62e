"""The debug mode's kernel on CUDA. `device/patterns.py` describes what it does.

One kernel fills and checks, so one launch can guard a new array and check several older ones. It
runs on a stream of its own with the highest priority, so that filling a new array does not wait
behind the program's work. The caller holds the cache's lock.
"""

from collections.abc import Sequence
from functools import cache

import cupy
from cuda.bindings import driver

from allocator.cupy_patches.streams import keeps_handle
from allocator.cupy_types import Stream
from allocator.device.cuda import contexts
from allocator.device.cuda._driver import PatternLauncher
from allocator.device.cuda.driver import NON_BLOCKING, checked, driver_table
from allocator.device.patterns import (
    MOST_OTHERS,
    OFFSET_BITS,
    PATTERNS,
    SLOTS,
    Damage,
    Guarded,
    Task,
    pattern_of,
)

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

__device__ void visit_array(const Launch& launch, Guarded array, bool fills) {
    uint4* start = (uint4*)-array.negated_address;
    unsigned word = pattern_of(array);
    Word units = array.size / 16, step = (Word)gridDim.x * blockDim.x, changed = -1;
    Word first = (Word)blockIdx.x * blockDim.x + threadIdx.x;
    if (fills) {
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
    if (!blockIdx.x) visit(launch, array, 16 * units, array.size, fills);
}

// Block i takes the guards of array i. All the blocks share the arrays' own bytes.
extern "C" __global__ void patterns(Launch launch) {
    if (blockIdx.x ? blockIdx.x <= launch.others : launch.tasks & (FILL_GUARDS | CHECK_GUARDS)) {
        Guarded own = launch.each[blockIdx.x];
        bool fills = !blockIdx.x && launch.tasks & FILL_GUARDS;
        visit(launch, own, -launch.before, 0, fills);
        visit(launch, own, own.size, own.size + own.after, fills);
    }
    if (launch.tasks & FILL_ARRAY) visit_array(launch, launch.each[0], true);
    if (launch.tasks & CHECK_ARRAY)
        for (int i = 0; i <= launch.others; i++) visit_array(launch, launch.each[i], false);
}
"""


@cache
def _loaded_in(context: contexts.Context) -> tuple[object, int, int]:
    """Return the module, its kernel and a stream for it. Loading waits for the device."""
    with contexts.relaxed_in(context):
        module = cupy.RawModule(code=SOURCE)
        stream = checked(driver.cuStreamCreateWithPriority, NON_BLOCKING, _HIGHEST_PRIORITY)
        return module, module.get_function("patterns").kernel.ptr, int(stream)


class CudaPatterns(PatternLauncher):
    """`Patterns` for CUDA."""

    def __init__(self, device: int, before: int, damage: Damage) -> None:
        self.damage = damage
        self._context = contexts.primary(device)
        _, kernel, stream = _loaded_in(self._context)
        relaxed = contexts.relaxed_in(self._context)
        super().__init__(
            driver_table(), keeps_handle, relaxed, kernel, stream, damage.address, before
        )

    def capture(
        self, stream: Stream, tasks: int, array: Guarded, others: Sequence[Guarded] = ()
    ) -> None:
        # The kernel is loaded only in the primary context, so another's captures go unchecked.
        if contexts.current_on(self._context.device) is self._context:
            with contexts.relaxed_in(self._context):
                self.launch(stream.ptr, tasks, array, others)
