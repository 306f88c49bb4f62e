"""cuRAND refuses a capture, but CuPy's own distributions take a seed from the host in silence."""

from collections.abc import Callable
from functools import cache

from allocator.cupy_patches import Internal

_SEED = "_rk_seed"


@cache
def before_each_draw(check: Callable[[], None]) -> None:
    """Call `check` whenever a RandomState reads its seed."""
    from cupy.random import RandomState

    def read(state: object) -> object:
        check()
        return vars(state)[_SEED]

    def write(state: object, seed: object) -> None:
        vars(state)[_SEED] = seed

    codes = [each.__code__ for each in vars(RandomState).values() if hasattr(each, "__code__")]
    if Internal.RANDOM_SEED.fits(any(_SEED in code.co_names for code in codes)):
        setattr(RandomState, _SEED, property(read, write))
