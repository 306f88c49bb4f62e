"""Decides whether each call of a function replays, warms up, captures or just runs."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from allocator.functions import aliases, first_runs
from allocator.functions._signature import Signature
from allocator.functions.builder import WORTH_SHEDDING, Builder, load_kernels
from allocator.functions.call import Call
from allocator.functions.capture_errors import (
    Aliased,
    GivenUp,
    NeedsHost,
    NotCapturable,
    Postponed,
    Unfit,
    this_thread,
)
from allocator.functions.churn import Change, Churn, difference
from allocator.functions.constants import noting_uploads
from allocator.functions.counts import Counts
from allocator.functions.first_runs import Findings, inlining
from allocator.functions.plans import Plans, gathering
from allocator.functions.replay import Replay
from allocator.functions.store import Entry, Store
from allocator.graphs.discarded import have_discarded, refuse_discarded
from allocator.graphs.registry import registry
from allocator.runtime import current_runtime
from allocator.support.call_sites import users_stack_level

_QUIET_POSTPONEMENTS = 16
_MOST_OUTDATED = 4
_UNFIT = "the values of its dynamic arguments do not suit its graph"
_BUSY = "the device stays busy and capturing it would have to wait"


class Options(NamedTuple):
    """What is fixed for a function."""

    name: str
    pool_id: int
    max_graphs: int
    names: Sequence[str]
    """Of the positional arguments."""
    static: dict[int | str, int | str]
    lend_results: bool = False


class Dispatcher:
    """The graphs of one function, or of one method on one object, which is its `owner`."""

    def __init__(self, options: Options, owner: object = None) -> None:
        self.options = options
        self.counts = Counts()
        self.store = Store(options.max_graphs)
        self._churn = Churn(options.max_graphs, self.store.most_entries)
        self._owner = (lambda: None) if owner is None else weakref.ref(owner)
        self._last_key: tuple[Any, ...] | None = None
        self._warned: set[str] = set()
        registry.closeables.add(self)

    def close(self) -> None:
        """Drop its graphs, and start afresh."""
        self.store.close()
        self._churn, self._last_key = Churn(self.options.max_graphs, self.store.most_entries), None

    def run(self, call: Call) -> Any:
        key, entry, arguments = self._look_up(call)
        if have_discarded:
            given = arguments or call.signature(self.options.static)
            refuse_discarded(given.arrays, self.options.name)
        if entry is None or arguments is None:
            return self._warm_up(call, key, None)
        self._drop_if_outdated(entry)
        if pinned := aliases.among(arguments, entry):
            key, entry = aliases.variant(self.store, key, entry, arguments, pinned)
            if entry is None:
                self._warn(f"runs eagerly, because {aliases.MOVING}.")
                return self._run_eagerly(call, aliases.MOVING)
            self._drop_if_outdated(entry)
        if (replay := entry.replay) is None:
            return self._run_without_graph(call, key, entry, arguments, pinned)
        replay.check_static(arguments.addresses)
        try:
            result, runs = call.replay(replay, replay.without_lent(arguments, call.stream))
        except Unfit as error:
            problem = str(error)
        else:
            self.counts.replays += 1
            replay.runs += runs
            self._churn.paid += runs * replay.worth
            return result
        result = self._run_eagerly(call, _UNFIT)  # Most likely this raises, at the user's line.
        self._warn(f"runs eagerly whenever {_UNFIT}: {problem}.", topic=_UNFIT)
        return result

    def _look_up(self, call: Call) -> tuple[object, Entry | None, Signature | None]:
        """With no entry, the key is the likeliest, by which such calls can be counted."""
        store, likeliest = self.store, None
        for reads in store.known_reads:
            signature = call.signature(self.options.static)
            if not reads or signature.follow(reads):
                if (entry := store.entries.get(key := signature.key())) is not None:
                    store.touch(entry)
                    return key, entry, signature
                likeliest = likeliest or key
        return likeliest, None, None

    @staticmethod
    def _drop_if_outdated(entry: Entry) -> None:
        if (replay := entry.replay) and (name := replay.routes.replaced()):
            entry.replay, entry.touched, entry.reason = None, None, f"{name} changed"
            if entry.uploads or entry.plans or replay.routes.has_new_value:  # It may need others.
                entry.warm_threads.clear()
            entry.outdated = 0 if replay.runs * replay.worth >= 1 else entry.outdated + 1
            if entry.outdated >= _MOST_OUTDATED:
                entry.refusal = f"its caller keeps replacing what is not an argument: {name}"

    def _run_without_graph(
        self, call: Call, key: object, entry: Entry, arguments: Signature, pinned: Sequence[int]
    ) -> Any:
        if entry.refusal:
            self._warn(f"runs eagerly, because {entry.refusal}.")
            return self._run_eagerly(call, entry.refusal)
        if entry.host_tests and call.is_one_conditional:
            return self._run_eagerly(call, entry.host_tests)
        if entry.evicted:
            entry.evicted = False
            if self._churn.add_signature(entry.change, is_returning=True):
                self._warn_of_churn()
            entry.reason = "its graph was evicted"
        if this_thread.token not in entry.warm_threads or not call.can_capture:
            return self._warm_up(call, key, entry)
        is_latest = call.weight == 1 and key == self._last_key
        if self._churn.add_capture(entry.change, follows_warm_up=is_latest):
            self._warn_of_churn()
        if not self._churn.admits(key, call.weight):
            return self._run_eagerly(call, str(self._churn.cause))
        return self._capture(call, entry, arguments, pinned)

    def _run_eagerly(self, call: Call, reason: str) -> Any:
        self.counts.add(self.counts.eager_calls, reason)
        return inlining(call.run_eagerly)

    def _warm_up(self, call: Call, key: object, known: Entry | None) -> Any:
        if not self._churn.admits(key, call.weight):
            return self._run_eagerly(call, str(self._churn.cause))
        options, cache, plans = self.options, current_runtime().cache(), Plans()
        labelled = call.signature(options.static, options.names)
        load_kernels(cache)
        reserved, reason = cache.heap.reserved, "warm-up: failed"
        uploads = set[bytes]()
        try:
            with gathering(plans, cache), noting_uploads(cache.backend.graphs, uploads):
                result, findings = first_runs.warm_up(call, labelled, self._owner())
            entry, is_new = self._enter(findings)
            reason = f"warm-up: {entry.reason if is_new else 'a new thread, or evicted plans'}"
        finally:
            self.counts.add(self.counts.eager_calls, reason)
        for each in {entry, known or entry}:
            each.plans |= plans
            each.uploads |= uploads
            each.warm_threads.add(this_thread.token)
        self.store.drop_old_plans()
        if is_new:
            self._note_new_signature(call, entry, findings)
        elif known is None and self._churn.add_signature(Change("what it reads")):
            self._warn_of_churn()  # The signature that it ran with cannot be told beforehand.
        grown = cache.heap.reserved - reserved
        if cache.heap.free <= WORTH_SHEDDING * grown and self.store.replays():
            cache.shed()  # The pool's scratch will serve this signature.
        return result

    def _enter(self, findings: Findings) -> tuple[Entry, bool]:
        """The entry for what a run showed, and whether it is new."""
        last, self._last_key = self._last_key, findings.key
        new = Entry(findings.reads, "the first signature")
        new.refusal, new.constants = findings.refusal, findings.constants
        if last and (change := difference(findings.key, findings.labels, last)):
            new.change, new.reason = change, f"{change.label} changed"
        entry = self.store.add(findings.key, new)
        return entry, entry is new

    def _note_new_signature(self, call: Call, entry: Entry, findings: Findings) -> None:
        after = call.signature(self.options.static)
        after.follow(findings.reads)
        change = difference(findings.key, findings.labels, after.key())
        entry.changes_itself = change is not None
        if self._churn.add_self_change(change):
            self._warn(
                f"runs eagerly, because {self._churn.cause}, which a replay cannot do. Change that "
                "outside the function, or keep it in an array."
            )
        elif self._churn.add_signature(entry.change):
            self._warn_of_churn()

    def _capture(
        self, call: Call, entry: Entry, arguments: Signature, pinned: Sequence[int]
    ) -> Any:
        options, unmoved = self.options, {*pinned, *aliases.static_indices(arguments)}
        if self.store.make_room():
            self._churn.note_eviction()
        given_up: type[GivenUp] | None = None
        try:
            cache = current_runtime().cache()
            builder = Builder(
                cache, options.name, options.pool_id, call.stream, entry, call.scalars
            )
            labelled, owner = call.signature(options.static, options.names), self._owner()
            result, findings, replay = first_runs.capture(
                call, builder, arguments, labelled, unmoved, owner, options.lend_results
            )
        except GivenUp as error:
            given_up = type(error)  # Its traceback would keep the capture's arrays.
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
            self._keep(entry, findings, replay, arguments)
            self._advise(builder.advice)
            return result
        if given_up is Postponed:
            entry.postponed += call.weight
            if entry.postponed > _QUIET_POSTPONEMENTS:  # A few cost no more than a warm-up.
                self._warn(f"runs eagerly, because {_BUSY}. Warm it up while the device is idle.")
            return self._run_eagerly(call, _BUSY)
        if given_up is Aliased and entry.general:
            entry.refusal = aliases.MOVING  # The next try has another entry, if it found more.
        if given_up is Unfit:
            return self._run_eagerly(call, _UNFIT)
        if given_up is GivenUp:
            return self._run_eagerly(call, "warm-up: it fills a cache")
        return self.run(call)

    def _keep(self, entry: Entry, findings: Findings, replay: Replay, arguments: Signature) -> None:
        """Keep the graph, if the capture showed that it can serve other calls."""
        refusal = findings.refusal
        for path, value in findings.constants.items():
            if entry.constants.get(path, value) != value:
                refusal = refusal or f"it gives {path} a new value at each call"
        if findings.key != arguments.key():  # It read other attributes than in its warm-up.
            other, _ = self._enter(findings)
            other.plans, other.warm_threads = entry.plans, entry.warm_threads
            other.uploads, other.host_tests = entry.uploads, entry.host_tests
            self.store.discard(lambda each: each is (entry.general or entry))
            if self._churn.add_signature(Change("the set of attributes that it reads")):
                self._warn_of_churn()
        elif refusal:
            entry.refusal = refusal
            self._warn(f"runs eagerly, because {refusal}.")
        else:
            entry.replay, entry.touched = replay, replay.touched

    def _warn_of_churn(self) -> None:
        self._warn(
            f"is thrashing: {self._churn.cause}, so its captures do not pay, and new signatures "
            f"run eagerly. Raise max_graphs from {self.options.max_graphs}, pad shapes to fewer "
            "sizes, declare changing scalars dynamic, or reuse the same object.",
            topic="churn",
        )

    def _advise(self, advice: str | None) -> None:
        if advice:
            self._warn(advice)

    def _warn(self, message: str, topic: str | None = None) -> None:
        if (topic := topic or message) not in self._warned:
            self._warned.add(topic)
            warnings.warn(f"{self.options.name} {message}", RuntimeWarning, users_stack_level())
