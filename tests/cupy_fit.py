"""Applies every row of the table to the installed CuPy, with no GPU, and fails at a misfit.

It also compares CuPy's modules and classes before and after, and fails if an attribute has changed
other than through a row, or if a row lists a target that was never replaced.

It needs CUDA's libraries, and a process of its own: `make fit` runs it on the oldest CuPy that is
supported and on the newest.
"""

# ruff: noqa: E402
import importlib
import pkgutil
import re
import sys
import warnings
from contextlib import ExitStack
from types import ModuleType, SimpleNamespace

import cupy

warnings.simplefilter("error", RuntimeWarning)
warnings.simplefilter("error", UserWarning)

# A misfit of the memory objects' layout shows as these are imported.
from allocator.cupy_patches import (
    LIBRARIES,
    Internal,
    default_pool,
    escapes,
    host_copies,
    libraries,
    memory_hooks,
    operands,
    peer_copies,
    streams,
    uploads,
)
from allocator.cupy_patches.libraries import cufft, handles, routines
from allocator.heap._fast_path import fill_directly
from allocator.support._driver_table import DriverTable

NEEDS_A_GPU = {Internal.STREAM_STORAGE}
"""CuPy counts the devices as it makes that list. A misfit there only makes allocation slower."""
LOADED_FIRST = "cublas", "cusparse"
LOADED_LATER = "cusolver", "curand"
"""The patches must reach both a library that is loaded already, and one that is loaded later."""
NOT_IN_EVERY_CUPY = {"_use_nvmath", "_maybe_nvmath"}
NOT_INSTALLED = ("torch", "numba", f"{LIBRARIES}.cutensor")


def load(library):
    """CuPy finds the shared object only if its module is asked for in this way."""
    return getattr(importlib.import_module(LIBRARIES), library)


def apply_the_permanent_patches():
    streams.watch_lives(None, None, None)
    hooks = dict.fromkeys(["begin_capture", "end_capture", "wait_event"])
    streams.wrap_methods(cupy.cuda.Stream, hooks, {})
    streams.current_stream_function()
    streams.take_host_functions(SimpleNamespace())
    Internal.STREAM_CONSTRUCTOR.fits(streams.external_stream(77, 0).ptr == 77)
    streams.watch_graph_drops(cupy.cuda.Graph, DriverTable(lambda *_: 0))
    peer_copies._wrap()
    escapes.before_each_draw(None)
    default_pool.set_default_pool(object())
    default_pool.has_temporary_allocator()
    default_pool.set_pinned_pool(cupy.cuda.PinnedMemoryPool(), print)
    memory_hooks._getter.__wrapped__()
    operands.reach_of(bytes(8))
    Internal.KERNEL_TYPES.fits()
    Internal.MEMORY_LAYOUT.fits(fill_directly(True))


def apply_the_adapters():
    handles.watch_handles(None, None, None)
    libraries.install_adapters(routines.LibraryHooks(None, None, None, {}))
    libraries.guard_captures({})
    libraries.hold_back_disturbances(None)
    for library in (*LOADED_FIRST, *LOADED_LATER):
        for name, value in vars(load(library)).items():
            is_bare = routines._is_compiled_function(value)
            assert not is_bare or routines._QUEUE_NO_WORK.fullmatch(name), f"{library}.{name}"
    assert cupy.cuda.cufft.Plan1d.fft.__wrapped__
    cufft._set_work_area()


def apply_the_temporary_patches(stack):
    launch = type("_LaunchConfiguration", (), {"__call__": print})
    sys.modules["numba.cuda.dispatcher"] = SimpleNamespace(_LaunchConfiguration=launch)
    stack.enter_context(escapes.confining(None, object()))
    stack.enter_context(escapes.reporting_to(None))
    del sys.modules["numba.cuda.dispatcher"]
    stack.enter_context(escapes.watching_downloads(lambda _: print))
    stack.enter_context(uploads.offering_to(print))
    stack.enter_context(host_copies.capturing(print))
    stack.enter_context(libraries.cutting(print))
    stack.enter_context(operands.standing_for_numpy([]))


def targets(row, kind):
    """Yield the path, the owner and each name or pattern of a row's targets."""
    for path, names in getattr(row.value, kind).items():
        if not path.startswith(NOT_INSTALLED):
            paths = [path.replace("*", each) for each in (*LOADED_FIRST, *LOADED_LATER)]
            for each in dict.fromkeys(paths):
                yield from ((each, pkgutil.resolve_name(each), name) for name in names.split())


def state_of_cupy():
    """Return each attribute of CuPy's modules and classes, with its code if it is a function."""
    owners = [m for name, m in sys.modules.copy().items() if name.startswith("cupy") and m]
    kinds = [each for m in owners for each in vars(m).values() if isinstance(each, type)]
    owners += {kind for kind in kinds if str(kind.__module__).startswith("cupy")}
    return {
        (owner, name): (value, getattr(value, "__code__", None) if callable(value) else None)
        for owner in owners
        for name, value in vars(owner).items()
        if not isinstance(value, ModuleType) and name != "__warningregistry__"
    }


def is_same_owner(listed, patched):
    """A row may list a class whose method is patched in the base that defines it."""
    return listed is patched or patched in getattr(listed, "__mro__", ())


def spy_on_the_table():
    """Return the rows that get checked, and the row, owner and name of each patch applied."""
    checked, applied = set(), []
    report = Internal.report

    def counting(row, verdict):
        checked.add(row)
        assert verdict, f"{row.value.what} does not fit CuPy {cupy.__version__}"
        return report(row, verdict)

    def noting(method):
        def apply(row, owner, name, value):
            applied.append((row, owner, name))
            return method(row, owner, name, value)

        return apply

    Internal.report = counting
    for name in ("put", "put_on_compiled_class", "patched", "redirected"):
        setattr(Internal, name, noting(getattr(Internal, name)))
    return checked, applied


def check_that_only_rows_changed_cupy(before, after, applied):
    patched = {(owner, name) for _, owner, name in applied}
    swapped = {id(before[each][0]) for each in patched & before.keys()}
    known = {owner for owner, _ in before}
    for (owner, name), (value, code) in after.items():
        old, old_code = before.get((owner, name), (None, None))
        if owner in known and (owner, name) not in patched:
            assert value is old, f"{owner}.{name} was replaced other than through the table"
            assert code is old_code or id(value) in swapped, f"{owner}.{name} has other code"


def check_the_targets_of(row, applied):
    listed = [*targets(row, "replaces")]
    done = [(owner, name) for each, owner, name in applied if each is row]

    def matches(target, patch):
        return is_same_owner(target[1], patch[0]) and re.fullmatch(target[2], patch[1])

    for target in listed:
        is_applied = any(matches(target, patch) for patch in done)
        is_optional = target[2] in NOT_IN_EVERY_CUPY or row is Internal.LIBRARY_REFUSALS
        assert is_applied or is_optional, f"{row} never replaced {target}"
    if listed:
        for patch in done:
            assert any(matches(target, patch) for target in listed), f"{row} does not list {patch}"
    for path, owner, name in targets(row, "uses"):
        assert hasattr(owner, name), f"{path} has no {name}"


def main():
    checked, applied = spy_on_the_table()
    for path in (path for row in Internal for path in row.value.replaces):
        if not path.startswith((*NOT_INSTALLED, LIBRARIES)):
            pkgutil.resolve_name(path)
    for library in LOADED_FIRST:
        load(library)
    before = state_of_cupy()
    apply_the_permanent_patches()
    apply_the_adapters()
    with ExitStack() as stack:
        apply_the_temporary_patches(stack)
        check_that_only_rows_changed_cupy(before, state_of_cupy(), applied)
    unchecked = set(Internal) - checked - NEEDS_A_GPU
    assert not unchecked, f"this program must apply these too: {[x.name for x in unchecked]}"
    for row in Internal:
        check_the_targets_of(row, applied)
    print(f"CuPy {cupy.__version__}: every patch fits")


if __name__ == "__main__":
    main()
