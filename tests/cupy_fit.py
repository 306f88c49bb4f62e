"""Applies every patch and adapter to the installed CuPy, with no GPU, and fails at a misfit.

It needs CUDA's libraries, and a process of its own: `make fit` runs it on the oldest CuPy that is
supported and on the newest.
"""

# ruff: noqa: E402
import importlib
import warnings
from contextlib import ExitStack

import cupy
import cupyx.scipy.ndimage

from allocator.cupy_patches import Internal, finalizers
from allocator.cupy_patches.libraries import ADAPTERS

warnings.simplefilter("error", RuntimeWarning)
warnings.simplefilter("error", UserWarning)

# A misfit of the memory objects' layout shows as these are imported.
from allocator.cupy_patches import (
    array_argument,
    default_pool,
    escapes,
    graph_drops,
    memory_hooks,
    ndimage,
    peer_copies,
    pinned,
    random_state,
    scalar_operands,
    stream_lives,
    stream_use,
    streams,
    uploads,
)
from allocator.cupy_patches.libraries import cufft_plans, cuts, handles, refusals
from allocator.cupy_patches.libraries.hooks import LibraryHooks
from allocator.heap._fast_path import fill_directly
from allocator.support._driver_table import DriverTable

NEEDS_A_GPU = {Internal.STREAM_STORAGE}
"""CuPy counts the devices as it makes that list. A misfit there only makes allocation slower."""
LIBRARIES = "cublas", "cusolver", "cusparse", "curand"


def apply_the_patches():
    stream_lives.watch(None, None, None)
    hooks = dict.fromkeys(["begin_capture", "end_capture", "wait_event"])
    streams.wrap_methods(cupy.cuda.Stream, hooks)
    streams.current_stream_function()
    Internal.STREAM_CONSTRUCTOR.fits(streams.external_stream(77, 0).ptr == 77)
    graph_drops.watch(cupy.cuda.Graph, DriverTable(lambda *_: 0))
    finalizers.install()
    peer_copies._wrap()
    random_state.before_each_draw(None)
    default_pool.set_default_pool(object())
    default_pool.has_temporary_allocator()
    pinned.set_pinned_pool(cupy.cuda.PinnedMemoryPool(), print)
    memory_hooks._getter.__wrapped__()
    array_argument.reach_of(bytes(8))
    Internal.MEMORY_LAYOUT.fits(fill_directly(True))
    with ExitStack() as stack:
        stream_use.watch(stack)
        stack.enter_context(uploads.offering_to(print))


def apply_the_adapters():
    handles.install(None)
    for adapter in ADAPTERS:
        adapter.install(LibraryHooks(None, None, None, {}))
    refusals.install({})
    package = importlib.import_module("cupy_backends.cuda.libs")
    for name in LIBRARIES:
        for key, value in vars(getattr(package, name)).items():
            is_bare = refusals._is_compiled_function(value)
            assert not is_bare or refusals._QUEUE_NO_WORK.fullmatch(key), f"{name}.{key}"
    cufft_plans.Plans(None).watch(*(kind.__new__(kind) for kind in plan_classes()))
    assert all(hasattr(kind.fft, "__wrapped__") for kind in plan_classes())
    cufft_plans._set_work_area()


def plan_classes():
    return cupy.cuda.cufft.Plan1d, cupy.cuda.cufft.PlanNd


def check_redirected(context, functions):
    """A function that cannot be redirected is left alone in silence."""
    before = [function.__code__ for function in functions]
    with context:
        left = [f.__name__ for f, code in zip(functions, before, strict=True) if f.__code__ is code]
    assert not left, f"these are no longer plain Python functions: {left}"


def apply_the_patches_of_graphed_functions():
    modules = {importlib.import_module(name): names for name, names in cuts._FUNCTIONS.items()}
    pure = [getattr(module, name) for module, names in modules.items() for name in names.split()]
    check_redirected(cuts.cutting(print), pure)
    check_redirected(ndimage.without_reading_back(), [cupyx.scipy.ndimage.affine_transform])
    makers = [cupy.array, cupy.asarray, cupy.asanyarray, cupy.full, cupy.full_like, cupy.copyto]
    check_redirected(scalar_operands.standing_for_numpy([]), makers)
    for name in (*scalar_operands._IN_PLACE, escapes._INTERFACE, "__dlpack__", "__array_ufunc__"):
        assert hasattr(cupy.ndarray, name), name
    assert hasattr(cupy.ElementwiseKernel, "_decide_params_type")


def main():
    checked, fits = set(), Internal.fits

    def counting(internal, verdict):
        checked.add(internal)
        assert verdict, f"{internal.value[0]} does not fit CuPy {cupy.__version__}"
        return fits(internal, verdict)

    Internal.fits = counting
    apply_the_patches()
    apply_the_adapters()
    apply_the_patches_of_graphed_functions()
    unchecked = set(Internal) - checked - NEEDS_A_GPU
    assert not unchecked, f"this program must apply these too: {[x.name for x in unchecked]}"
    print(f"CuPy {cupy.__version__}: every patch fits")


if __name__ == "__main__":
    main()
