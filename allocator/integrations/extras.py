"""Imports an optional library, with an error that names the extra which installs it."""

import importlib
from typing import Any


def require(module: str, *, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = f"Install this package with the extra {extra}."
        raise ImportError(f"{module} could not be imported ({error}). {remedy}") from error
