from collections.abc import Iterator

from allocator.support.call_sites import Stack

class Parser:
    events: bytearray
    lines: bytearray
    stacks: list[Stack]
    line: int
    def __init__(self, headings: list[str], delimiter: str) -> None: ...
    def parse(self, reader: Iterator[list[str]], text: object) -> None: ...
