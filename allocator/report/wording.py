"""The words that a report uses for call sites, and for the remedies of each kind of program.

A snapshot that PyTorch wrote comes from a program that does not use this allocator, so its advice
names PyTorch's own calls. Code stands between backticks, which the page shows as code.
"""

from typing import NamedTuple

from allocator.support.call_sites import Frame, Stack, blame, function_under

_LONGEST_PATH, _LONGEST_NAME = 48, 200


class Calls(NamedTuple):
    """How one kind of program does the things that a report asks for."""

    record_events: str
    record_sites: str
    trim: str
    to_host: str


OURS = Calls(
    "`pool.record_events()`",
    "`allocator run --report`, or `pool.record_events(call_sites=True)`",
    "`trim()`",
    "move it to the host",
)
PYTORCHS = Calls(
    "`torch.cuda.memory._record_memory_history()`",
    '`torch.cuda.memory._record_memory_history(stacks="python")` from the start of the program',
    "`torch.cuda.empty_cache()`",
    "move it to the host with `.cpu()`",
)
EXPANDABLE_SEGMENTS = "`PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`"


def site_name(site: Frame | None) -> str:
    """Name a call site. A long path keeps its last folders, or those within its package."""
    if site is None:
        return "unknown"
    path = site.filename.rpartition("-packages/")[2]
    while len(path) > _LONGEST_PATH and "/" in path:
        path = path.partition("/")[2]
    path = path[-_LONGEST_NAME:]
    cut = "" if path == site.filename else "…/"
    return str(Frame(cut + path, site.line, site.name[:_LONGEST_NAME]))


def place_of(stack: Stack) -> str:
    """Return the words that say where a request was made, or none if that is unknown."""
    if (site := blame(stack)) is None:
        return ""
    place = f" {'at' if site.line else 'in'} {site_name(site)}"
    function = function_under(stack)
    return f"{place}, inside {site_name(function)}" if function else place
