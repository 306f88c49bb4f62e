"""The names of a graphed function's arguments, and the ways in which each can be passed."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from allocator.functions.errors import name_of

Chosen = int | str | Iterable[int | str]


def positional_names(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (ValueError, TypeError):
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def listed(option: str, chosen: Chosen) -> list[int | str]:
    is_several = isinstance(chosen, Iterable) and not isinstance(chosen, str)
    wanted: list[Any] = list(chosen) if is_several else [chosen]  # type: ignore[arg-type]
    if any(isinstance(each, bool) or not isinstance(each, (int, str)) for each in wanted):
        raise TypeError(f"{option} must be names or positions of arguments, got {chosen!r}")
    return wanted


def positions_and_names(
    fn: Callable[..., Any], option: str, chosen: Chosen
) -> dict[int | str, int | str]:
    """Each way in which a chosen argument can be passed, with what to call it."""
    wanted = listed(option, chosen)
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
                raise ValueError(f"{option} has {name}, but {name_of(fn)} has no such position")
        elif inspect.Parameter.VAR_KEYWORD not in kinds and name not in [
            p.name for p in parameters
        ]:
            raise ValueError(f"{option} has {name!r}, but {name_of(fn)} has no such argument")
        found[name] = name
    return found
