"""Replaces the virtual methods of PyTorch's pluggable allocator for which it offers no hook.

The allocator is given a copy of its vtable, in which a slot is known by the symbol that it points
to. So this needs none of PyTorch's headers, and a method whose signature has changed is not found.
"""

import ctypes
import re
from ctypes import c_void_p
from typing import Any

from allocator.integrations.torch import _hooks
from allocator.integrations.torch.patches import Patch
from allocator.support.symbols import symbol_at

_CLASS = "5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"
_CURRENT = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
_SET_ALLOCATOR = "_ZN3c1012SetAllocatorENS_10DeviceTypeEPNS_9AllocatorEh"
_CUDA = 1  # c10::DeviceType
_HEADER = 2  # The words before the first method: an offset, and the type's description.

_RAW_DELETE = "10raw_deleteEPv"
_COPY = "11memcpyAsyncEPviPKvimP11CUstream_stb"
_BY_SIGNATURE = {"9cacheInfoEaPm": "cache_info", _RAW_DELETE: "raw_delete"}
_REFUSALS = {
    "refuse_ipc": "shareIpcHandle|getIpcDevPtr",
    "refuse_checkpoints": "getCheckpointState|setCheckpointPoolState",
    "refuse_inspection": "getDeviceStats|resetAccumulatedStats|resetPeakStats|getMemoryFraction|"
    "getExpandableSegmentSizes|snapshot|recordHistory|attachOutOfMemoryObserver|"
    "attachAllocatorTraceTracker",
}


def patch_allocator(torch: Any) -> None:
    """The current allocator is the pluggable one."""
    current, vtable = Patch.METHODS.symbols(torch, _CURRENT, f"_ZTVN{_CLASS}E")
    if not (allocator := current and c_void_p.from_address(current).value):
        return
    # This is the copy of CUDA's runtime that PyTorch links to, and keeps its errors in.
    (peer_copy,) = Patch.PEER_COPIES.symbols(torch, "cudaMemcpyPeerAsync")
    _replace_methods(c_void_p.from_address(allocator), vtable, peer_copy)
    # Changing the allocator leaves PyTorch's own, unused, as the one that generic code finds.
    if set_allocator := Patch.DEVICE_ALLOCATOR.symbols(torch, _SET_ALLOCATOR)[0]:
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_int8, c_void_p, ctypes.c_uint8)
        prototype(set_allocator)(_CUDA, allocator, 0)


def _replace_methods(pointer: c_void_p, vtable: int, peer_copy: int) -> None:
    word = ctypes.sizeof(c_void_p)
    slots = [*(c_void_p * (symbol_at(vtable).size // word)).from_address(vtable)]
    names = [symbol_at(slot).name.partition(_CLASS)[2] for slot in slots]
    is_whole = pointer.value == vtable + _HEADER * word and _BY_SIGNATURE.keys() <= {*names}
    if not Patch.METHODS.fits(is_whole):
        return
    methods = _hooks.methods(slots[names.index(_RAW_DELETE)])
    if Patch.PEER_COPIES.fits(_COPY in names) and peer_copy:
        slots[names.index(_COPY)] = _hooks.copy_method(slots[names.index(_COPY)], peer_copy)
    for number, name in enumerate(names):
        refusals = (key for key, known in _REFUSALS.items() if re.match(rf"\d+({known})[BE]", name))
        if replacement := _BY_SIGNATURE.get(name) or next(refusals, None):
            slots[number] = methods[replacement]
    copy = (c_void_p * len(slots))(*slots)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(copy))  # PyTorch frees tensors after Python ends.
    pointer.value = ctypes.addressof(copy) + _HEADER * word
