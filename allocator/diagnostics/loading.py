"""Opens a trace or a snapshot, telling which it is by its contents."""

import warnings

from allocator.diagnostics.files import BadInput, PathLike, Progress, Warn, opened, quietly
from allocator.diagnostics.formats.rmm_reader import read_log
from allocator.diagnostics.formats.safe_pickle import is_pickle
from allocator.diagnostics.formats.torch_reader import read_snapshot
from allocator.diagnostics.snapshot import Snapshot
from allocator.diagnostics.trace import Trace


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
) -> Trace | Snapshot:
    with opened(path) as source:
        if not source.head:
            raise BadInput("it is empty")
        if is_pickle(source):
            return read_snapshot(source, device, warn, progress)
        return read_log(source, warn, progress)
