"""Options and setup that all commands share."""

import io
import logging
import sys
from typing import Annotated

import typer

from dap_serve.cli.output import StderrLogHandler, print_stderr
from dap_serve.clients.client import StackClient
from dap_serve.clients.local import LocalStackClient
from dap_serve.errors import DapError, InvalidInputError
from dap_serve.formats.base import Precision
from dap_serve.stack.stack import Stack

StackOption = Annotated[
    str | None,
    typer.Option(
        "--stack", help="The stack: a directory or an s3:// URL.", show_default="$DAP_STACK, else ./stack"
    ),
]
ServerOption = Annotated[
    str | None, typer.Option("--server", help="Use the stack of the service at this URL, with $DAP_TOKEN.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
PrecisionOption = Annotated[
    Precision | None, typer.Option(help="The backbone's precision.", show_default="int8, or fp16 on a GPU")
]
ReplaceOption = Annotated[
    bool, typer.Option("--replace", help="Replace a task of the same name, keeping its label changes.")
]
DropLabelsOption = Annotated[
    bool, typer.Option("--drop-labels", help="With --replace: allow the task to lose labels.")
]
DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help="Report the result without changing the stack.")
]
RayOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on a Ray cluster; `local` starts one.")
]

_global_options: dict[str, str] = {}  # those given before the subcommand


def create_app(help: str | None = None) -> typer.Typer:
    return typer.Typer(help=help, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def set_global_options(stack: StackOption = None, server: ServerOption = None) -> None:
    _global_options.update({name: value for name, value in (("stack", stack), ("server", server)) if value})


def open_client(stack: str | None, server: str | None) -> StackClient:
    """Return the client that --stack or --server selects, before or after the subcommand."""
    stack, server = stack or _global_options.get("stack"), server or _global_options.get("server")
    if not server:
        return LocalStackClient(stack)
    if stack:
        raise InvalidInputError("Give --stack or --server, not both.")
    from dap_serve.clients.http import HttpStackClient  # httpx is slow to import

    return HttpStackClient(server)


def open_local_stack(stack: str | None) -> Stack:
    """Return the stack of a command that cannot work through a service."""
    return open_client(stack, None).require_stack("This command")


def run_app(app: typer.Typer) -> None:
    """Run `app` with logging to stderr, and convert an expected error to a message and an exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names need not be valid Unicode
    for package in ("dap_serve", "dap_export", "dap_training"):
        logging.getLogger(package).setLevel(logging.INFO)
        logging.getLogger(package).addHandler(StderrLogHandler())
    if sys.stderr.isatty():  # shows the version and the execution provider of `dap predict`
        logging.getLogger(LocalStackClient.__module__).setLevel(logging.DEBUG)
    try:
        app()
    except (DapError, OSError) as error:
        print_stderr(" ".join(["Error:", str(error), *getattr(error, "__notes__", [])]))
        sys.exit(getattr(error, "exit_code", DapError.exit_code))
