"""Time and peak memory of the whole `dap train` command, against one full-depth pass over the same images.

first: on an empty stack, so it also creates the base and trains the base generator.
later: on a base without a generator, so it can train a task generator.
quick: with --quick, on the same base.
paper: with the paper's recipe, on an existing base. It is slow, and runs only if --parts names it.
"""

import argparse
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from huggingface_hub.constants import HF_HOME

from dap_serve import Stack
from dap_serve.engines.engine import compute_queries, create_engine
from dap_serve.formats.base import Base
from dap_serve.images import read_pixels
from dap_serve.inference.batches import map_batches
from dap_training.data.index import DatasetIndex, read_index
from datasets import SPLITS, add_model_arguments, create_parser, get_result, limit_images, select_labels
from stacks import get_frozen_base, link_base
from timing import DAP_EXECUTABLE, measure_seconds

PARTS = ("first", "later", "quick", "paper")
MEMORY_POLL_SECONDS = 0.05


def measure_command(directory: Path, *arguments: object) -> dict[str, float]:
    """Run `dap` in `directory`. Memory is sampled, since a child's ru_maxrss starts at its parent's."""
    # A new cache directory keeps it from resuming an interrupted run. Downloaded weights stay cached.
    environment = os.environ | {"XDG_CACHE_HOME": str(directory / "cache"), "HF_HOME": HF_HOME}
    start_time, peak_bytes = time.perf_counter(), 0
    with psutil.Popen([DAP_EXECUTABLE, *map(str, arguments)], cwd=directory, env=environment) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(MEMORY_POLL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return {"seconds": time.perf_counter() - start_time, "peak_mb": peak_bytes / 1e6}


def measure_full_pass(base: Base, paths: list[Path], device: str | None) -> float:
    """Return the seconds to decode `paths` and run every layer on them, with a loaded engine."""
    engine, size = create_engine(base, bulk=True, device=device), base.architecture.size

    def run_pass(paths: list[Path]) -> None:
        list(
            map_batches(
                paths,
                lambda path: read_pixels(path, size),
                lambda pixels: compute_queries(engine, pixels, base.generator),
                engine,
            )
        )

    run_pass(paths[: engine.batch_size * engine.max_concurrency])
    return measure_seconds(run_pass, paths)


def link_images(index: DatasetIndex, directory: Path) -> Path:
    for example in index.examples:
        source = example.read_content().absolute()
        (directory / example.label).mkdir(parents=True, exist_ok=True)
        (directory / example.label / source.name).symlink_to(source)
    return directory


def measure_training(arguments: argparse.Namespace, part: str) -> dict:
    index = read_index(arguments.data / arguments.set).select_splits("train")
    index = limit_images(select_labels(index, index.labels[: arguments.labels]), arguments.images)
    device_flags = ["--device", arguments.device] if arguments.device else []
    base_flags = ["--backbone", arguments.backbone, *(["--size", arguments.size] if arguments.size else [])]
    with tempfile.TemporaryDirectory(dir=arguments.work) as name:
        directory = Path(name).absolute()
        flags = ["--stack", directory / "stack", *device_flags]
        if part == "first":
            flags += base_flags
        elif part == "paper":
            base_images = link_images(limit_images(index, 1), directory / "base-images")
            measure_command(
                directory, "init", base_images, "--recipe", "paper", "--epochs", 1, *flags, *base_flags
            )
        else:
            link_base(
                get_frozen_base(arguments.work, arguments.backbone, arguments.size), directory / "stack"
            )
            flags += ["--quick"] if part == "quick" else []
        result = measure_command(directory, "train", link_images(index, directory / "photos"), *flags)
        paths = [example.read_content() for example in index.examples]
        pass_seconds = measure_full_pass(Stack(directory / "stack").base, paths, arguments.device)
    return result | {
        "images": len(paths),
        "pass_seconds": pass_seconds,
        "ratio": result["seconds"] / pass_seconds,
    }


def main() -> None:
    parser = create_parser(__doc__, parts=PARTS)
    add_model_arguments(parser)
    parser.add_argument("--set", choices=list(SPLITS), default="pets")
    parser.add_argument("--labels", type=int, default=27)
    parser.set_defaults(images=20, parts=PARTS[:-1])
    arguments = parser.parse_args()
    for part in arguments.parts:
        get_result(arguments, f"training-time-{arguments.set}-{part}", measure_training, arguments, part)


if __name__ == "__main__":
    main()
