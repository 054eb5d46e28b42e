"""`dap export`, which is also `dap-export`, and `dap stack compile`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import dap_export
from dap_serve.cli.options import StackOption, create_app, open_local_stack, run_app
from dap_serve.cli.output import format_count, print_line, show_progress
from dap_serve.cli.stack import app as stack_app

app = create_app()


@app.command("export")
def export_model(
    ckpt: Annotated[
        list[Path] | None, typer.Option(help="A checkpoint to include; it replaces a task of its name.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(show_default="the last checkpoint's name, else stack-vN.onnx")
    ] = None,
    version: Annotated[
        int | None, typer.Option(help="The stack's version.", show_default="the current one")
    ] = None,
    only: Annotated[bool, typer.Option("--only", help="Omit the stack's tasks.")] = False,
    precision: Literal["int8", "fp32"] = "int8",
    images: Annotated[
        Path | None, typer.Option(help="Check the file on these images, not on seeded ones.")
    ] = None,
    stack: StackOption = None,
) -> None:
    """Write one ONNX file, with pixels in and labels out, and check it against PyTorch.

    \b
    Example:
      dap-export --ckpt task7.pt
    """
    source = open_local_stack(stack)
    version = source.version if version is None else version
    out = out or (ckpt[-1].with_suffix(".onnx") if ckpt else Path(f"stack-v{version}.onnx"))
    parity = dap_export.export(
        source, out, ckpt or (), version=version, only=only, precision=precision, images=images
    )
    print_line(f"Wrote {out} ({out.stat().st_size / 1e6:.0f} MB, {precision}). It takes uint8 [N, H, W, 3].")
    inputs = format_count(parity.image_count, "image" if images else "seeded input")
    summary = f"Checked against PyTorch on {inputs}"
    if precision == "fp32":
        print(f"{summary}: probabilities within {parity.max_difference:.0e}.")
    else:
        agreement = (
            f", and {parity.agreed_count} of {parity.confident_count} confident labels agree"
            if images
            else ""
        )
        print(f"{summary}: queries have a cosine of {parity.mean_cosine:.3f}{agreement}.")


@stack_app.command("compile")
def compile_stack(stack: StackOption = None) -> None:
    """Rebuild the base's graphs from its weights, with no retraining. Needs the `train` extra.

    \b
    Example:
      dap stack compile
    """
    base = open_local_stack(stack).base
    with show_progress() as progress:
        dap_export.compile_base(base, progress)
    print_line(f"Compiled the base {base}. Running services use the new graphs after a restart.")


def main() -> None:
    run_app(app)
