"""The copies that graphed functions and loops make on a GPU.

Most are kernels and not calls of cudaMemcpy, for three reasons. One kernel can copy several arrays.
A kernel's arguments can be pointed at any memory before a launch, as a copy node's cannot. And a
few words that travel as arguments never wait for the stream, as a copy from pageable memory may.

Loading the kernels waits for the device, so `load` is called at a moment when that does no harm.
The only lock guards the bytes in which `have_mark` gets its answers.
"""

import ctypes
import re
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.cupy_types import Array, Pointer, Stream
from allocator.device.capture_api import CaptureApi
from allocator.device.cuda import contexts, pages
from allocator.device.cuda._driver import SPANS_PER_LAUNCH, SpanCopier
from allocator.device.cuda.driver import checked, driver_table
from allocator.device.pages import MARK

_THREADS, _MOST_BLOCKS, _WORDS_STORED = 256, 4096, 8
_FINDINGS = 4096
_SOURCE = r"""
typedef long long Word;

extern "C" __global__ void store(Word* to, Word count, Word a, Word b, Word c, Word d,
                                 Word e, Word f, Word g, Word h) {
    Word words[] = {a, b, c, d, e, f, g, h};
    for (int i = 0; i < count; i++) to[i] = words[i];
}

extern "C" __global__ void advance(Word* table, Word cursors, Word width) {
    for (Word i = 0; i < cursors; i++) table[i * width] += table[i * width + 1];
}

template <typename Unit>
__device__ void copy_units(char* to, const char* from, Word size) {
    for (Word i = 0; i < size; i += sizeof(Unit)) *(Unit*)(to + i) = *(const Unit*)(from + i);
}

struct Span { char* to; const char* from; Word size; };
struct Spans { Span each[SPANS]; };

template <typename Unit>
__device__ void copy_span(Span span) {
    Word first = (Word)blockIdx.x * blockDim.x + threadIdx.x, units = span.size / sizeof(Unit);
    for (Word i = first; i < units; i += (Word)gridDim.x * blockDim.x)
        ((Unit*)span.to)[i] = ((const Unit*)span.from)[i];
    Word last = units * sizeof(Unit) + first;
    if (last < span.size) span.to[last] = span.from[last];
}

__device__ void copy_any_span(Span span) {
    Word bits = (Word)span.to | (Word)span.from;
    if (bits % 16 == 0) copy_span<int4>(span);
    else if (bits % 8 == 0) copy_span<Word>(span);
    else if (bits % 4 == 0) copy_span<int>(span);
    else copy_span<char>(span);
}

extern "C" __global__ void copy_spans(Spans spans) {
    Span span = spans.each[0];
    #pragma unroll
    for (int i = 1; i < SPANS; i++) if (i == blockIdx.y) span = spans.each[i];
    copy_any_span(span);
}

extern "C" __global__ void copy_rows(char* to, Word to_pitch, Word width, Word height,
                                     const char* from, Word from_pitch) {
    for (Word row = blockIdx.y; row < height; row += gridDim.y)
        copy_any_span({to + row * to_pitch, from + row * from_pitch, width});
}

// The pattern is an element's bytes, repeated. Each row begins at a whole element.
extern "C" __global__ void fill_rows(char* to, Word pitch, Word width, Word height, Word pattern) {
    Word first = (Word)blockIdx.x * blockDim.x + threadIdx.x, step = (Word)gridDim.x * blockDim.x;
    for (Word row = blockIdx.y; row < height; row += gridDim.y) {
        char* start = to + row * pitch;
        Word head = min(-(Word)start & 15, width), units = (width - head) / 16;
        for (Word i = first; i < units; i += step)
            ((longlong2*)(start + head))[i] = make_longlong2(pattern, pattern);
        Word odd = first < head ? first : first + 16 * units;
        if (odd < width) start[odd] = pattern >> 8 * (odd % 8);
    }
}

extern "C" __global__ void find_data(const unsigned* words, Word count, Word mark, char* found) {
    Word first = (Word)blockIdx.x * blockDim.x + threadIdx.x, step = (Word)gridDim.x * blockDim.x;
    bool differs = false;
    for (Word i = first; i < count; i += step) differs |= words[i] != (unsigned)mark;
    if (__syncthreads_or(differs) && !threadIdx.x) *found = 1;
}

extern "C" __global__ void transfer(char* dense, const Word* cursor, Word count, Word size,
                                    Word gather) {
    Word threads = (Word)gridDim.x * blockDim.x, rank = cursor[2];
    for (Word i = (Word)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += threads) {
        char* strided = (char*)cursor[0];
        Word rest = i;
        for (Word axis = rank - 1; axis > 0; axis--) {
            strided += rest % cursor[3 + 2 * axis] * cursor[4 + 2 * axis];
            rest /= cursor[3 + 2 * axis];
        }
        strided += rest * cursor[4];
        char* to = gather ? dense + i * size : strided;
        const char* from = gather ? strided : dense + i * size;
        Word bits = size | (Word)to | (Word)from;
        if (bits % 8 == 0) copy_units<Word>(to, from, size);
        else if (bits % 4 == 0) copy_units<int>(to, from, size);
        else copy_units<char>(to, from, size);
    }
}
"""

_loaded_on: set[int] = set()
_finding = threading.Lock()


@cache
def _module() -> Any:
    return cupy.RawModule(code=f"#define SPANS {SPANS_PER_LAUNCH}\n{_SOURCE}")


def row_kernel(name: str, width: int, height: int) -> tuple[int, tuple[int, int], int]:
    """Return `copy_rows` or `fill_rows`, with its grid and its threads in a block."""
    across = min(width // (16 * _THREADS) + 1, _MOST_BLOCKS)
    grid = across, min(height, _MOST_BLOCKS // across)
    return _module().get_function(name).kernel.ptr, grid, _THREADS


@cache
def _kernel(name: str, device: int) -> Any:
    return _module().get_function(name).kernel


def _run(name: str, threads: int, *words: int, stream: Stream | None = None) -> None:
    blocks = min(-(-threads // _THREADS), _MOST_BLOCKS)
    kernel = _kernel(name, runtime.getDevice())
    kernel((blocks,), (min(threads, _THREADS),), (*map(int, words),), stream=stream)


@cache
def _findings() -> Any:
    """Return pinned bytes for `find_data` to set. They last, since freeing them would wait."""
    address = int(checked(driver.cuMemHostAlloc, _FINDINGS, driver.CU_MEMHOSTALLOC_PORTABLE))
    return np.ctypeslib.as_array((ctypes.c_ubyte * _FINDINGS).from_address(address))


def _span_kernel() -> Any:
    """Return the current device's kernel. A new thread has no context, so this gives it one."""
    contexts.current_on(runtime.getDevice())
    return _module().get_function("copy_spans").kernel


class CudaCopies(SpanCopier):
    """`Copies` for CUDA."""

    def __init__(self, device_count: int, captures: CaptureApi) -> None:
        self._captures = captures
        get_device = runtime.getDevice if device_count > 1 else None
        super().__init__(driver_table(), _span_kernel, get_device)

    def is_loaded(self) -> bool:
        return runtime.getDevice() in _loaded_on

    def load(self) -> None:
        with contexts.relaxed_in_primary(device := runtime.getDevice()):
            for name in re.findall(r"__global__ void (\w+)", _SOURCE):
                _module().get_function(name)
        _loaded_on.add(device)

    def mark(self, spans: list[tuple[int, int]], stream: Stream) -> None:
        for address, size in spans:  # A memset needs no kernel to be loaded.
            checked(driver.cuMemsetD32Async, address, MARK, size // 4, stream.ptr)
        checked(driver.cuStreamSynchronize, stream.ptr)

    def have_mark(self, spans: list[tuple[int, int]], stream: Stream) -> list[bool]:
        found, verdicts = _findings(), list[bool]()
        with _finding:
            for first in range(0, len(spans), len(found)):
                some = spans[first : first + len(found)]
                found[:] = 0
                for answer, (address, size) in enumerate(some, found.ctypes.data):
                    _run("find_data", size // 4, address, size // 4, MARK, answer, stream=stream)
                checked(driver.cuStreamSynchronize, stream.ptr)
                verdicts += (found[: len(some)] == 0).tolist()
        return verdicts

    def copy(self, target: Array, source: Array) -> None:
        cupy.copyto(target, source)

    def needs_peer_copy(self, target: Pointer, source: Pointer) -> bool:
        devices = target.device_id, source.device_id
        if pages.are_peers(*devices) and pages.are_peers(*reversed(devices)):
            return False
        return pages.is_reserved(target.ptr) or pages.is_reserved(source.ptr)

    def peer_copy(self, target: Pointer, source: Pointer, size: int, stream: Stream | None) -> None:
        handle = (stream or cupy.cuda.get_current_stream()).ptr
        ends = target.ptr, target.device_id, source.ptr, source.device_id
        runtime.memcpyPeerAsync(*ends, size, handle)

    def upload(self, data: Any) -> Array:
        is_pinned = data.size and self.is_pinned(data.ctypes.data)
        return cupy.array(data.copy("K") if is_pinned else data)  # CuPy stages all other memory.

    def upload_span(self, target: int, source: int, size: int) -> Any:
        stream = cupy.cuda.get_current_stream()
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream.ptr)
        return stream.record()

    def is_pinned(self, address: int) -> bool:
        return bool(runtime.pointerGetAttributes(address).type)

    def download(self, array: Array) -> Any:
        return array.get()

    def store(self, address: int, words: Sequence[int]) -> None:
        # A copy from pageable memory may wait for the stream.
        for start in range(0, len(words), _WORDS_STORED):
            some = words[start : start + _WORDS_STORED]
            padding = [0] * (_WORDS_STORED - len(some))
            _run("store", 1, address + 8 * start, len(some), *some, *padding)

    def transfer(self, dense: Array, cursor: int, *, gather: bool) -> None:
        if dense.size:
            _run("transfer", dense.size, dense.data.ptr, cursor, dense.size, dense.itemsize, gather)

    def advance(self, table: int, cursors: int, width: int) -> None:
        _run("advance", 1, table, cursors, width)
