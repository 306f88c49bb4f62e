"""The `allocator` command."""

import typer

from allocator.cli.demo import demo
from allocator.cli.replay import replay
from allocator.cli.report import report
from allocator.cli.run import run

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(replay)
app.command()(report)


@app.callback()
def main() -> None:
    """A best-fit caching GPU memory allocator for CuPy."""
