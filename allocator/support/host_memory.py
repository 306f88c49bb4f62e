"""Reads how much memory the host has for this process.

Overflow, offloading and the pinned pool take host pages that cannot be swapped out. If they take
too many, the kernel kills the process instead of failing the request. So each figure here is the
least of the machine's, and of every control group above the process, in cgroup v1 or v2.

On Grace, a GPU's own memory can be a NUMA node, and the kernel's totals then include it. Such a
node has no CPU, so only the nodes that have one count as the host.

The figures are read from /proc and /sys at each call. There is no state, and so no lock.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_NODES = "sys/devices/system/node"
_AVAILABLE = "MemFree:", "Active(file):", "Inactive(file):", "SReclaimable:"
_VERSIONS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""For each controller, its mount, the files of its limit and usage, and its statistics' prefix."""


class HostFigures(NamedTuple):
    """The host's memory in bytes. What is available includes cached files, which can be dropped."""

    total: int
    available: int


def read_host_figures(root: Path = Path("/")) -> HostFigures:
    kibibytes = _numbers(root / "proc/meminfo")
    host = HostFigures(kibibytes["MemTotal:"] << 10, kibibytes["MemAvailable:"] << 10)
    return HostFigures(*map(min, zip(host, *_without_gpus(root), *_groups(root), strict=True)))


def memory_nodes(root: Path = Path("/")) -> list[int]:
    """Return the host's NUMA nodes that have memory which this process may use."""
    found = re.search(r"^Mems_allowed:(.*)", (root / "proc/self/status").read_text(), re.MULTILINE)
    mask = int(found[1].replace(",", ""), 16) if found else 1
    allowed = {node for node in range(mask.bit_length()) if mask >> node & 1}
    return sorted(allowed & (_nodes(root, "has_cpu") or allowed))


def _nodes(root: Path, state: str) -> set[int]:
    """Return the nodes in a state, from a list such as "0-1,4". A kernel without NUMA has none."""
    with suppress(OSError):
        spans = re.findall(r"(\d+)(?:-(\d+))?", (root / _NODES / state).read_text())
        return {n for first, last in spans for n in range(int(first), int(last or first) + 1)}
    return set()


def _without_gpus(root: Path) -> Iterator[HostFigures]:
    """Yield the figures of the nodes that have a CPU, if any other node has memory."""
    with_memory, with_cpu = _nodes(root, "has_memory"), _nodes(root, "has_cpu")
    if with_memory - with_cpu and (nodes := with_memory & with_cpu):
        kibibytes = Counter[str]()
        for node in nodes:
            text = (root / _NODES / f"node{node}/meminfo").read_text()
            for name, value in re.findall(r"(\S+:) +(\d+)", text):  # "Node 0 MemFree: 1024 kB"
                kibibytes[name] += int(value)
        available = sum(kibibytes[name] for name in _AVAILABLE)
        yield HostFigures(kibibytes["MemTotal:"] << 10, available << 10)


def _groups(root: Path) -> Iterator[HostFigures]:
    """Yield each limit from the process's own group up. A container sees its group as the root."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for controller in _VERSIONS.keys() & controllers.split(","):
                mount, *names = _VERSIONS[controller]
                for group in (Path(path), *Path(path).parents):
                    with suppress(OSError, ValueError):  # It has no limit, or is out of sight.
                        yield _group(root / mount / group.relative_to("/"), *names)


def _group(folder: Path, limit_file: str, usage_file: str, prefix: str) -> HostFigures:
    limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
    with suppress(OSError):
        stats = _numbers(folder / "memory.stat")
        usage -= sum(stats.get(prefix + name, 0) for name in ("active_file", "inactive_file"))
    return HostFigures(limit, limit - usage)


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
