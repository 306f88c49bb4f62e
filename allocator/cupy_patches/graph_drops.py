"""Patches the deallocator of CuPy's Graph, if that type is still as `wrap_deallocator` expects."""

from types import GetSetDescriptorType

from allocator.cupy_patches import Internal
from allocator.support._driver_table import DriverTable
from allocator.support._runtime import wrap_deallocator


def watch(graph_type: type, table: DriverTable) -> bool:
    compiled = isinstance(vars(graph_type).get("graphExec"), GetSetDescriptorType)
    if Internal.GRAPH_DEALLOCATOR.fits(compiled):
        wrap_deallocator(graph_type, table)
    return compiled
