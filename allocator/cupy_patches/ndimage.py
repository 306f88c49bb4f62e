"""Keeps `ndimage.affine_transform` from reading back an offset, as it does under `rotate`."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from inspect import signature
from typing import Any

from allocator.cupy_types import ndarray
from allocator.support.patches import redirected


def without_reading_back() -> AbstractContextManager[None]:
    """Every thread sees this, and gets the same results."""
    function = getattr(sys.modules.get("cupyx.scipy.ndimage"), "affine_transform", None)
    return redirected(function, partial(partial, _affine_transform))


def _affine_transform(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """It also takes the offset as the last column of the matrix, and leaves that on the device."""
    import cupy

    given = signature(original).bind(*args, **kwargs).arguments
    image, matrix, offset = map(given.get, ("input", "matrix", "offset"))
    if isinstance(image, ndarray) and isinstance(matrix, ndarray) and isinstance(offset, ndarray):
        is_square = offset.shape == (image.ndim,) and matrix.shape == offset.shape * 2
        if is_square and not given.get("texture_memory"):
            given |= {"matrix": cupy.column_stack([matrix, offset]), "offset": 0.0}
    return original(**given)
