"""Opens a user's file as a trace or a snapshot.

A file's name says little, since logs and pickles get renamed, compressed and piped. So its first
bytes choose the reader: a pickle is a snapshot, and anything else is taken for an RMM log.

A file that cannot be read without guessing raises `BadInput`, which names the file, the place and
the cause. What can be safely left out, such as a last line that was cut off, gives a warning.

Nothing here takes a lock.
"""

import warnings

from allocator.diagnostics.files import BadInput, PathLike, Progress, Warn, opened, quietly
from allocator.diagnostics.formats.rmm_log import read_log
from allocator.diagnostics.formats.safe_pickle import is_pickle
from allocator.diagnostics.formats.torch_reader import read_snapshot
from allocator.diagnostics.snapshot import Snapshot
from allocator.diagnostics.trace import RequestTrace


def load_snapshot(path: PathLike, device: int | None = None) -> Snapshot:
    """Read a snapshot that this package or PyTorch saved. No code in the pickle is ever run.

    `device` chooses among several, by default the one that reserves the most. A file that cannot
    be read raises a ValueError that says why.
    """
    notes: list[str] = []
    with opened(path) as source:
        if not is_pickle(source):
            raise BadInput("it is not the pickle of a snapshot")
        snapshot = read_snapshot(source, device, notes.append, quietly)
    for note in notes:
        warnings.warn(f"{path}: {note}", RuntimeWarning, stacklevel=2)
    return snapshot


def load(
    path: PathLike, device: int | None, warn: Warn, progress: Progress = quietly
) -> RequestTrace | Snapshot:
    """Read a file of either kind, for the command line, which shows warnings and progress."""
    with opened(path) as source:
        if not source.head:
            raise BadInput("it is empty")
        if is_pickle(source):
            return read_snapshot(source, device, warn, progress)
        return read_log(source, warn, progress)
