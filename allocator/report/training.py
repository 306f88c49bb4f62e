"""Tells from call stacks which part of a PyTorch training step made a request."""

import re

import numpy as np
from numpy.typing import NDArray

from allocator.diagnostics.trace import Trace
from allocator.heap.events import Action
from allocator.report.case import Case
from allocator.support.call_sites import IN_BACKWARD, Stack

_IN_A_MODULE = re.compile(r"torch[/\\]nn[/\\]")
_IN_AN_OPTIMIZER = re.compile(r"torch[/\\]optim[/\\]")
_TOO_LARGE = {
    IN_BACKWARD: "the first backward pass did not fit beside the model and its activations: use a "
    "smaller batch or model, lower precision, or activation checkpointing",
    _IN_AN_OPTIMIZER: "the optimizer's first step did not fit beside the model and its gradients: "
    "use a smaller model, lower precision, or an optimizer that keeps less state",
}


def too_large(trace: Trace, moment: int) -> str | None:
    """A clause, if that request was in the first backward pass or the optimizer's first step."""
    numbers = _stacks_of_requests(trace, 0, moment)
    for pattern, clause in _TOO_LARGE.items():
        own = [n for n in np.unique(numbers) if _passes_through(trace.stacks[n], pattern)]
        if (inside := np.isin(numbers, own))[inside.argmax() :].all():
            return clause
    return None


def may_be_layers(case: Case, first: int) -> bool:
    """Stacks cannot tell one forward pass from many, if nothing is allocated between them."""
    trace = case.trace
    last = case.failure.event if case.failure else int(trace.live.argmax())
    numbers = np.unique(_stacks_of_requests(trace, first, last))
    return all(_passes_through(trace.stacks[number], _IN_A_MODULE) for number in numbers)


def is_kept_by_autograd(case: Case, first: int, size: int) -> bool:
    """A module made what has grown from that event on, and variables hold far less."""
    trace, found = case.trace, sum(holder.size for holder in case.holders)
    is_a_modules = _passes_through(trace.stacks[trace.origins[first]], _IN_A_MODULE)
    return is_a_modules and 0 < found < size / 2


def _stacks_of_requests(trace: Trace, first: int, last: int) -> NDArray[np.uint32]:
    events = trace.events[first : last + 1]
    numbers: NDArray[np.uint32] = events["site"][events["action"] != Action.FREE]
    return numbers


def _passes_through(stack: Stack, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(frame.filename) or pattern.search(frame.name) for frame in stack)
