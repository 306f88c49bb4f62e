"""The `allocator` command."""

import typer

from allocator.cli.demo import demo

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)


@app.callback()
def main() -> None:
    """A best-fit caching GPU memory allocator for CuPy."""
