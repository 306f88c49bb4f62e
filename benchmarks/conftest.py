"""Collects the benchmarks' figures, and prints them as tables at the end of the run."""

import gc
from collections import defaultdict

import pytest
from rich.console import Console
from rich.table import Table

import allocator

_tables = defaultdict(lambda: defaultdict(dict))


@pytest.fixture
def figures():
    """figures[title][row][column] = number"""
    return _tables


@pytest.fixture(autouse=True)
def _no_earlier_allocators():
    """Every allocator that is alive follows each capture, and a cached graph keeps one alive."""
    yield
    allocator.teardown()
    gc.collect()


def pytest_terminal_summary(terminalreporter):
    console = Console(width=130)
    for title, rows in _tables.items():
        columns = list(dict.fromkeys(column for row in rows.values() for column in row))
        table = Table("", *columns, box=None)
        for name, row in rows.items():
            table.add_row(name, *(_format(row.get(column)) for column in columns))
        with console.capture() as captured:
            console.print(table)
        terminalreporter.section(title)
        terminalreporter.write(captured.get())


def _format(value):
    if value is None:
        return "-"
    return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.3f}"
