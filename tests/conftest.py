import ctypes
import gc

import pytest
from hypothesis import HealthCheck, settings

import allocator
from allocator.graphs.registry import registry
from tests import pluggable
from tests.arrays import arrays_for
from tests.rigs import CudaRig, HostRig, MiB

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def pytest_configure():
    """Have malloc keep NumPy's temporaries, whose page faults nearly double a simulated kernel."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 256 * MiB)
    libc.mallopt(M_MMAP_THRESHOLD, 32 * MiB)


def _checked(rig, growth):
    rig.growth = growth
    yield rig
    allocator.teardown()
    rig.synchronize()
    for pool in rig.pools:
        pool.check()
    rig.pools.clear()


def pytest_generate_tests(metafunc):
    """A test with a rig runs in both growth modes, unless it or its file names the modes."""
    if "growth" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("growth")
        metafunc.parametrize("growth", marker.args if marker else ["chunks", "virtual"])


@pytest.fixture(
    params=[HostRig, pytest.param(CudaRig, marks=pytest.mark.gpu)], ids=["host", "cuda"]
)
def rig(request, growth):
    """Runs the test on each backend, and checks every allocator that it made."""
    yield from _checked(request.param(), growth)


@pytest.fixture
def host(growth):
    yield from _checked(HostRig(), growth)


@pytest.fixture
def cp():
    """CuPy, with its own allocator put back afterwards."""
    cupy = pytest.importorskip("cupy")
    original = cupy.cuda.get_allocator()
    yield cupy
    allocator.uninstall()
    cupy.cuda.set_allocator(original)


@pytest.fixture
def xp(rig, cp):
    """Array functions for the rig's backend, with `rig.pools[0]` as CuPy's allocator."""
    rig.current_pool()
    return arrays_for(rig, cp)


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return pluggable.build(tmp_path_factory.mktemp("pluggable"))


@pytest.fixture
def connect(library, host):
    """Makes a stand-in for PyTorch, over a new allocator on the host backend."""
    return lambda **options: pluggable.Torch(library, host, host.pool(**options))


@pytest.fixture
def no_gc():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True)
def _warn_afresh():
    """Each warning is given once in a process."""
    registry.warned.clear()
