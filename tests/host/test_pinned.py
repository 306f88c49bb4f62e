"""`install(pinned=...)`: the pinned pool, and uploads that are staged in pieces."""

import pickle
import warnings

import numpy as np
import pytest

import allocator
from tests.arrays import arrays_for
from tests.rigs import KiB, MiB

pytestmark = pytest.mark.growth("chunks")


@pytest.fixture
def install(rig, cp):
    def install(pinned):
        allocator.install(backend=rig.backend, pinned=pinned)
        return cp.get_default_pinned_memory_pool()

    return install


def test_it_takes_what_is_asked_and_splits_and_trims(cp, install):
    pool = install("1GiB")
    block = cp.cuda.alloc_pinned_memory(129 * MiB)
    assert pool.stats().reserved_bytes == pool.total_bytes() == 130 * MiB
    del block
    blocks = [cp.cuda.alloc_pinned_memory(size * MiB) for size in (50, 30, 50)]
    stats = pool.stats()
    assert (stats.driver_allocs, stats.allocated_bytes, stats.limit_bytes) == (
        1,
        130 * MiB,
        1 << 30,
    )
    del blocks[1:]
    assert (pool.trim(), pool.n_free_blocks(), pool.free_bytes()) == (0, 1, 80 * MiB)
    blocks.clear()
    assert (pool.trim(), pool.total_bytes()) == (130 * MiB, 0)
    assert cp.cuda.alloc_pinned_memory(0).ptr == 0


def test_past_the_limit_an_explicit_array_gets_a_clear_error(cp, install):
    import cupyx

    pool = install("8MiB")
    cupyx.empty_pinned(3 * MiB, "b")  # Its idle chunk makes way.
    kept = cupyx.zeros_pinned(7 * MiB, "b")
    for size in (2 * MiB, 9 * MiB, 1 << 62):
        with pytest.raises(allocator.OutOfMemoryError, match=r"limit is 8\.00 MiB") as caught:
            cupyx.empty_pinned(size, "b")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert pool.stats().peak_reserved_bytes <= 8 * MiB
    assert not kept.any()


def test_uninstalling_puts_cupy_s_pool_back_and_arrays_stay(rig, cp, install):
    import cupyx

    original = cp.get_default_pinned_memory_pool()
    install("8MiB")
    kept = cupyx.zeros_pinned(MiB)
    assert install("10%") is not original
    assert install(None) is original
    install(0)
    allocator.uninstall()
    assert cp.get_default_pinned_memory_pool() is original
    assert not kept.any()


@pytest.mark.parametrize("value", [True, -1, "much"])
def test_a_bad_limit_is_named(cp, value):
    with pytest.raises((TypeError, ValueError), match="pinned"):
        allocator.install(backend="host", pinned=value)


class ArrayLike:
    def __array__(self, dtype=None, copy=None):
        return np.arange(300_000, dtype=dtype)


def cube():
    return np.arange(3 * 500 * 200.0).reshape(3, 500, 200)


SOURCES = {
    "flat": lambda: (np.arange(1_000_003), {}),
    "rows wider than a piece": lambda: (cube(), {}),
    "Fortran": lambda: (np.asfortranarray(cube()), {}),
    "to Fortran": lambda: (cube(), {"order": "F"}),
    "to C": lambda: (cube().T, {"order": "C"}),
    "strided": lambda: (cube()[::-1, ::2].transpose(1, 0, 2), {}),
    "broadcast": lambda: (np.broadcast_to(np.arange(1000), (500, 1000)), {}),
    "cast": lambda: (cube(), {"dtype": "i4"}),
    "big-endian": lambda: (cube().astype(">f4"), {}),
    "complex": lambda: (cube() * 1j, {"ndmin": 5, "blocking": True}),
    "list of arrays": lambda: (list(cube().reshape(1500, 200)), {}),
    "list of large arrays": lambda: (tuple(cube()), {"dtype": "f4"}),
    "list of mixed arrays": lambda: ([cube().astype("i4"), cube()], {"order": "F"}),
    "numbers": lambda: (cube().tolist(), {}),
    "array-like": lambda: (ArrayLike(), {}),
}


@pytest.mark.parametrize("name", SOURCES)
def test_an_upload_is_staged_within_the_limit(rig, cp, install, name):
    source, options = SOURCES[name]()
    expected = np.array(source, **{k: v for k, v in options.items() if k != "blocking"})
    if name == "strided":
        expected = np.ascontiguousarray(expected)  # CuPy keeps no order but C's and Fortran's.
    pool = install("1MiB")
    with warnings.catch_warnings(), rig.new_stream():
        warnings.simplefilter("error")
        rig.stall()
        array = cp.array(source, **options)
        for each in source if isinstance(source, (list, tuple)) else [source]:
            if isinstance(each, np.ndarray) and each.flags.writeable:
                each[...] = 0
        found = arrays_for(rig, cp).asnumpy(array)
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
    assert array.flags.f_contiguous == expected.flags.f_contiguous or name == "broadcast"
    assert (found == expected).all()
    assert 0 < pool.stats().peak_reserved_bytes <= MiB
    assert pool.stats().allocated_bytes == 0


def test_with_room_in_the_pool_an_upload_does_not_wait(rig, cp, install):
    install("256MiB")
    source = np.arange(5 * MiB)
    cp.asarray(source)
    with rig.without_waiting():
        array = cp.asarray(source)
    assert (arrays_for(rig, cp).asnumpy(array) == source).all()


@pytest.mark.parametrize("count", [100, MiB])
def test_an_upload_works_while_explicit_arrays_fill_the_pool(rig, cp, install, count):
    install("2MiB")
    kept = cp.cuda.alloc_pinned_memory(2 * MiB)
    arrays = [cp.asarray(np.arange(count)), cp.asarray([np.arange(count)] * 2)]
    assert all((arrays_for(rig, cp).asnumpy(each) == np.arange(count)).all() for each in arrays)
    assert kept.ptr


@pytest.mark.parametrize("mode", ["relaxed", "global"])
def test_growing_and_trimming_spare_a_capture(rig, cp, install, mode):
    pinned, pool = install("8MiB"), cp.get_default_memory_pool()
    x = rig.filled(pool, MiB, 1)
    with allocator.capture(mode=mode) as graph:
        for size in (5, 6, 7):
            cp.cuda.alloc_pinned_memory(size * MiB)
        y = rig.chain(pool, x, MiB)
        assert pinned.trim() >= 7 * MiB
    graph.launch()
    assert rig.holds(y, MiB, 4)


@pytest.mark.gpu
def test_cupy_s_own_uploads_share_the_pool(cp):
    import cupyx

    allocator.install(pinned="1MiB")
    sources = [np.full(KiB, number) for number in range(1000)]
    assert [int(each[-1]) for each in [*map(cp.asarray, sources)]] == [*range(1000)]
    pinned = cupyx.zeros_pinned(100 * KiB)
    assert not cp.asarray(pinned).any()
    assert cp.asarray(3.0).ndim == 0
    assert cp.asarray(array := cp.ones(MiB)) is array
    with pytest.raises(ValueError, match="Unsupported dtype"):
        cp.asarray(np.zeros(MiB, object))
    fast = allocator.graphed(lambda x: x + cp.asarray(np.arange(4.0)))
    assert [fast(cp.ones(4)).tolist() for _ in range(4)] == [[1, 2, 3, 4]] * 4
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cp._util.PerformanceWarning)
        assert int(array[np.arange(MiB)].sum()) == MiB  # Compiled code uploads the indices.
