"""Patches the deallocator of CuPy's Graph, if that type is still as `_deallocation` expects."""

from types import GetSetDescriptorType

from allocator.backends.cupy_internals import Internal, _deallocation


def watch(graph_type: type, exchange_capture_mode: int) -> bool:
    compiled = isinstance(vars(graph_type).get("graphExec"), GetSetDescriptorType)
    if Internal.GRAPH_DEALLOCATOR.fits(compiled):
        _deallocation.wrap_deallocator(graph_type, exchange_capture_mode)
    return compiled
