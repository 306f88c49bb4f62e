"""What `stats()` of a graphed function gives."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from allocator.functions.capture.replay import Replay
from allocator.graphs.memory import have_discarded
from allocator.support.sizes import format_size
from allocator.support.tables import Table, as_html, as_text

_MOST_REASONS = 64


@dataclass
class Counts:
    """The calls of one function, by how they ran."""

    replays: int = 0
    captures: Counter[str] = field(default_factory=Counter)
    eager_calls: Counter[str] = field(default_factory=Counter)
    skips: int = 0
    """How many of the planned ones are left. Those that were taken are counted later."""
    _planned: int = 0
    _reason: str = ""

    def add(self, reasons: Counter[str], reason: str, calls: int = 1) -> None:
        reasons[reason if reason in reasons or len(reasons) < _MOST_REASONS else "other"] += calls

    def plan_skips(self, reason: str, skips: int) -> None:
        """The next calls are to run eagerly, with no look at their arguments."""
        taken, self._planned, self.skips = self._planned - self.skips, skips, skips
        earlier, self._reason = self._reason, reason
        if taken:
            self.add(self.eager_calls, earlier, taken)

    def takes_skip(self) -> bool:
        if self.skips <= 0 or have_discarded:
            return False
        self.skips -= 1
        return True


@dataclass(frozen=True, repr=False)
class FunctionStats:
    """`docs/functions.md` describes the fields. Each call is a replay, a capture or eager."""

    name: str
    calls: int
    replays: int
    captures: int
    eager_calls: int
    capture_reasons: dict[str, int]
    eager_reasons: dict[str, int]
    graphs: int
    cuts: int
    shared_bytes: int
    private_bytes: int
    referenced_bytes: int

    def __repr__(self) -> str:
        return as_text(self._tables())

    def _repr_html_(self) -> str:
        return as_html(self._tables())

    def _tables(self) -> list[Table]:
        calls = [
            [self.name, "Count"],
            ["Calls", f"{self.calls:,}"],
            ["Replays", f"{self.replays:,}"],
        ]
        for title, total, reasons in (
            ("Captures", self.captures, self.capture_reasons),
            ("Eager calls", self.eager_calls, self.eager_reasons),
        ):
            calls.append([title, f"{total:,}"])
            calls += [[f"  {reason}", f"{count:,}"] for reason, count in reasons.items()]
        calls += [["Graphs", f"{self.graphs:,}"], ["Cuts", f"{self.cuts:,}"]]
        memory = [
            ["Memory", "Size"],
            ["Shared scratch", format_size(self.shared_bytes)],
            ["Private", format_size(self.private_bytes)],
            ["Older arrays frozen", format_size(self.referenced_bytes)],
        ]
        return [calls, memory]


def stats_of(name: str, counts: Sequence[Counts], graphs: Sequence[Replay]) -> FunctionStats:
    for each in counts:
        each.plan_skips(each._reason, each.skips)
    footprints = [graph.footprint() for graph in graphs]
    replays = sum(each.replays for each in counts)
    captures = sum((each.captures for each in counts), Counter[str]())
    eager = sum((each.eager_calls for each in counts), Counter[str]())
    return FunctionStats(
        name=name,
        calls=replays + captures.total() + eager.total(),
        replays=replays,
        captures=captures.total(),
        eager_calls=eager.total(),
        capture_reasons=dict(captures),
        eager_reasons=dict(eager),
        graphs=len(graphs),
        cuts=max((graph.cuts for graph in graphs), default=0),
        shared_bytes=max((each.shared for each in footprints), default=0),
        private_bytes=sum(each.private for each in footprints),
        referenced_bytes=max((each.referenced for each in footprints), default=0),
    )
