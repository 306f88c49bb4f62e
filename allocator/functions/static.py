"""The names of a graphed function's arguments, and which are static however they are passed."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from allocator.functions.capture_errors import name_of

Static = int | str | Iterable[int | str]


def positional_names(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (ValueError, TypeError):
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def positions_and_names(fn: Callable[..., Any], static: Static) -> dict[int | str, int | str]:
    """Each way in which a static argument can be passed, with what to call it."""
    wanted = (
        list(static) if isinstance(static, Iterable) and not isinstance(static, str) else [static]
    )
    if any(isinstance(each, bool) or not isinstance(each, (int, str)) for each in wanted):
        raise TypeError(f"static must be names or positions of arguments, got {static!r}")
    try:
        parameters = list(inspect.signature(fn).parameters.values()) if wanted else []
    except ValueError:
        return {each: each for each in wanted}
    positional = positional_names(fn) if wanted else []
    kinds = {each.kind for each in parameters}
    found: dict[int | str, int | str] = {}
    for each in wanted:
        name = positional[each] if isinstance(each, int) and 0 <= each < len(positional) else each
        if name in positional:
            found[positional.index(name)] = name
        elif isinstance(name, int):
            if name < 0 or inspect.Parameter.VAR_POSITIONAL not in kinds:
                raise ValueError(f"static has {name}, but {name_of(fn)} has no such position")
        elif inspect.Parameter.VAR_KEYWORD not in kinds and name not in [
            p.name for p in parameters
        ]:
            raise ValueError(f"static has {name!r}, but {name_of(fn)} has no such argument")
        found[name] = name
    return found
