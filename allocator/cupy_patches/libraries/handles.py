"""Makes room for a library's handle, whose memory comes from the driver and not an allocator."""

import functools
from collections.abc import Callable
from typing import Any

from allocator.cupy_patches.libraries.loading import when_loaded

_CONSTRUCTORS = {
    "cublas": ["create"],
    "curand": ["createGenerator"],
    "cusolver": ["create", "spCreate"],
    "cusparse": ["create"],
    "cutensor": ["create"],
}

MakeRoom = Callable[[bool], bool]
"""Is told whether a call has failed, and says whether it gave any memory back."""


def install(make_room: MakeRoom) -> None:
    def wrap(names: list[str], module: Any) -> None:
        for name in names:
            setattr(module, name, _with_room(getattr(module, name), make_room))

    for library, names in _CONSTRUCTORS.items():
        when_loaded(library, functools.partial(wrap, names))


def _with_room(create: Callable[..., Any], make_room: MakeRoom) -> Callable[..., Any]:
    @functools.wraps(create)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        make_room(False)  # Some take their memory only at their first use, as all kernels do.
        try:
            return create(*args, **kwargs)
        except RuntimeError:  # A lack of memory has several names, NOT_INITIALIZED among them.
            if not make_room(True):
                raise
        return create(*args, **kwargs)

    return wrapper
