from collections.abc import Callable

_Ask = Callable[[], tuple[int, int | None]]

class Locator:
    def __init__(self, ask: _Ask) -> None: ...
    def __call__(self) -> tuple[int, int | None]: ...
    def context(self) -> int: ...

class CudaLocator(Locator):
    def __init__(
        self,
        ask: _Ask,
        get_stream: object,
        thread_local: object,
        get_device: int,
        functions: tuple[int, int, int],
    ) -> None: ...
