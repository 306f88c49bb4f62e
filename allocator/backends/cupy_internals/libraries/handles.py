"""Makes room for a library's handle, whose memory comes from the driver and not from an allocator.

CuPy imports each library when it is first needed, and looks up the function at each call.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from allocator.backends.cupy_internals import Internal

_PACKAGE = "cupy_backends.cuda.libs"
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
    package: Any = importlib.import_module(_PACKAGE)
    if not Internal.LIBRARY_HANDLES.fits("__getattr__" in vars(package)):
        return
    load, left = package.__getattr__, dict(_CONSTRUCTORS)

    def wrap_loaded() -> None:
        for library in list(left):
            module = sys.modules.get(f"{_PACKAGE}.{library}")
            if all(hasattr(module, name) for name in _CONSTRUCTORS[library]):
                for name in left.pop(library, ()):
                    setattr(module, name, _with_room(getattr(module, name), make_room))

    def __getattr__(name: str) -> object:
        module = load(name)
        wrap_loaded()
        return module

    package.__getattr__ = __getattr__
    wrap_loaded()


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
