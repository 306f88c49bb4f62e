"""Opens a backend by name, or says why it cannot be had.

The CUDA backend needs CuPy, cuda-bindings and a driver, so it is imported only here, once each has
been checked. Nothing but `why_no_gpu` starts CUDA, which would leave a forked child without a
device.
"""

from allocator.cupy_types import require_cupy
from allocator.device.base import Backend, no_gpu


def open_backend(name: object) -> Backend:
    """Return a backend for "cuda" or "host", or the simulator that the caller has built."""
    if name != "cuda":
        from allocator.device.simulator.backend import SimulatedBackend

        if isinstance(name, SimulatedBackend):
            return name
        if name == "host":
            return SimulatedBackend()
        raise ValueError(f'backend must be "cuda" or "host", got {name!r}')
    require_cupy('backend="cuda"')
    import cupy

    if cupy.cuda.runtime.is_hip:
        raise RuntimeError(
            "this CuPy is built for ROCm, which is not supported. The allocator works only with "
            "NVIDIA's GPUs, so keep CuPy's own pool."
        )
    if tuple(map(int, cupy.__version__.split(".")[:2])) < (14, 1):
        raise ImportError(
            f"CuPy {cupy.__version__} can sort wrongly when memory runs out. Install 14.1 or later."
        )
    try:
        from allocator.device.cuda.backend import CudaBackend
        from allocator.device.cuda.driver import require_driver
    except ImportError as error:
        raise ImportError(
            f'backend="cuda" needs cuda-bindings ({error}). Install this package with the extra '
            "for your CUDA version, [cuda12] or [cuda13]."
        ) from error
    require_driver()
    return CudaBackend()


def why_no_gpu() -> str | None:
    """Return why the CUDA backend cannot be used, or None if it can. This starts CUDA."""
    try:
        return None if open_backend("cuda").devices else str(no_gpu("there is no device"))
    except (ImportError, RuntimeError) as error:
        return str(error)
