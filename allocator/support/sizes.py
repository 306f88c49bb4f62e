"""Parses and formats sizes in bytes.

A setting may be a whole number, text with a unit such as "512MiB" or "2 GB", or a share such as
"80%". A share stays a `Fraction` until a device's capacity is known, since settings are checked
before any device is opened. No float is used in parsing, so large sizes are exact.

There is no state, and so no lock.
"""

import operator
import re
from fractions import Fraction
from typing import SupportsIndex

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
LARGEST_SIZE = (1 << 63) - 1
DRIVER_PAGE = 2 * MiB
"""The driver aligns a chunk of this size or more to it, and any other chunk to 512 bytes."""

SizeLike = SupportsIndex | str
Size = int | Fraction
"""A number of bytes, or a share of the device's memory."""

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}
_TEXT = re.compile(r"\s*(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*([a-z]*|%)\s*", re.ASCII)
_EXAMPLES = 'a whole number of bytes, or text such as "512MiB", "2 GB" or "80%"'


def parse_size(name: str, value: object) -> Size:
    """Return the size that a value stands for. An error calls the value `name`."""
    if isinstance(value, str):
        size = _parse_text(name, value)
    elif isinstance(value, SupportsIndex) and not isinstance(value, bool):
        size = operator.index(value)
    else:
        raise TypeError(f"{name} must be {_EXAMPLES}, got {value!r}")
    if not 0 <= size <= LARGEST_SIZE:
        raise ValueError(f"{name} is out of range (0 to 2**63 bytes): {value!r}")
    return size


def _parse_text(name: str, text: str) -> Size:
    match = _TEXT.fullmatch(text.lower())
    if not match:
        raise ValueError(f"{name} must be {_EXAMPLES}, got {text!r}")
    number, unit = Fraction(match[1]), match[2]
    if unit == "%":
        if number > 100:
            raise ValueError(f"{name} cannot be over 100%, got {text!r}")
        return number / 100
    if unit not in _UNITS:
        raise ValueError(
            f"{name} has an unknown unit in {text!r}: use B, kB, MB, GB, TB, KiB, MiB, GiB or TiB"
        )
    size = number * _UNITS[unit]
    if size.denominator > 1 and (size < 1 or _UNITS[unit] == 1):
        raise ValueError(f"{name} must be {_EXAMPLES}, got {text!r}")
    return int(size)


def in_bytes(size: Size, total: int) -> int:
    """Turn a share of `total` into bytes. Only zero gives zero, which can mean "no limit"."""
    if isinstance(size, int):
        return size
    return max(int(size * total), 1) if size else 0


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def format_size(size: int) -> str:
    """Return a size for people to read, to three significant figures."""
    for unit, name in ((GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")):
        if (value := float(f"{size / unit:.3g}")) >= 1:
            return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f} {name}"
    return f"{size} B"
