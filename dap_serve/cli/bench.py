"""`dap bench`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from dap_serve.cli.options import JsonOption, PrecisionOption, ServerOption, StackOption, open_client
from dap_serve.cli.output import format_count, print_line, print_skipped, print_stderr
from dap_serve.clients.benchmark import DEFAULT_SECONDS, BenchmarkResult, create_synthetic_images
from dap_serve.image_files import find_images


def run_benchmark(
    images: Annotated[
        list[Path] | None, typer.Argument(help="Images and directories.", show_default="synthetic images")
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long to measure.")] = DEFAULT_SECONDS,
    precision: PrecisionOption = None,
    as_json: JsonOption = False,
    stack: StackOption = None,
    server: ServerOption = None,
) -> None:
    """Measure latency and throughput, from file to label.

    \b
    Example:
      dap bench photos/ --seconds 30
    """
    client = open_client(stack, server)
    with nullcontext(find_images(images)) if images else create_synthetic_images() as paths:
        result = client.run_benchmark(paths, seconds, precision)
    print_skipped(result.skipped)
    if as_json:
        print(result.model_dump_json())
    else:
        _print_result(result)
    if not images:
        print_stderr("Synthetic images rarely exit early. Give your own images for representative figures.")


def _print_result(result: BenchmarkResult) -> None:
    threads = f", {format_count(result.threads, 'thread')}" if result.threads else ""
    latencies = ", ".join(f"{name} {value:,.1f} ms" for name, value in result.latency_ms.items())
    print_line(f"Version {result.version}: {result.precision} on {result.provider}{threads}")
    print_line(f"Latency:       {latencies} ({format_count(result.latency_samples, 'sample')})")
    print_line(f"Throughput:    {result.images_per_second:,.1f} images/s at concurrency {result.concurrency}")
    print_line(f"Early exits:   {result.early_exit_share:.1%} of {format_count(result.images, 'image')}")
    print_line(f"Second passes: {result.second_pass_share:.1%}")
