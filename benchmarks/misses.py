"""The targets that are known to be missed, each with its measured figure and its cause.

A figure may be up to 15% worse than the one measured before its benchmark fails. Until then it is
an expected failure. A time is the worst of a few runs. A figure's name takes the first
pattern that it matches. `README.md` and `docs/benchmarks.md` give the hardware and the methods.
"""

from fnmatch import fnmatch

import pytest

MARGIN = 1.15
ONLY_BOUNDS_FAILED = 10
"""The exit status of a run whose every failure is a `PastBoundError`. It is not one of pytest's."""

_PINNED = "One long-lived array keeps a whole chunk, and a release to avoid that drains the device."
_SETTLED = "A settled loop releases no chunks, so that it stops calling the driver."
_TINY = "A program of a few MiB has two pages of slack, so that they do not move at every request."
_HALF_PAGES = "The smallest page is 2 MiB, and each array leaves about half of one unused."
_CACHE_MISSES = "The records of so many blocks do not fit the processor's nearest caches."
_MISSES_IN_PYTHON = "Each miss runs in Python, where the peer's is compiled."
_RELEASES = "Outgrown chunks are released, which waits for the device. The peer keeps them all."
_MANY_STREAMS = "Each release waits for the device, and first asks all of PyTorch's pooled streams."
_PAGES = "A page takes three driver calls to create, and 45 us to move."
_FREEZING = "The graph's nodes are scanned and its last launch is followed, mostly in Python."
_DEDICATED = "A page of one array's size serves no smaller array, so more pages are made."
_NEW_STREAMS = "Each stream gets an arena, and has an older one's memory only after a device wait."
_MISSES_WITH_THE_GIL = "Until every thread has its blocks, their misses queue for the GIL."
_SCRATCH = "Scratch is mapped page by page, so that graphs can share it."
_UNDER_THE_LOCK = "This call runs in Python under the cache's lock, where the peer's is compiled."
_LOCATING = "The call finds the device's cache, and looks for frees and graphs that have ended."
_WRAPPED = "A wrapper runs before the library's own call."
_KEPT_CHUNKS = "Outgrown chunks stay, since each release would stall every stream."
_PAGES_ON_A_SLOW_HOST = "Half of the time goes to misses, which take longer on some hosts."
_WATCHED_LINES = "The watch sees each line of Python that runs."
_FALLEN_BACK = "A loop that has fallen back still checks its arguments and results."
_MOVING_PAGES = "Each page takes 0.1 ms of driver calls that cannot overlap a copy to the host."
_DESCRIPTORS = "Each page travels as a file descriptor, which takes 0.2 ms or more in all."
_TAGGED = "Under a tag a hit takes the GIL, which adds about 4%. The rest is noise."
_NOISE = "On a shared host, two processes that run the same code differ by this much."
MISSES = {
    "footprint of traces, chunks, worst": (1.554, _PINNED),
    "footprint of eight passes, chunks, mean": (1.262, _PINNED),
    "footprint of eight passes, chunks, worst": (1.608, _PINNED),
    "footprint of scaled traces, chunks, worst": (1.638, _PINNED),
    "footprint of hard patterns, chunks, mean": (1.320, _PINNED),
    "footprint of hard patterns, chunks, worst": (1.500, _PINNED),
    "footprint of random programs, chunks, mean": (1.348, _PINNED),
    "footprint of random programs, chunks, worst": (1.784, _PINNED),
    "footprint of long random programs, chunks, mean": (1.462, _PINNED),
    "footprint of long random programs, chunks, worst": (2.177, _PINNED),
    "footprint of random loops, chunks, mean": (1.354, _SETTLED),
    "footprint of random loops, chunks, worst": (2.334, _SETTLED),
    "footprint of random stages, chunks, worst": (1.819, _PINNED),
    "footprint of random loops, virtual, mean": (1.127, _TINY),
    "footprint of random loops, virtual, worst": (1.188, _TINY),
    "footprint of random stages, virtual, mean": (1.053, _HALF_PAGES),
    "footprint of random stages, virtual, worst": (
        1.133,
        "An array that outlives its neighbours strands part of a large page at each end.",
    ),
    "limit for arrays of 1 to 8 MiB": (1.135, _HALF_PAGES),
    "limit for arrays of 4 to 16 MiB": (1.075, _HALF_PAGES),
    # These three are our time over the other's.
    "allocator: 4 KiB against *": (1 / 3.46, "A pair makes and frees two of CuPy's objects."),
    "allocator: churn, 10,000 against *": (1 / 4.18, _CACHE_MISSES),
    "allocator: churn, 100,000 against *": (2.5, _CACHE_MISSES),
    "cupy: read bytes beside a graph, *": (3.44, _LOCATING),
    "cupy: count free blocks, *": (3.95, _LOCATING),
    "cupy: set limit, *": (15.1, _UNDER_THE_LOCK),
    "cupy: trim with nothing free, all, *": (3.06, _LOCATING),
    "cupy: trim with nothing free, stream, *": (7.25, _LOCATING),
    "cupy: allocate under a memory hook, *": (1.27, "The hooks' arguments are built in a dict."),
    "cupy: make and drop a stream, *, 8 threads, *": (1.90, _WRAPPED),
    "cupy: make and drop a stream, *": (1.61, _WRAPPED),
    "cupy: wrap a stream, *": (2.54, _WRAPPED),
    "cupy: fft, *, 8 threads, *": (1.41, _WRAPPED),
    "cupy: fft, *": (1.06, _WRAPPED),
    "cupy: other fft, *": (1.10, _WRAPPED),
    "cupy: a new stream for each task, unawaited, *": (1.69, _NEW_STREAMS),
    "cupy: a new stream for each task, *": (1.58, _NEW_STREAMS),
    "cupy: trim after each step, medium, chunks": (1.73, _MISSES_IN_PYTHON),
    "cupy: trim after each step, medium, virtual": (3.38, _PAGES),
    "cupy: batches of random sizes, small, virtual": (1.77, _PAGES),
    "cupy: batches of random sizes, medium, chunks": (1.39, _RELEASES),
    "cupy: batches of random sizes, medium, virtual": (2.08, _PAGES),
    "cupy: batches of random sizes, large, chunks": (1.12, _RELEASES),
    "cupy: grow by concatenate, chunks": (1.23, _RELEASES),
    "cupy: new arrays, huge, chunks": (1.79, _MISSES_IN_PYTHON),
    "cupy: capture *": (5.02, _FREEZING),
    "cupy: read bytes after dropping a graph, *": (5.22, _FREEZING),
    "cupy: after a graphed function, fft, *": (1.13, _WRAPPED),
    "cupy: after a graphed function, pinned, *": (2.07, _WRAPPED),
    "cupy: after a graphed function, wait, *": (1.43, _WRAPPED),
    "cupy: after a graphed function, draw, *": (1.07, _WRAPPED),
    "torch: add, large, 8 threads, *": (1.33, _MISSES_WITH_THE_GIL),
    "torch: get a stream, current, *": (1.11, _WRAPPED),
    "torch: statistics, peaks, *": (1.33, "The call runs in Python, where the peer's is compiled."),
    "torch: empty an empty cache, *": (5.77, _LOCATING),
    "torch: empty the cache after each step, small, chunks": (3.13, _MANY_STREAMS),
    "torch: empty the cache after each step, small, virtual": (4.90, _PAGES),
    "torch: empty the cache after each step, large, chunks": (1.91, _MANY_STREAMS),
    "torch: batches of random sizes, small, chunks": (1.12, _MISSES_IN_PYTHON),
    "torch: batches of random sizes, small, virtual": (1.99, _PAGES),
    "torch: batches of random sizes, medium, chunks": (2.20, _MANY_STREAMS),
    "torch: batches of random sizes, medium, virtual": (3.68, _PAGES),
    "torch: batches of random sizes, large, chunks": (1.28, _MANY_STREAMS),
    "torch: batches of random sizes, large, virtual": (1.25, _PAGES),
    "torch: replay, *": (1.61, "A replay is ordered after its pool's other launches."),
    "torch: capture replay and drop, *": (4.17, _FREEZING),
    "models: classify with a prefetch stream, virtual": (1.26, _PAGES),
    "models: classify with a graph, *": (
        1.25,
        "An ordered pool serves each allocation of a capture in Python, and scans the graph.",
    ),
    "programs: run, images for 600 steps, chunks": (1.04, _RELEASES),
    "programs: run, tables for 100 steps, chunks": (1.09, _RELEASES),
    "programs: run, tables for 100 steps, virtual": (1.17, _PAGES),
    "programs: run, signals for 300 steps, virtual": (1.11, _PAGES),
    "programs: run, signals for 60 steps, chunks": (1.04, _RELEASES),
    "programs: run, signals for 60 steps, virtual": (1.12, _PAGES),
    "programs: run, tomography for 3 steps, chunks": (1.07, _MISSES_IN_PYTHON),
    "programs: run, tomography for 3 steps, virtual": (1.36, _DEDICATED),
    "a short-lived graph, begin_capture": (5.34, _FREEZING),
    "a short-lived graph, capture": (6.49, _FREEZING),
    "capturing 20 GiB in 200 temporaries": (3.55, _SCRATCH),
    "capturing 20 GiB in * temporaries": (7.03, _SCRATCH),
    "busy streams, large, allocator, memory": (0.526, _KEPT_CHUNKS),
    "busy streams, narrow kernels, allocator, memory": (0.556, _KEPT_CHUNKS),
    "busy streams, small, virtual, time": (1.28, _PAGES_ON_A_SLOW_HOST),
    "busy streams, large, virtual, time": (1.34, _PAGES_ON_A_SLOW_HOST),
    "300 positions, 4 calls each, *": (1.57, "Its first calls are warmed up and captured in vain."),
    "checking 600 reads (us)": (20.5, "Each read is compared with its value at the capture."),
    "a watched call of 4 kernels, *": (21.9, "To start and judge a watch takes up to 1 ms."),
    "a watched call of sigpy's *": (10.8, _WATCHED_LINES),
    "a watched call of pylops's *": (12.7, _WATCHED_LINES),
    "a cond that reads a clock, *": (1.29, _FALLEN_BACK),
    "a scan that reads a clock, *": (1.15, _FALLEN_BACK),
    "a while_loop that reads a clock, *": (1.16, _FALLEN_BACK),
    "sleep a trainer": (1.60, _MOVING_PAGES),
    "sleep arrays of 7,168 KiB": (1.50, _MOVING_PAGES),
    "sleep arrays of 512 KiB": (1.54, _MOVING_PAGES),
    "sharing medium, together with virtual": (4.87, _DESCRIPTORS),
    "sharing large, together with virtual": (2.47, _DESCRIPTORS),
    "sharing medium, one by one with virtual": (341, _DESCRIPTORS),
    "sharing large, one by one with virtual": (318, _DESCRIPTORS),
    "a decoder's step, over eager": (
        1 / 7.33,
        "The graphed step takes its kernels' time, so a fast host speeds up only the eager one.",
    ),
    "a whole solve, over eager": (
        1 / 1.28,
        "Each operator is watched twice and captured, which takes as long as 20 to 45 eager steps.",
    ),
    "a small solver step, over eager": (0.342, _NOISE),
    "a tagged training step": (1.23, _TAGGED),
    "a hit with *": (1.0, "A hit runs the same code with and without it, so this is noise."),
    # These are the other idioms, which take about the peer's time or less.
    "*: *, chunks": (1.0, _NOISE),
    "*: *, virtual": (1.0, _NOISE),
}


class PastBoundError(AssertionError):
    """A figure is past its bound. Unlike a wrong result, that may be the host's doing."""


def at_most(figure, bound):
    if not figure <= bound:
        raise PastBoundError(f"{figure:.4g} is over its bound of {bound:.4g}.")


def at_least(figure, bound):
    if not figure >= bound:
        raise PastBoundError(f"{figure:.4g} is under its bound of {bound:.4g}.")


def within(results):
    """Check each {name: (figure, target)}, where a lower figure is better."""
    if failed := past_bounds(results):
        raise PastBoundError(" ".join(failed))
    if missed := past_targets(results):
        pytest.xfail(" ".join(f"{name}: {missed[name]:.3f}. {_known(name)[1]}" for name in missed))


def past_targets(results):
    return {name: figure for name, (figure, target) in results.items() if figure > target}


def past_bounds(results):
    """A sentence for each figure that is past its bound."""
    return [
        f"{name}: {figure:.3f} is past its bound of {bound:.3f}."
        for name, (figure, target) in results.items()
        if figure > (bound := max(target, MARGIN * _known(name)[0]))
    ]


def _known(name):
    return next((miss for pattern, miss in MISSES.items() if fnmatch(name, pattern)), (0, ""))
