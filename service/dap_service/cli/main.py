"""`dap serve` and `dap demo`."""

import os
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from dap_serve.cli.options import StackOption, create_app, open_local_stack
from dap_serve.formats.architecture import DEFAULT_BACKBONE
from dap_serve.utils.imports import require_extra

from .launch import build_launch_command

app = create_app()


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="0.0.0.0 accepts other machines.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 3000,
    workers: Annotated[int | None, typer.Option(min=1, max=256, show_default="$DAP_WORKERS, else 1")] = None,
    capture: Annotated[
        str | None,
        typer.Option(
            help="Keep for review any of unknown,unsure,sample.",
            show_default="$DAP_CAPTURE, else none",
        ),
    ] = None,
    stack: StackOption = None,
) -> None:
    """Serve the stack over HTTP, with its page at /. Writes require $DAP_TOKEN to be set.

    \b
    Example:
      DAP_TOKEN=secret dap serve --port 3000
    """
    if capture is not None:
        os.environ["DAP_CAPTURE"] = capture
    command, environment = build_launch_command(open_local_stack(stack), host, port, workers)
    # In this process, so that signals reach BentoML's supervisor on every platform.
    os.environ.update(environment)
    sys.argv = command[command.index("bentoml") :]
    runpy.run_module("bentoml", run_name="__main__")


@app.command()
def demo(
    data: Annotated[
        Path | None, typer.Option(help="Labelled images.", show_default="scikit-learn's digits")
    ] = None,
    backbone: Annotated[str, typer.Option(help="A timm name or a local weights file.")] = DEFAULT_BACKBONE,
    size: Annotated[int | None, typer.Option(help="The input size in pixels.", show_default="160")] = None,
) -> None:
    """Serve one task, add a second live, and learn a third from captured traffic.

    \b
    Example:
      dap demo --data photos/leaves
    """
    with require_extra("train"), tempfile.TemporaryDirectory() as directory:
        from .demo import run_demo

        run_demo(Path(directory), data, backbone, size)
