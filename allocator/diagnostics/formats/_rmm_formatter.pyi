import numpy as np
from numpy.typing import NDArray

def format_rows(
    events: bytes, utc_offset: int, endings: bytes, starts: NDArray[np.int64]
) -> bytes: ...
