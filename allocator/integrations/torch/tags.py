"""Gives a backward pass the tag of the code that started it, so that gradients can be offloaded.

A tag is local to its thread, but PyTorch runs a backward pass on threads of its own, which may work
for several passes in turn. Each pass has a number, which any thread can ask for while it runs part
of that pass. So `current_tag`, in `heap/_fast_path.pyx`, looks that number up in a table.

The number is not known until the pass has begun. A hook on each node at which the pass starts
therefore fills the table in, before any gradient is computed, and the entry goes as the pass ends.

PyTorch could carry the tag in its thread-local objects. But version 2.11 cannot remove one, and a
thread that ends with one can hang Python's exit. Running the pass on the caller's thread would
change which threads have cuBLAS handles, and so break a later capture.

The GIL guards the table.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from allocator.heap._fast_path import current_tag, follow_backward_passes
from allocator.integrations.torch.patches import Patch
from allocator.runtime import Runtime


def patch_tags(torch: Any, runtime: Runtime) -> None:
    current_pass = getattr(torch._C, "_current_graph_task_id", None)
    if Patch.BACKWARD.fits(current_pass and hasattr(torch.autograd, "_engine_run_backward")):
        wrap = functools.partial(_carrying_tags, torch.autograd, torch._C._current_graph_task_id)
        Patch.BACKWARD.wrap(torch.autograd, "_engine_run_backward", wrap)
    drop_workspaces = getattr(torch._C, "_cuda_clearCublasWorkspaces", None)
    # A graph that is not watched would go on using a workspace that nothing has frozen for it.
    if Patch.WORKSPACES.fits(drop_workspaces) and runtime.watch_captures:
        runtime.drop_workspaces = drop_workspaces


def _carrying_tags(
    autograd: Any, current_pass: Callable[[], int], run_backward: Callable[..., Any]
) -> Callable[..., Any]:
    tags_of_passes = follow_backward_passes(current_pass)

    @functools.wraps(run_backward)
    def run(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        # Without multithreading, as in compiled autograd, the pass runs on this thread.
        if (tag := current_tag()) is None or not autograd.is_multithreading_enabled():
            return run_backward(outputs, *args, **kwargs)

        def note_pass(gradients: object) -> None:
            tags_of_passes[number := current_pass()] = tag
            undo.callback(tags_of_passes.pop, number, None)

        with ExitStack() as undo:
            for node in _first_nodes(autograd.graph, outputs):
                undo.enter_context(node.register_prehook(note_pass))
            return run_backward(outputs, *args, **kwargs)

    return run


def _first_nodes(graph: Any, outputs: Sequence[Any]) -> list[Any]:
    """Return the outputs' nodes. PyTorch itself raises for an output that has none."""
    edges = [each for each in outputs if isinstance(each, graph.GradientEdge)]
    tensors = [each for each in outputs if getattr(each, "requires_grad", False)]
    return [edge.node for edge in (*edges, *map(graph.get_gradient_edge, tensors))]
