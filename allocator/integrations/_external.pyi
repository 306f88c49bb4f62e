from allocator.support._driver_table import DriverTable

class ExternalAllocator:
    def __init__(self, client: object, table: DriverTable) -> None: ...
