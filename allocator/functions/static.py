"""Which arguments of a graphed function are static, however they are passed."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from allocator.backends.cupy_types import ndarray
from allocator.functions.capture_errors import name_of
from allocator.functions.trees import leaves_of

Static = int | str | Iterable[int | str]


def static_arrays(
    static: dict[int | str, int | str], skipped: int, args: Any, kwargs: Any
) -> list[int | str | None]:
    """For each array of a call, the argument that it is in if that is static."""
    named = [*enumerate(args, start=skipped), *kwargs.items()]
    return [
        static.get(name)
        for name, value in named
        for leaf in leaves_of(value)
        if type(leaf) is ndarray
    ]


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
    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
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
