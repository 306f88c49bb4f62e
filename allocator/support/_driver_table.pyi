from collections.abc import Callable

class DriverTable:
    def __init__(self, address_of: Callable[[str, int], int]) -> None: ...
