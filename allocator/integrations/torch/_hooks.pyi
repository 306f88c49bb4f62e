from allocator.integrations._external import ExternalAllocator

def connect(
    external: ExternalAllocator,
    error_symbols: tuple[int, ...],
    profiler_symbols: tuple[int, ...],
    set_eval_frame: object,
) -> dict[str, int]: ...
def methods(original_raw_delete: int) -> dict[str, int]: ...
def copy_method(original: int, memcpy_peer_async: int) -> int: ...
