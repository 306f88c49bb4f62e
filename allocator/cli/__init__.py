"""The `allocator` command.

`run` runs a user's program, `offline` has the commands that read a file, and `demo` shows the
allocator at work. Typer makes each command's docstring its help.
"""

import typer

from allocator.cli.demo import demo
from allocator.cli.offline import replay, report
from allocator.cli.run import run

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(replay)
app.command()(report)


@app.callback()
def main() -> None:
    """A best-fit caching GPU memory allocator for CuPy."""
