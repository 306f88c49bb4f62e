"""Runs a function once under a watch that notes every refusal, and does not stop at the first.

A capture finds reads by the host because CUDA refuses them, which ends it. An eager run has no such
error, so here `ndarray.get` is replaced, through which all of CuPy's downloads go.
"""

import dis
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any, ParamSpec, TypeVar

from allocator.cupy_patches import escapes
from allocator.device._launch import gated
from allocator.functions.capture import first_runs
from allocator.functions.capture.plans import gathering
from allocator.functions.eager import cut_at
from allocator.functions.explain.calls import CallNode, largest_graphable
from allocator.functions.explain.report import PASS_IT, REMEDIES, Blocker, Explanation, Kind
from allocator.functions.graphed import call_of
from allocator.functions.python._guards import Fetch, Test, outdated
from allocator.functions.python._objects import MISSING
from allocator.functions.python._recorder import local
from allocator.functions.python._tracer import Site, current_tracer, untraced
from allocator.functions.python.watch import Root, Watch
from allocator.graphs.api import in_capture
from allocator.graphs.libraries import cutting, spare_from_other_threads
from allocator.runtime import current_runtime
from allocator.support._runtime import uninterrupted
from allocator.support.call_sites import Stack, callers, is_ours, trail_of
from allocator.support.patches import assigned

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_KINDS = {
    Kind.STATE: re.compile(r"it (changes|adds to|assigns to|draws|fills|reads)|both it"),
    Kind.UNKNOWN_CODE: re.compile(r"it (uses|calls)"),
}
"""By how the watch words a refusal."""
_HANDLED_BY_GRAPHS = "allocator.functions.loops", "allocator.functions.eager"
_CHANGED = re.compile(r"it (?:changes|adds to) (.*?), .*")
"""One line can change the same value in several respects, and is listed once for it."""
_SIZED_BY_DATA = re.compile(
    r"(flat)?nonzero|argwhere|where|unique\w*|extract|compress|bincount|trim_zeros|delete|repeat"
    r"|\w+1d|sum_duplicates|eliminate_zeros"
)
"""CuPy's functions and methods that read a count, in order to allocate their result."""


@uninterrupted
@gated
def explain(
    fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Explanation[Result]:
    """Call `fn` once, eagerly, and report all that would keep it from being graphed.

    The report prints as a table. It has the call's `result`, the `blockers` with their lines and
    remedies, and the largest `calls` inside that could be graphed. It covers only what this call
    does: not another branch, nor a number that differs from one call to the next.
    """
    if not callable(fn):
        raise TypeError(f"explain needs a function, got {fn!r}")
    if in_capture() or current_tracer():
        raise RuntimeError("explain cannot be called inside a capture or a graphed function")
    cache = current_runtime().cache()
    spare_from_other_threads(cache)  # This wraps the routines that no capture allows.
    name, call, roots = call_of(fn, args, kwargs)
    with closing(_Inquiry(roots, call.device)) as inquiry:
        with gathering({}, cache), cutting(cache, cut_at), inquiry.listening():
            result = first_runs.run_eagerly(inquiry, call, cache, {})
        inquiry.note_changes_to_arguments()
        blockers = [*inquiry.blockers.values()]
        calls = largest_graphable(inquiry.tree) if blockers else []
    return Explanation(name, result, blockers, calls)


class _Inquiry(Watch):
    """A warm-up's watch, which also builds the tree of calls."""

    def __init__(self, roots: Sequence[Root], device: int) -> None:
        self.blockers: dict[tuple[str, str], Blocker] = {}
        self.tree = CallNode()
        self._nodes: dict[int, CallNode] = {}
        """By a frame's id, the latest call that it was the frame of."""
        self._callees: dict[Site | None, str] = {}
        """By the site of a call, the expression for what it is about to call."""
        self._visitors = defaultdict[tuple[str, int], set[CallNode]](set)
        """By line, the calls that have run it. Changes are found only once the run has ended."""
        super().__init__(roots, device, is_warm_up=True, excluded=set())

    @contextmanager
    def listening(self) -> Iterator[None]:
        from cupy.cuda import MemoryHook

        hook = type("Counter", (MemoryHook,), {"name": f"explain {id(self)}"})()
        hook.malloc_postprocess = partial(_tell, self, self._note_array)
        with ExitStack() as stack:
            stack.enter_context(hook)
            stack.enter_context(escapes.watching_downloads(_reporting_get))
            listener = partial(_tell, self, self._note_routine)
            stack.enter_context(assigned(escapes.this_thread, "on_routine", listener))
            yield

    def refuse(self, problem: str, stack: Stack | None = None) -> None:
        kind = next((kind for kind, words in _KINDS.items() if words.match(problem)), Kind.OTHER)
        self._add(kind, problem, stack)

    def on_failure(self, problem: str) -> None:
        self.refuse(problem.partition(", at ")[0])

    def on_call(self, code: CodeType) -> None:
        site, parent = self.site, self._node_of(self.frame.f_back)
        super().on_call(code)
        if id(code) in self.traced:
            parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            values = {name: local(self.frame, name) for name in parameters}
            numbers = tuple(name for name, value in values.items() if isinstance(value, float))
            expression = self._callees.pop(site, None) or self._label_of(code, [*values.values()])
            is_inside = parent is not self.tree
            node = CallNode(code, parent, expression if is_inside else None, numbers)
            parent.children.append(node)
            self._nodes[id(self.frame)] = node

    def on_instruction(self, site: Site) -> None:
        super().on_instruction(site)
        self._note_fetch(site.name if site.action in ("global", "cell") else None)
        if site.is_attribute and site.name == "synchronize":
            self.names.discard(site.name)  # So the next one is reported too.
            self._add(Kind.HOST_READ, "it waits for the device")

    def on_attribute(self, owner: object, name: str) -> None:
        super().on_attribute(owner, name)
        read, site = self.known.get(id(owner)), self.site
        if read and site and site.is_attribute and site.name == name:
            self._note_fetch(f"{read.guard.label}.{name}")

    def note_download(self) -> None:
        frame, function = self._traced_caller()
        if frame is None:
            return
        code = frame.f_code
        ran = [each for each in dis.get_instructions(code) if each.offset <= frame.f_lasti]
        is_subscript = "SUBSCR" in ran[-1].opname or ran[-1].argrepr == "[]"
        if is_subscript and not function:
            self._add(Kind.DATA_SHAPE, "it indexes with a mask, or with a value from the device")
        elif _SIZED_BY_DATA.fullmatch(function := function or _method_called(ran)):
            self._add(Kind.DATA_SHAPE, f"{function} reads the size of its result")
        else:
            self._add(Kind.HOST_READ, f"{function or 'it'} copies an array to the host")

    def note_changes_to_arguments(self) -> None:
        """A replay can make those, but a value that is read too needs a new graph each time."""
        guards, assigned_places = self.reads.guards, self.assignments()
        for guard in map(guards.__getitem__, outdated(guards, self.reads.values)):
            place = guard.parent, guard.key if guard.fetch == Fetch.ATTRIBUTE else None
            is_filled_in = guard.expected is None or guard.expected is MISSING  # As a cache is.
            is_compared = guard.test in (Test.EQUAL, Test.PATTERN) and not is_filled_in
            if is_compared and place in assigned_places:
                problem = f"it changes {guard.label}, and also reads it"
                self._add(Kind.STATE, problem, self.stack_of(place))

    def _add(self, kind: Kind, problem: str, stack: Stack | None = None) -> None:
        if stack:
            for node in self._visitors[stack[0][:2]]:
                node.block()
        else:
            self._node_of(sys._getframe()).block()
        where = trail_of(stack or callers())
        blocker = Blocker(kind, problem, where, self._remedy_for(kind, problem))
        self.blockers.setdefault((where, _CHANGED.sub(r"\1", problem)), blocker)

    def _remedy_for(self, kind: Kind, problem: str) -> str:
        for read in self.reads.each if kind is Kind.STATE else ():
            is_number = type(read.value) in (int, float) and read.guard.fetch == Fetch.ATTRIBUTE
            if is_number and read.is_argument and f" {read.guard.label}," in problem:
                return f'Declare dynamic="{read.guard.label}", or change it outside the function.'
        return PASS_IT if problem.endswith("among its arguments") else REMEDIES[kind]

    def _note_array(self, *, size: int, **_: object) -> None:
        for node in self._node_of(sys._getframe()).outwards() if size else ():
            node.arrays += 1

    def _note_routine(self, problem: str) -> None:
        where = trail_of(callers())
        earlier = {each.kind for each in self.blockers.values() if each.where == where}
        # One call may use many routines.
        if self._traced_caller()[0] and earlier.isdisjoint((Kind.UNKNOWN_CODE, Kind.OTHER)):
            self._add(Kind.OTHER, problem)

    def _traced_caller(self) -> tuple[FrameType | None, str]:
        """The innermost traced frame, and the library's function that it has called, if any.

        There is no frame if a loop is testing its condition, or that function cuts the graph.
        """
        frame: FrameType | None = sys._getframe()
        function = ""
        while frame and id(frame.f_code) not in self.traced:
            if frame.f_globals.get("__name__", "").startswith(_HANDLED_BY_GRAPHS):
                return None, ""
            function = function if is_ours(frame.f_code.co_filename) else frame.f_code.co_name
            frame = frame.f_back
        return frame, function

    def _note_fetch(self, expression: str | None) -> None:
        frame, site = self.frame, self.site
        self._visitors[frame.f_code.co_filename, frame.f_lineno].add(self._node_of(frame))
        if expression and site and (use := site.bytecode.use_of(site)).is_callee:
            if use.attributes:
                self._callees.pop(use.call, None)
            else:
                self._callees[use.call] = expression

    def _label_of(self, code: CodeType, arguments: list[Any]) -> str | None:
        """For a callable that was in a local variable, the label that the watch knows it by."""
        if code.co_name == "__call__" and arguments and id(arguments[0]) in self.known:
            return str(self.known[id(arguments[0])].guard.label)
        roots = [read for read in self.reads.each if read.guard.fetch == Fetch.ROOT]
        functions = [read for read in roots if type(read.value) is FunctionType]
        return next((read.guard.label for read in functions if read.value.__code__ is code), None)

    def _node_of(self, frame: FrameType | None) -> CallNode:
        """The innermost traced call, from this frame outwards."""
        while frame:
            if (node := self._nodes.get(id(frame))) and node.code is frame.f_code:
                return node
            frame = frame.f_back
        return self.tree


def _tell(inquiry: _Inquiry, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """What another thread does, or an eager call, is none of the inquiry's business."""
    if current_tracer() is inquiry:
        untraced(method, *args, **kwargs)


def _reporting_get(get: Callable[..., Any]) -> Callable[..., Any]:
    def reporting_get(*args: Any, **kwargs: Any) -> Any:
        if type(tracer := current_tracer()) is _Inquiry:
            untraced(tracer.note_download)
        return get(*args, **kwargs)

    return reporting_get


def _method_called(ran: list[dis.Instruction]) -> str:
    """The name of the compiled method that a frame is calling with no arguments, if it is."""
    before = [each for each in ran if "CALL" not in each.opname][-1]
    is_method = before.opname in ("LOAD_METHOD", "LOAD_ATTR") and "CALL" in ran[-1].opname
    return str(before.argval) if is_method and not ran[-1].arg else ""
