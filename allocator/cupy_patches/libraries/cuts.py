"""CuPy's functions that return to the host, but are pure and give results of fixed shapes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from allocator.support.patches import redirected

_FUNCTIONS = {
    "cupy.linalg": "eigh eigvalsh eig eigvals svd pinv lstsq matrix_rank cond",
    "cupy.linalg._decomposition": "_qr_batched",
    "cupyx._texture": "affine_transformation",
    "cupyx.scipy.linalg": "expm lu lu_factor lu_solve",
    "cupyx.scipy.sparse.linalg": "spsolve spsolve_triangular",
}


@contextmanager
def cutting(run: Callable[..., Any]) -> Iterator[None]:
    """A module that has not been imported is left alone, since the warm-up did not use it."""
    with ExitStack() as patches:
        for module, names in _FUNCTIONS.items():
            for name in names.split():
                if module in sys.modules:
                    function = getattr(sys.modules[module], name, None)
                    patches.enter_context(redirected(function, partial(partial, run)))
        yield
