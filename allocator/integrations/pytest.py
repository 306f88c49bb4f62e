"""Runs any test suite under the allocator: `pytest -p allocator.integrations.pytest`.

The plugin installs one allocator for the run, and makes it CuPy's again before each test. After
each test it calls `check()`. In the debug mode a finding fails the test, even if the test caught
the error.

A suite that never allocates proves nothing about the allocator, so the plugin counts allocations,
and fails a run that had none. Under pytest-xdist each worker has its own allocator, and the counts
reach the controller in the tests' reports.

pytest calls the hooks on one thread, so there is no lock.
"""

from collections.abc import Generator
from typing import Any, get_args

import pytest

from allocator.cache.settings import Growth
from allocator.cupy_patches.default_pool import set_default_pool
from allocator.debug.cache import findings_in
from allocator.device.select import why_no_gpu
from allocator.installation import install, uninstall
from allocator.runtime import runtime_of

_PROPERTY = "allocator_allocs"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("allocator")
    group.addoption("--allocator-growth", choices=get_args(Growth), default="chunks")
    group.addoption("--allocator-backend", choices=["cuda", "host"], default="cuda")
    group.addoption("--allocator-debug", action="store_true", help="Catch misuse of GPU memory.")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.help:
        return
    try:
        config.pluginmanager.register(_SuiteHooks(config))
    except (ImportError, RuntimeError) as error:
        raise pytest.UsageError(str(error)) from error
    config.add_cleanup(uninstall)


class _SuiteHooks:
    """The hooks for one run of pytest, which check the allocator and count its allocations."""

    def __init__(self, config: pytest.Config) -> None:
        self._growth = config.getoption("allocator_growth")
        options = {name: config.getoption(f"allocator_{name}") for name in ("backend", "debug")}
        if options["backend"] == "cuda" and (reason := why_no_gpu()):
            raise RuntimeError(reason)
        self._pool = install(growth=self._growth, **options)
        self._counted = self._findings = 0
        self._allocs: list[int] = []
        """The number of allocations in each test, as its report gives it."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        """Make the pool CuPy's allocator again, since an earlier test may have reset it."""
        import cupy

        cupy.cuda.set_allocator(self._pool.malloc)
        set_default_pool(self._pool)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        runtime, before = runtime_of(self._pool), self._findings
        try:
            yield
            self._pool.check()
        finally:
            total = sum(cache.stats().allocs for cache in runtime.open_caches())
            item.user_properties.append((_PROPERTY, total - self._counted))
            self._counted, self._findings = total, findings_in(runtime.open_caches())
        if self._findings > before:
            pytest.fail("the allocator found a misuse of memory during this test", pytrace=False)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "teardown":
            properties: dict[str, Any] = dict(report.user_properties)
            self._allocs.append(properties.get(_PROPERTY, 0))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_worker = hasattr(session.config, "workerinput")
        if self._allocs and not any(self._allocs) and not session.exitstatus and not is_worker:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._allocs:
            seen = f"{sum(self._allocs):,} allocations in {sum(map(bool, self._allocs)):,}"
            verdict = "" if any(self._allocs) else ", so the run proves nothing"
            terminalreporter.write_line(
                f"allocator ({self._growth}): {seen} of {len(self._allocs):,} tests{verdict}"
            )
