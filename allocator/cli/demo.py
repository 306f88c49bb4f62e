"""The `demo` command."""

from rich.console import Console

from allocator import cupy_types
from allocator.cli.demo_footprint import footprint_table
from allocator.cli.demo_graphs import bystander_table, sharing_table
from allocator.device.select import why_no_gpu


def demo() -> None:
    """Run a real workload beside CuPy's pool, and show what graphs gain."""
    console = Console(highlight=False, markup=False)
    reason = why_no_gpu()
    if reason:
        console.print(f"No GPU, so this runs on the host backend, with NumPy. ({reason})\n")
    console.print("Attention decoding, with a cache that grows by one row at each step:")
    console.print(footprint_table(on_gpu=not reason))
    if cupy_types.import_error:
        console.print("\nThe rest of the demo shows graphs, which need CuPy even on the host.")
        return
    console.print("\nCapture y = x * 2 + 1, make other arrays, then replay the graph:")
    console.print(bystander_table(on_gpu=not reason))
    console.print("\nEight graphs on 8 to 64 MiB, replayed in reverse order of capture:")
    console.print(sharing_table(on_gpu=not reason))
