"""Reports a run: its figures as tables, and in its exit status whether only bounds failed."""

import gc
from collections import defaultdict

import pytest
from rich.console import Console
from rich.table import Table

import allocator
from benchmarks.misses import ONLY_BOUNDS_FAILED, PastBoundError

_tables = defaultdict(lambda: defaultdict(dict))
_past_bounds = []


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


def pytest_runtest_makereport(item, call):
    if call.excinfo and call.excinfo.errisinstance(PastBoundError):
        _past_bounds.append(item.nodeid)


def pytest_sessionfinish(session, exitstatus):
    has_run_them_all = exitstatus == pytest.ExitCode.TESTS_FAILED and not session.shouldfail
    if has_run_them_all and session.testsfailed == len(_past_bounds):
        session.exitstatus = ONLY_BOUNDS_FAILED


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
