"""Lays out small tables as text for a terminal, or as HTML for a notebook.

A table is a list of rows of strings. Its first row is a heading, and its first column holds labels.
The other cells are aligned to the right, as numbers are, unless they are prose.
"""

from collections.abc import Callable
from html import escape

Table = list[list[str]]


def as_text(tables: list[Table], *, is_prose: bool = False) -> str:
    """Return the tables as text, one below the other."""
    return "\n\n".join(_text(each, str.ljust if is_prose else str.rjust) for each in tables)


def as_html(tables: list[Table], *, is_prose: bool = False) -> str:
    """Return the tables as HTML, side by side, with every cell escaped."""
    cell = ' style="text-align:left"' if is_prose else ""
    style = "display:flex;flex-wrap:wrap;gap:2em;align-items:flex-start"
    return f'<div style="{style}">{"".join(_html(each, cell) for each in tables)}</div>'


def _text(table: Table, align: Callable[[str, int], str]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(align, cells, widths)]).rstrip()
        for label, *cells in table
    )


def _html(table: Table, style: str) -> str:
    def row(cells: list[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}{style}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{row(table[0], 'th')}{''.join(row(cells, 'td') for cells in table[1:])}</table>"
