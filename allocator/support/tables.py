"""Lays out small tables, whose first row is a heading and whose first column is labels."""

from html import escape

Table = list[list[str]]


def as_text(tables: list[Table]) -> str:
    return "\n\n".join(map(_text, tables))


def as_html(tables: list[Table]) -> str:
    style = "display:flex;flex-wrap:wrap;gap:2em;align-items:flex-start"
    return f'<div style="{style}">{"".join(map(_html, tables))}</div>'


def _text(table: Table) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in table
    )


def _html(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{row(table[0], 'th')}{''.join(row(cells, 'td') for cells in table[1:])}</table>"
