"""Dynamic attributes, which `dynamic="self.t"` names.

Each call takes the attribute's value as it takes a dynamic argument's. In the capture a read of it
gives a `Scalar`, so whatever the function assigns to it is computed afresh by each replay, as an
ordinary number.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from allocator.cupy_types import ndarray
from allocator.functions.dynamic.scalars import is_scalar, value_of
from allocator.functions.python._objects import MISSING, defined_by, own


class Attribute(NamedTuple):
    """A dynamic attribute, in one call."""

    holder: Any
    name: str
    value: Any
    label: str
    """How the user names the holder."""


class Path(NamedTuple):
    """The way from an argument to a dynamic attribute."""

    text: str
    position: int | None
    """The argument's position, unless it can only be passed by keyword."""

    def find(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Attribute | None:
        """None if the argument is left out, or the attribute is not yet a number of its own."""
        argument, *names = self.text.split(".")
        is_positional = self.position is not None and self.position < len(args)
        value = args[self.position or 0] if is_positional else kwargs.get(argument, MISSING)
        if value is MISSING:
            return None
        for name in names:
            holder, value = value, value_of(getattr(value, name, MISSING))
            if value is MISSING:
                kind = type(holder).__name__
                raise ValueError(f"dynamic has {self.text!r}, but {kind} has no attribute {name!r}")
        if value is None or isinstance(value, ndarray):
            return None
        if type(value) is not float and not is_scalar(value):
            kind = type(value).__name__
            raise TypeError(f"the dynamic attribute {self.text} must be a number, got {kind}")
        if isinstance(holder, (type, ModuleType)):
            raise TypeError(f"dynamic has {self.text!r}, which is a class's or a module's")
        if value_of(own(holder, name)) is value:
            return Attribute(holder, name, value, self.text.rpartition(".")[0])
        if defined_by(type(holder), name) is value:  # It is the class's default.
            return None
        raise TypeError(
            f"dynamic has {self.text!r}, which is computed at each read, as a property is. Name "
            "the attribute that holds its value."
        )
