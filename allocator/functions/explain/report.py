"""What `explain` returns."""

import re
from dataclasses import dataclass
from enum import Enum
from typing import Generic, NamedTuple, TypeVar

from allocator.functions.explain.calls import GraphableCall
from allocator.support.tables import Table, as_html, as_text

Result = TypeVar("Result")

_FOLDERS = re.compile(r"(^|(?<=called from ))[^()]*?[/\\](?=[^/\\]*:\d+ in )")


class Kind(str, Enum):
    """The kinds of blocker. Each is equal to its text."""

    HOST_READ = "read by the host"
    DATA_SHAPE = "shape that depends on data"
    STATE = "changing state"
    UNKNOWN_CODE = "unknown compiled code"
    OTHER = "other"

    def __str__(self) -> str:
        return self.value


REMEDIES = {
    Kind.HOST_READ: "Keep the value in an array, or wrap the read in eager.",
    Kind.DATA_SHAPE: "Use a mask or cp.where, so that shapes stay fixed.",
    Kind.STATE: "Change it outside the function or in eager, unless only a first call does.",
    Kind.UNKNOWN_CODE: "Wrap the call in eager, or mark it pure if it only queues work.",
    Kind.OTHER: "Move it out of the function, or wrap it in eager.",
}
PASS_IT = "Pass what holds it as an argument, unless only a first call changes it."


class Blocker(NamedTuple):
    """One reason why a function would run eagerly, or fail to be captured."""

    kind: Kind
    problem: str
    where: str
    """The line. If that is in another package, the user's line that led there follows."""
    remedy: str


@dataclass(frozen=True, repr=False)
class Explanation(Generic[Result]):
    """The findings of one eager run. It prints as a table."""

    name: str
    result: Result
    blockers: list[Blocker]
    calls: list[GraphableCall]
    """The largest calls inside that could be graphed. It is empty if the whole function could."""

    def __repr__(self) -> str:
        return as_text(self._tables(), is_prose=True)

    def _repr_html_(self) -> str:
        return as_html(self._tables(), is_prose=True)

    def _tables(self) -> list[Table]:
        if not self.blockers:
            return [[[f"Nothing in this run keeps {self.name} from being graphed."]]]
        blockers = [[f"Blockers in {self.name}", "Kind", "Problem", "Remedy"]]
        for kind, problem, where, remedy in self.blockers:
            blockers.append([_FOLDERS.sub("", where), str(kind), problem, remedy])
        if not self.calls:
            return [blockers, [["No call inside it is large enough to gain from a graph."]]]
        calls = [["Could be graphed", "Calls", "Arrays made", "Declare dynamic if they change"]]
        for expression, count, arrays, numbers in self.calls:
            calls.append([expression, f"{count:,}", f"{arrays:,}", ", ".join(numbers)])
        return [blockers, calls]
