from allocator.integrations._leases import Borrower

def connect(
    borrower: Borrower,
    error_symbols: tuple[int, ...],
    profiler_symbols: tuple[int, ...],
    set_eval_frame: object,
) -> dict[str, int]: ...
def methods(original_raw_delete: int) -> dict[str, int]: ...
def copy_method(original: int, memcpy_peer_async: int) -> int: ...
