"""The `dap` command. The other packages add their subcommands as entry points."""

import sys
from importlib.metadata import entry_points, version
from typing import Annotated

import typer

from dap_serve.cli import bench as bench_command
from dap_serve.cli import predict as predict_command
from dap_serve.cli import review as review_commands
from dap_serve.cli import stack as stack_commands
from dap_serve.cli.options import ServerOption, StackOption, create_app, run_app, set_global_options

HELP = """An image classifier that keeps learning.

\b
Example:
  dap train photos/leaves && dap predict leaf.jpg
"""


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"dap-serve {version('dap-serve')}")
        raise typer.Exit


def _parse_global_options(
    stack: StackOption = None,
    server: ServerOption = None,
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the release.")] = False,
) -> None:
    set_global_options(stack, server)


def create_root_app(*, load_plugins: bool = True) -> typer.Typer:
    """Return the `dap` command, with the other packages' subcommands if `load_plugins`."""
    app = create_app(HELP)
    app.callback()(_parse_global_options)
    app.command()(predict_command.predict)
    app.command("bench")(bench_command.run_benchmark)
    app.add_typer(stack_commands.app, name="stack")
    app.add_typer(review_commands.app, name="review")
    for entry_point in entry_points(group="dap.commands") if load_plugins else ():
        app.add_typer(entry_point.load())
    return app


def main() -> None:
    # Importing the other packages' commands would delay the first prediction.
    run_app(create_root_app(load_plugins=sys.argv[1:2] != ["predict"]))
