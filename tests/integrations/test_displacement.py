"""Another library gives CuPy its own allocator after `install()`."""

import warnings

import pytest

import allocator
from tests.rigs import run_python

pytestmark = pytest.mark.filterwarnings("ignore:backend=.host")

READINGS = ["stats", "snapshot", "used_bytes", "free_bytes", "total_bytes", "n_free_blocks"]


def theirs(size):
    raise AssertionError("nothing should be allocated")


@pytest.mark.parametrize("reading", READINGS)
def test_the_first_reading_of_the_figures_says_so(cp, reading):
    pool = allocator.install(backend="host")
    cp.cuda.set_allocator(theirs)
    with pytest.warns(RuntimeWarning, match=r"displaced.*test_displacement\.theirs") as caught:
        getattr(pool, reading)()
    assert [each.filename for each in caught] == [__file__]
    for each in READINGS:
        getattr(pool, each)()


def test_what_the_user_meant_to_do_gets_no_warning(cp):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "backend=.host")
        first, second = allocator.install(backend="host"), allocator.install(backend="host")
        with cp.cuda.using_allocator(theirs):
            second.stats()
        cp.cuda.set_allocator(theirs)
        first.stats()
        cp.cuda.set_allocator(second.malloc)
        second.stats()
        allocator.uninstall()
        second.stats()
    assert caught == []


@pytest.mark.parametrize(("ending", "count"), [("", 1), ("pool.stats()", 1), ("uninstall()", 0)])
def test_a_program_that_never_reads_them_is_told_at_its_exit(cp, ending, count):
    pytest.importorskip("rmm")
    source = f"""
        import warnings, cupy
        from allocator import install, uninstall
        from rmm.allocators.cupy import rmm_cupy_allocator

        warnings.filterwarnings("ignore", "backend=.host")
        pool = install(backend="host")
        warnings.showwarning = lambda message, *_: print(message)
        cupy.cuda.set_allocator(rmm_cupy_allocator)
        {ending}
    """
    assert run_python(source).count("Call allocator.install_rmm()") == count
