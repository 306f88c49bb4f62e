"""How much to grow, what to release and when to wait: one class for each `release` setting."""

from allocator.memory.policy.adaptive import Adaptive
from allocator.memory.policy.base import AfterFree, BeforeGrowth, Never, Policy
from allocator.memory.settings import Release

POLICIES: dict[Release, type[Policy]] = {
    "adaptive": Adaptive,
    "on_demand": Policy,
    "before_growth": BeforeGrowth,
    "after_free": AfterFree,
    "never": Never,
}
