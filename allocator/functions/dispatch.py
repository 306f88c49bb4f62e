"""Decides whether each call of a function replays, warms up, captures or just runs.

A call replays only if it passes the guards of a graph. If it passes those of a clean warm-up, it is
captured. Otherwise it is watched as a warm-up, unless `Churn` has found that this does not pay.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from allocator.cupy_types import ndarray
from allocator.functions.call import Call
from allocator.functions.capture import aliases, first_runs
from allocator.functions.capture.builder import WORTH_SHEDDING, Builder, load_kernels
from allocator.functions.capture.first_runs import Findings
from allocator.functions.capture.plans import Plans, gathering
from allocator.functions.capture.replay import Replay
from allocator.functions.churn import Change, Churn, change_from
from allocator.functions.counts import Counts
from allocator.functions.errors import (
    SEE_EXPLAIN,
    Aliased,
    Disturbed,
    GivenUp,
    NeedsHost,
    NotCapturable,
    Postponed,
    Unclean,
    Unfit,
    this_thread,
)
from allocator.functions.python import state
from allocator.functions.python._guards import Match, Test, check_device
from allocator.functions.python.trees import leaves_of
from allocator.functions.python.watch import Root
from allocator.functions.store import Entry, Store, key_of
from allocator.graphs.libraries import spare_from_other_threads
from allocator.graphs.memory import have_discarded, refuse_discarded
from allocator.graphs.registry import registry
from allocator.runtime import current_runtime
from allocator.support.call_sites import users_stack_level
from allocator.support.patches import assigned

_QUIET_POSTPONEMENTS = 16
_QUIET_DISTURBANCES, _MOST_DOUBLINGS = 6, 12
_MOST_THREADS = 2
"""Once more have warmed up, any thread captures, since each may make only one call."""
_LARGE_DATA_COST = 8
"""A signature that keeps a copy of much NumPy data counts as this many."""
_UNFIT = "the values of its dynamic arguments do not suit its graph"
_BUSY = "the device stays busy and capturing it would have to wait"
_DISTURBED = "its capture was invalidated while other threads were running"
_REMEDY = (
    "Move that out of the function or wrap it in allocator.eager(...). Mark a compiled launcher "
    "with allocator.pure(...)."
)


class Options(NamedTuple):
    """What is fixed for a function."""

    name: str
    pool_id: int
    max_graphs: int
    names: Sequence[str]
    """Of the positional arguments."""
    static: dict[int | str, int | str]
    lend_results: bool = False
    is_quiet: bool = False
    """Whether it gives no warnings, because its fallback has graphs too."""
    warns_of_churn: bool = True
    """A `while_loop` does not, since a long one gets a graph all the same."""


class Dispatcher:
    """The graphs of one function, or of one method on one object."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.counts = Counts()
        self.store = Store(options.max_graphs)
        self._churn = Churn(options.max_graphs, self.store.most_entries)
        self._warmed: Entry | None = None
        self._warned: set[str] = set()
        self._excluded: set[str] = set()
        """The labels of the counters and logs that the function turned out to read."""
        registry.closeables.add(self)

    def close(self) -> None:
        """Drop its graphs, and start afresh."""
        self.store.close()
        self._churn = Churn(self.options.max_graphs, self.store.most_entries)
        self._warmed, self._warned = None, set()
        self.counts.plan_skips("", 0)

    def run(self, call: Call) -> Any:
        if self.counts.skips and self.counts.takes_skip():
            return call.run_eagerly()
        if (found := self.store.find(call.context, call.roots)) is None:
            return self._warm_up(call, None)
        return self.run_found(call, *found)

    def run_found(self, call: Call, entry: Entry, arguments: Match) -> Any:
        if have_discarded:
            refuse_discarded(arguments.arrays, self.options.name)
        if entry.refusal:
            return self._fall_back(call, entry.refusal, _REMEDY)
        if pinned := aliases.among(arguments, entry):
            if (variant := aliases.variant(self.store, entry, arguments, pinned)) is None:
                return self._fall_back(call, aliases.MOVING, "Reuse the same arrays.")
            if type(match := variant.proof.guards.match(call.roots)) is not Match:
                variant.proof, variant.replay, match = entry.proof, None, arguments
            entry, arguments = variant, match
        if (replay := entry.replay) is None:
            return self._run_without_graph(call, entry, arguments, pinned)
        replay.check_static(arguments.addresses)
        try:
            result, runs = call.replay(replay, replay.without_lent(arguments, call.stream))
        except Unfit as error:
            problem = str(error)
        else:
            self.counts.replays += 1
            replay.runs += runs
            self._churn.paid += runs * replay.worth
            self._churn.eager_streak = 0
            return result
        result = self._run_eagerly(call, _UNFIT)  # Most likely this raises, at the user's line.
        self._warn(f"runs eagerly whenever {_UNFIT}: {problem}.", topic=_UNFIT)
        return result

    def _run_without_graph(
        self, call: Call, entry: Entry, arguments: Match, pinned: Sequence[int]
    ) -> Any:
        if entry.refusal:
            return self._fall_back(call, entry.refusal, _REMEDY)
        if entry.host_tests and call.is_one_conditional:
            return self._fall_back(call, entry.host_tests)
        if entry.calls_to_retry > 0:
            entry.calls_to_retry -= call.weight
            return self._run_eagerly(call, _DISTURBED)
        if entry.evicted:
            entry.evicted = False
            if self._churn.add_signature(entry.change, is_returning=True):
                self._warn_of_churn()
            entry.reason = "its graph was evicted"
        is_warm = this_thread.token in entry.warm_threads or len(entry.warm_threads) > _MOST_THREADS
        if not (is_warm and call.can_capture):
            return self._warm_up(call, entry)
        is_latest = call.weight == 1 and entry is self._warmed
        if self._churn.add_capture(entry.change, follows_warm_up=is_latest):
            self._warn_of_churn()
        key = (entry.general or entry).key
        if not entry.is_admitted and (why := self._churn.objection(key, call.weight, is_warm=True)):
            return self._fall_back(call, why)
        return self._capture(call, entry, arguments, pinned)

    def _run_eagerly(self, call: Call, reason: str) -> Any:
        self.counts.add(self.counts.eager_calls, reason)
        with assigned(this_thread, "has_warned", this_thread.has_warned or bool(self._warned)):
            return call.run_eagerly()

    def _fall_back(self, call: Call, reason: str, remedy: str | None = None) -> Any:
        """Run eagerly for a reason that will last. With a remedy, the user is told of it."""
        if remedy:
            self._warn_of_refusal(reason, remedy)
        self.counts.plan_skips(reason, self._churn.skips_after_fallback())
        return self._run_eagerly(call, reason)

    def _roots_of(self, call: Call) -> list[Root]:
        return call.labelled_roots(self.options.name, self.options.names, self.options.static)

    def _warm_up(self, call: Call, known: Entry | None) -> Any:
        key = key_of(call.context, call.roots)
        if have_discarded:
            refuse_discarded(_arrays_among(call), self.options.name)
        is_warm, is_admitted = known is not None, known is not None and known.is_admitted
        if not is_admitted and (why := self._churn.objection(key, call.weight, is_warm=is_warm)):
            return self._fall_back(call, why)
        for array in _arrays_among(call):
            check_device(array, call.device)
        change, self._churn.eager_streak = self._change_since_latest(call), 0
        if change and not known and self._churn.is_passing(key, change):
            if self._churn.add_signature(change):
                self._warn_of_churn()
            return self._run_eagerly(call, f"{change.label} keeps changing")
        cache, plans, uploads = current_runtime().cache(), Plans(), dict[bytes, int]()
        load_kernels(cache)
        spare_from_other_threads(cache)
        reserved, reason = cache.heap.reserved, "failed"
        try:
            with gathering(plans, cache):
                result, findings = first_runs.warm_up(
                    call, self._roots_of(call), cache, uploads, self._excluded
                )
            entry = known or Entry(findings.proof, call.context, key)
            if change and not known:
                entry.change, entry.reason = change, f"{change.label} changed"
            reason = "a new thread, or evicted plans" if known else findings.refusal or entry.reason
        finally:
            self.counts.add(self.counts.eager_calls, f"warm-up: {reason}")
        if findings.refusal:
            self._note_unclean(call, entry, findings.refusal)
            return result
        if entry.replay is None:
            entry.proof = findings.proof
        entry.plans |= plans
        entry.uploads |= uploads.keys()
        entry.warm_threads.add(this_thread.token)
        entry.is_admitted = self._churn.cause is not None
        if not known:
            self._warmed = self.store.add(entry)
            self._note_new_signature(call, entry)
        self.store.drop_old_plans()
        grown = cache.heap.reserved - reserved
        if cache.heap.free <= WORTH_SHEDDING * grown and self.store.replays():
            cache.release_spare()  # The pool's scratch will serve this signature.
        return result

    def _change_since_latest(self, call: Call) -> Change | None:
        if (latest := self.store.latest) is None:
            return None
        if latest.context != call.context:
            return Change("the set of arguments, or the device")
        return change_from(latest.proof.guards, call.roots)

    def _note_new_signature(self, call: Call, entry: Entry) -> None:
        change = change_from(entry.proof.guards, call.roots) if entry.proof.assigned else None
        entry.changes_itself = change is not None
        cost = _LARGE_DATA_COST if entry.proof.has_large_data else 1
        if self._churn.add_self_change(change):
            where = next(iter(entry.proof.assigned.values()))
            where = entry.proof.assigned.get(change.label if change else "", where)
            remedy = "Change that outside the function, or keep it in an array."
            self._warn_of_refusal(f"{self._churn.cause}, at {where}", remedy)
        elif self._churn.add_signature(entry.change, cost):
            self._warn_of_churn()

    def _note_unclean(self, call: Call, entry: Entry, reason: str) -> None:
        is_stable = change_from(entry.proof.guards, call.roots) is None
        if self._churn.add_unclean((entry.general or entry).key, reason, is_stable=is_stable):
            entry.refusal = reason
            if is_stable:
                self.store.add(entry)
            self._warn_of_refusal(reason, _REMEDY)

    def _capture(self, call: Call, entry: Entry, arguments: Match, pinned: Sequence[int]) -> Any:
        options, unmoved = self.options, {*pinned, *entry.proof.static}
        if self.store.make_room():
            self._churn.note_eviction()
        given_up: type[GivenUp] | None = None
        proof, reason, self._churn.eager_streak = entry.proof, "", 0
        try:
            cache, roots = current_runtime().cache(), self._roots_of(call)
            builder = Builder(
                cache, options.name, options.pool_id, call.stream, entry, call.scalars
            )
            result, findings, replay = first_runs.capture(
                call, roots, builder, arguments, unmoved, options.lend_results, self._excluded
            )
        except GivenUp as error:
            given_up, reason = type(error), str(error)  # Its traceback would keep arrays alive.
            if isinstance(error, NeedsHost):
                entry.host_tests = error.reason
                self._advise(error.advice)
        except BaseException as error:
            # What fills a cache often reads back from the device, and later calls will not.
            may_pass = isinstance(error, NotCapturable) and entry.changes_itself
            if not may_pass or builder.has_run:
                self.counts.add(self.counts.captures, "failed")
                raise
            entry.refusal, given_up = str(error).rstrip("."), GivenUp
        if given_up is None:
            self.counts.add(self.counts.captures, entry.reason)
            self._churn.paid += replay.runs * replay.worth
            self._keep(call, entry, findings, replay, builder)
            self._advise(builder.advice)
            return result
        if given_up is Postponed:
            entry.postponed += call.weight
            if entry.postponed > _QUIET_POSTPONEMENTS:  # A few cost no more than a warm-up.
                self._warn(f"runs eagerly, because {_BUSY}. Warm it up while the device is idle.")
            return self._run_eagerly(call, _BUSY)
        if given_up is Disturbed:
            entry.calls_to_retry = (1 << min(entry.disturbances, _MOST_DOUBLINGS)) - 1
            entry.disturbances += 1
            if entry.disturbances == _QUIET_DISTURBANCES:
                remedy = "If that line cannot be captured, wrap it in allocator.eager(...)."
                self._warn_of_refusal(f"{_DISTURBED} again and again, lately at {reason}", remedy)
            return self._run_eagerly(call, _DISTURBED)
        if given_up is Unclean:
            entry.warm_threads.clear()
            self._note_unclean(call, entry, reason)
            return self._run_eagerly(call, reason)
        if given_up is Unfit:
            return self._run_eagerly(call, _UNFIT)
        if given_up is GivenUp:
            return self._run_eagerly(call, "warm-up: it fills a cache")
        if given_up is Aliased and entry.proof is not proof:
            self._note_unclean(call, entry, aliases.MOVING)  # This bounds the tries.
            (entry.general or entry).proof = entry.proof
        elif given_up is Aliased and entry.general:
            entry.refusal = aliases.MOVING  # The next try has another entry, if it found more.
        return self.run(call)

    def _keep(
        self, call: Call, entry: Entry, findings: Findings, replay: Replay, builder: Builder
    ) -> None:
        """Keep the graph, if the capture showed that it can serve other calls."""
        proof, earlier = findings.proof, entry.proof
        if builder.is_for_one_call and not builder.refusal:
            return None
        if refusal := builder.refusal or findings.refusal:
            if not findings.refusal:  # Another capture would go the same way.
                entry.refusal = refusal
                self._warn_of_refusal(refusal, _REMEDY)
            return self._note_unclean(call, entry, refusal)
        entry.proof = proof
        arrays = proof.guards.match_of(findings.values).arrays
        is_same = state.are_same(arrays, builder.arguments.arrays)
        if not is_same or proof.unseen != earlier.unseen:
            # It took another path than its warm-up, so the next capture gets other stand-ins.
            (entry.general or entry).proof = proof
            (entry.general or entry).touched = None
            return self._note_unclean(call, entry, "it reads or assigns other things in each run")
        entry.replay, entry.touched, entry.lifelines = replay, replay.touched, []
        pairs = zip(proof.guards.each, findings.values, strict=True)
        entry.drop_graph_with(value for guard, value in pairs if guard.test in _BY_WEAK_REFERENCE)
        self._churn.note_graph((entry.general or entry).key)
        return None

    def _warn_of_refusal(self, reason: str, remedy: str) -> None:
        self._warn(f"runs eagerly, because {reason}. {remedy} {SEE_EXPLAIN}", topic="eager")

    def _warn_of_churn(self) -> None:
        if not self.options.warns_of_churn:
            return
        self._warn(
            f"is thrashing: {self._churn.cause}, so its captures do not pay, and new signatures "
            f"run eagerly. Raise max_graphs from {self.options.max_graphs}, pad shapes to fewer "
            "sizes, declare changing scalars dynamic, or reuse the same object. " + SEE_EXPLAIN,
            topic="eager",
        )

    def _advise(self, advice: str | None) -> None:
        if advice:
            self._warn(f"{advice} {SEE_EXPLAIN}", topic="eager")

    def _warn(self, message: str, topic: str | None = None) -> None:
        if (topic := topic or message) not in self._warned and not self.options.is_quiet:
            self._warned.add(topic)
            if not this_thread.has_warned:
                warnings.warn(f"{self.options.name} {message}", RuntimeWarning, users_stack_level())


_BY_WEAK_REFERENCE = (Test.FIXED_ARRAY, Test.REFERENT)


def _arrays_among(call: Call) -> list[Any]:
    return [leaf for leaf in leaves_of(call.roots) if type(leaf) is ndarray]
