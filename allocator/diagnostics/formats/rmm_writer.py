"""Writes events as an RMM log."""

import json
import time
from collections.abc import Sequence
from typing import IO

import numpy as np

from allocator.diagnostics.files import PathLike, packed_for
from allocator.heap._heap import format_rows
from allocator.heap.events import Events
from allocator.support.call_sites import Stack, blame

HEADER = "Thread,Time,Action,Pointer,Size,Stream"
_SITE_COLUMN = "CallSite.v1"
_BATCH = 1 << 16


class LogWriter:
    """Writes one log. Each write leaves a whole file behind, in case the program is killed."""

    def __init__(self, file: IO[bytes], path: PathLike, stacks: Sequence[Stack] | None) -> None:
        """With `stacks`, which may grow, each row names its call site."""
        self.file = file
        self._path = path
        self._stacks = stacks
        self._endings: dict[int, bytes] = {}
        self._put((HEADER + ("\n" if stacks is None else f",{_SITE_COLUMN}\n")).encode())

    def write(self, events: Events) -> None:
        for start in range(0, len(events), _BATCH):
            batch = events[start : start + _BATCH].copy()
            if self._stacks is None:
                sites, batch["site"] = np.zeros(1, int), 0
            else:
                sites, batch["site"] = np.unique(batch["site"], return_inverse=True)
            endings = [self._ending(site) for site in sites.tolist()]
            starts = np.cumsum([0, *map(len, endings)], dtype=np.int64)
            offset = time.localtime().tm_gmtoff
            self._put(format_rows(batch.tobytes(), offset, b"".join(endings), starts))

    def _ending(self, site: int) -> bytes:
        if self._stacks is None:
            return b"\n"
        if site not in self._endings:
            # As JSON, a name can hold anything and a spreadsheet never takes it for a formula.
            frame = blame(self._stacks[site])
            cell = json.dumps(frame).replace('"', '""') if frame else ""
            self._endings[site] = f',"{cell}"\n'.encode() if cell else b",\n"
        return self._endings[site]

    def _put(self, rows: bytes) -> None:
        self.file.write(packed_for(self._path, rows))
        self.file.flush()
