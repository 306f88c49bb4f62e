from typing import Final

class BaseMemory:
    ptr: int
    size: int
    device_id: int

class MemoryPointer:
    def __init__(self, mem: BaseMemory, offset: int) -> None: ...
    ptr: Final[int]
    device_id: Final[int]
    mem: Final[BaseMemory]
