"""A graphed function may ask whether an array has an interface, but not take its address."""

import ctypes
from contextlib import suppress

import pytest

from allocator.cupy_patches import escapes

INTERFACE = "__cuda_array_interface__"
FIELDS = {"shape": (3,), "typestr": "<f4", "data": (1 << 40, False), "version": 3}


class Listener:
    def __init__(self):
        self.refusals = []

    def refuse(self, what):
        self.refusals.append(what)
        raise RuntimeError(what)


def array(*, is_capturing=False):
    originals = {INTERFACE: property(lambda _: dict(FIELDS)), "__dlpack__": lambda *_, **__: "it"}
    exports = {
        name: escapes._export(lambda _: is_capturing, name, original)
        for name, original in originals.items()
    }
    return type("Array", (), exports)()


@pytest.fixture
def listener():
    with escapes.reporting_to(listener := Listener()):
        yield listener


def from_c(interface):
    """Look the address up as PyTorch does."""
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
    return get(("PyDict_GetItemWithError", ctypes.pythonapi))(interface, "data")


def test_asking_about_the_interface_is_allowed(listener):
    assert hasattr(array(), INTERFACE)
    assert getattr(array(), INTERFACE, None)["shape"] == (3,)
    assert listener.refusals == []


@pytest.mark.parametrize(
    "take",
    [
        lambda interface: interface["data"],
        lambda interface: interface.get("data"),
        lambda interface: {**interface}["data"],
        lambda interface: [value for key, value in interface.items() if key == "data"],
        from_c,
    ],
)
def test_taking_the_address_is_refused_even_if_the_error_is_caught(listener, take):
    interface = getattr(array(), INTERFACE)
    with suppress(RuntimeError):
        take(interface)
    assert len(listener.refusals) == 1
    assert FIELDS["data"] not in interface.values()


def test_dlpack_is_refused_unless_it_is_given_a_stream(listener):
    assert array().__dlpack__(stream=77) == "it"
    with pytest.raises(RuntimeError, match="hands an array to another library"):
        array().__dlpack__()


def test_the_interface_is_whole_where_the_consumer_cannot_escape(listener):
    assert getattr(array(is_capturing=True), INTERFACE) == FIELDS
    with escapes.reporting_to(None):
        assert getattr(array(), INTERFACE) == FIELDS
