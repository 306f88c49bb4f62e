"""What it takes to map a device's memory in another process."""

from typing import NamedTuple, Protocol


class Export(NamedTuple):
    """A chunk or a page, in a form that can be sent."""

    size: int
    name: str = ""
    """Its backend's own description."""
    file: int | None = None
    """A descriptor, which whoever has the export must close."""


class Exports(Protocol):
    """A RuntimeError says why some memory cannot be exported or opened."""

    backend_name: str

    def identify(self, device: int) -> str:
        """A name for the device that is the same in every process, as its number is not."""

    def export_chunk(self, device: int, address: int) -> tuple[int, Export]:
        """The whole allocation around the address, and where that starts."""

    def export_page(self, device: int, page: int, size: int) -> Export: ...

    def open_chunk(self, device: int, export: Export) -> int: ...

    def close_chunk(self, device: int, address: int, size: int) -> None: ...

    def map_page(self, device: int, address: int, export: Export) -> None:
        """At reserved addresses. The mapping keeps the page alive until `Pages.unmap`."""
