"""Keeps `torch.compile` from tracing the allocator, and from using its trees of CUDA graphs.

Those trees save and restore the state of PyTorch's own allocator. The older kind of graph, which
needs no such thing, silently overwrites the outputs of an earlier call, so it is no substitute.
"""

import functools
import warnings
from types import ModuleType
from typing import Any

from allocator.integrations.torch.patches import Patch, parameters_of
from allocator.support.imports import when_imported

_REASON = "cupy-allocator is PyTorch's allocator, and CUDA graph trees need PyTorch's own"


def patch_compiler(torch: Any) -> None:
    """These modules take seconds to import, so each is patched only once the program needs it."""
    when_imported("torch._dynamo.trace_rules", _skip_this_package)
    when_imported("torch._dynamo.backends.cudagraphs", _patch_backend)
    when_imported("torch._inductor.output_code", functools.partial(_patch_inductor, torch))


@functools.cache
def _warn_once() -> None:
    message = (
        f"torch.compile runs without CUDA graphs, because {_REASON}. The results are the same. "
        "To save the launches, capture the compiled function with torch.cuda.graph."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _skip_this_package(rules: ModuleType) -> None:
    if Patch.TRACING.fits(parameters_of(getattr(rules, "add", None)) == ["import_name"]):
        rules.add("allocator")


def _patch_backend(backend: ModuleType) -> None:
    def check_for_skip(*_: object, **__: object) -> str:
        _warn_once()
        return _REASON

    Patch.GRAPH_TREES.replace(backend, {"check_for_skip": check_for_skip})


def _patch_inductor(torch: Any, module: ModuleType) -> None:
    """Every compiled graph passes through `post_compile`, also when it comes from the cache."""
    kind: Any = getattr(module, "CompiledFxGraph", None)
    original: Any = getattr(kind, "post_compile", None)
    if not Patch.GRAPH_TREES.fits(parameters_of(original)[3:] == ["graph_kwargs"]):
        return

    @functools.wraps(original)
    def post_compile(self: Any, example_inputs: Any, constants: Any, graph_kwargs: Any) -> Any:
        # The forward and the backward graph share this flag, and each heeds the other's change.
        wanted = graph_kwargs.get("cudagraphs")
        uses_trees = wanted and torch._inductor.config.triton.cudagraph_trees
        if uses_trees and Patch.GRAPH_TREES.fits(hasattr(wanted, "value")):
            wanted.value = False
            if "cuda" in self.device_types:
                _warn_once()
        return original(self, example_inputs, constants, graph_kwargs)

    kind.post_compile = post_compile
