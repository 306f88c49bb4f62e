"""A kernel's arguments have uninitialised bytes, which a graphed function must not rely on."""

import struct

import numpy as np
import pytest

import allocator
from allocator import graphed, pure
from allocator.cupy_types import MemoryPointer, UnownedMemory
from allocator.device.capture_api import LIKELY_INTEGER, ScanResult, may_be_an_integer
from allocator.functions.capture import history, stand_ins
from tests.rigs import GiB, KiB, MiB

LENGTH = 256


def struct_kernel(cp, fields, layout, value):
    """Return a launcher of a kernel that takes a struct, and stores a value at its `out`.

    It also has an argument like a CArray, as CuPy's generated kernels do.
    """
    code = f"""
    struct S {{ {fields} }};
    struct CArray {{ long long data, size, shape, stride; }};
    extern "C" __global__ void k(S s, CArray) {{ int i = threadIdx.x; s.out[i] = {value}; }}"""
    (kernel := cp.RawKernel(code, "k")).compile()

    def launch(*words):
        packed = struct.pack(f"<{layout}", *words), struct.pack("4q", 0, 1, 1, 1)
        kernel((1,), (LENGTH,), tuple(np.frombuffer(each, f"V{len(each)}") for each in packed))

    return launch


def test_an_argument_where_a_stale_address_points_needs_no_graph_of_its_own(xp, rig):
    @graphed
    def fast(x):
        name_stale_address(x)
        return xp.add(x, x)

    arrays = [xp.asarray(np.full(64 * KiB, n, "f")) for n in range(7)]
    stale = arrays.pop(5).data.ptr + 200 * KiB
    name_stale_address = pure(lambda x: rig.add(x.data.ptr, stale, 0, 0))
    assert [xp.asnumpy(fast(x[:4]))[0] for x in arrays[:3]] == [0, 2, 4]
    later = [xp.asarray(np.full(4 * KiB, 9, "f")) for _ in range(400)]
    (there,) = [x for x in later if 0 <= stale - x.data.ptr < x.nbytes]
    assert (xp.asnumpy(fast(there[:4]))[0], fast.stats().captures) == (18, 1)


@pytest.mark.gpu
def test_an_arguments_address_in_an_indexer_does_not_tie_the_graph_to_it(cp, growth):
    def step(x):
        fill(y := cp.empty_like(x))
        return x + y

    allocator.install(growth=growth)
    launch = struct_kernel(cp, "long long size, rows, cols; void* stale; float* out;", "qqqQQ", "1")
    arrays = [cp.full(LENGTH, n, "f") for n in range(8)]
    stale, fast = arrays[1].data.ptr, graphed(step)
    fill = pure(lambda y: launch(LENGTH, 16, 16, stale, y.data.ptr))
    assert [float(fast(x)[0]) for x in arrays] == [*range(1, 9)]
    assert fast.stats().captures == 1


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:A graph uses device memory")
@pytest.mark.parametrize("length", [LENGTH, MiB], ids=["small", "large"])
@pytest.mark.parametrize("number", [0, 1, 4096, 0x4000_0000, -0x4000_0000, -0x8000_0000])
def test_a_field_before_half_of_an_old_pointer_keeps_its_value(cp, growth, length, number):
    """The large numbers are the bits of the floats 2, -2 and -0.

    The false address may by chance be in memory that is not the allocator's, which gives a warning.
    """

    @pure
    def store_number(x):
        y = cp.zeros(length, "i")
        launch(number, x.data.ptr >> 32, number, y.data.ptr >> 32, y.data.ptr)
        return y

    allocator.install(growth=growth)
    launch = struct_kernel(cp, "int a, pad, b, pad2; int* out;", "iIiIQ", "i % 2 ? s.a : s.b")
    functions = [graphed(lambda x: store_number(x)) for _ in range(4)]
    inputs = [cp.zeros(length, "i") for _ in range(4)]
    results = [fast(x) for fast in functions for x in inputs]
    assert [each[:2].tolist() for each in results] == [[number, number]] * 16
    assert [fast.stats().replays for fast in functions] == [2] * 4


@pytest.mark.gpu
def test_a_word_that_may_be_an_integer_is_never_patched(cp, monkeypatch):
    from allocator.device.cuda import nodes

    allocator.install()
    launch = struct_kernel(cp, "float* in; float* out;", "QQ", "s.in[i] + 1")
    add_one = pure(lambda x, y: launch(x.data.ptr, y.data.ptr))
    monkeypatch.setattr(nodes, "may_be_an_integer", lambda _: True)
    arrays = [cp.full(LENGTH, n, "f") for n in range(5)]
    in_struct, bare = graphed(lambda x: add_one(x, x)), graphed(lambda x: x[::2] + x[:128])
    with pytest.warns(RuntimeWarning, match="runs eagerly.*may be an address or an integer"):
        [*map(in_struct, arrays)]
    assert [float(bare(x)[0]) for x in arrays] == [2, 4, 6, 8, 10]
    assert (in_struct.stats().replays, bare.stats().replays) == (0, 3)


@pytest.mark.parametrize("module", [stand_ins, history])
def test_a_function_replays_when_its_blocks_begin_at_such_addresses(xp, monkeypatch, module):
    monkeypatch.setattr(module, "may_be_an_integer", lambda _: True)
    fast = graphed(lambda x: xp.add(xp.multiply(x, 2), 1))
    results = [fast(x) for x in [xp.asarray(np.full(LENGTH, n, "f")) for n in range(5)]]
    assert [xp.asnumpy(y)[-1] for y in results] == [1, 3, 5, 7, 9]
    assert fast.stats().replays == 3


@pytest.mark.parametrize("offset", [0, 512, -512, LIKELY_INTEGER - 512, -LIKELY_INTEGER])
def test_a_block_to_patch_moves_off_a_multiple_of_4_gib(monkeypatch, offset):
    """The second allocation gets the same address as the first."""
    address, sizes = 0x7F12 * 4 * GiB + offset, []
    pointer = MemoryPointer(UnownedMemory(address, MiB, None, 0), 0)
    monkeypatch.setattr(stand_ins, "alloc", lambda size: sizes.append(size) or pointer)
    found = stand_ins.alloc_patchable(KiB).ptr
    assert (may_be_an_integer(address), may_be_an_integer(found)) == (True, False)
    assert found + KiB <= address + sizes[-1]


@pytest.mark.gpu
def test_rebind_never_changes_a_zero_before_half_of_an_old_pointer(cp):
    allocator.install()
    whole, new = cp.zeros(4 * GiB + MiB, "B"), cp.zeros(LENGTH, "i")
    old = whole[-whole.data.ptr % (4 * GiB) :][: new.nbytes].view("i")
    launch = struct_kernel(cp, "int a, pad; int* out;", "iIQ", "s.a + 7")
    with allocator.capture() as graph:
        launch(0, old.data.ptr >> 32, old.data.ptr)
    with pytest.raises(ValueError, match="cannot be told from an integer"):
        graph.rebind(old, new)
    graph.launch()
    assert (int(old[0]), int(new[0])) == (7, 0)


@pytest.mark.parametrize("offset", [0, 64, 2 * LIKELY_INTEGER])
@pytest.mark.parametrize("is_in_struct", [False, True])
def test_rebind_refuses_a_word_that_may_be_an_integer(cp, offset, is_in_struct):
    from allocator.device.cuda import nodes
    from allocator.graphs.rebind import _uses_to_move

    start = 0x7F12 * 4 * GiB
    old, new = (
        cp.ndarray(MiB, "B", MemoryPointer(UnownedMemory(at, MiB, None, 0), 0))
        for at in (start, start + GiB)
    )
    argument = struct.pack("<Q", address := start + offset) + (b"\xff" * 16) * is_in_struct
    uses = [*nodes.uses_in(1, nodes.KINDS.index("Kernel"), [argument], {address})]
    scan = ScanResult({address}, uses=uses)
    if is_in_struct and offset < LIKELY_INTEGER:
        with pytest.raises(ValueError, match="cannot be told from an integer"):
            _uses_to_move(scan, old, new, bool)
    else:
        assert [use.address for use in _uses_to_move(scan, old, new, bool)] == [address]
