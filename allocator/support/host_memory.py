"""How much memory the host has for this process, within the limits of its control groups."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_VERSIONS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""By controller: its mount, the files of the limit and the usage, and the statistics' prefix."""


class HostFigures(NamedTuple):
    """In bytes. What is available includes cached files, which the kernel can drop."""

    total: int
    available: int


def read_host_figures(root: Path = Path("/")) -> HostFigures:
    kibibytes = _numbers(root / "proc/meminfo")
    host = HostFigures(kibibytes["MemTotal:"] << 10, kibibytes["MemAvailable:"] << 10)
    return HostFigures(*map(min, zip(host, *_groups(root), strict=True)))


def memory_nodes(root: Path = Path("/")) -> list[int]:
    """The NUMA nodes that have memory which this process may use."""
    found = re.search(r"^Mems_allowed:(.*)", (root / "proc/self/status").read_text(), re.MULTILINE)
    mask = int(found[1].replace(",", ""), 16) if found else 1
    return [node for node in range(mask.bit_length()) if mask >> node & 1]


def _groups(root: Path) -> Iterator[HostFigures]:
    """Each limit from the process's own group up. A container sees its group as the root."""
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
