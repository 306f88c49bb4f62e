from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., object])

def uninterrupted(function: _Function, undo: Callable[..., object] | None = None) -> _Function: ...
def finalizer(function: _Function) -> _Function: ...
def interruptibly(
    function: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result: ...
def run_handlers() -> None: ...
def uninterrupted_context(
    generator: Callable[_Arguments, Iterator[_Result]],
) -> Callable[_Arguments, AbstractContextManager[_Result]]: ...
