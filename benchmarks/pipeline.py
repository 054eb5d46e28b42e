"""The library's own overhead: classifying a list of images on a backbone that costs almost nothing.

The backbone is that of http_throughput.py. The baseline is decoding the same files on one thread. Each round
measures both, and the medians over the rounds are printed.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from statistics import median

from dap_serve import Classifier
from dap_serve.image_files import find_images
from datasets import print_result
from http_throughput import create_image, create_stack
from timing import run_in_turns


def measure_pipeline(classifier: Classifier, paths: list[Path], round_count: int) -> dict[str, float]:
    read_pixels = classifier.get_snapshot().read_pixels
    candidates = {"decode": lambda paths: list(map(read_pixels, paths)), "predict": classifier.predict}
    calls = run_in_turns(candidates, [paths] * round_count, turn_size=1)
    decode_ms, predict_ms = ([milliseconds / len(paths) for milliseconds, _ in calls[name]] for name in calls)
    return {
        "decode_ms_per_image": median(decode_ms),
        "predict_ms_per_image": median(predict_ms),
        "ratio": median(predict / decode for predict, decode in zip(predict_ms, decode_ms, strict=True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "sources", nargs="*", type=Path, help="images or directories; by default a 64 px JPEG"
    )
    parser.add_argument("--images", type=int, default=1000, help="in the list; the sources repeat")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        (default_path := Path(directory, "image.jpg")).write_bytes(create_image())
        sources = itertools.cycle(find_images(arguments.sources or [default_path]))
        paths, stack = list(itertools.islice(sources, arguments.images)), create_stack(Path(directory))
        for name, is_bulk in (("pipeline", False), ("pipeline-bulk", True)):
            print_result(name, measure_pipeline(Classifier(stack, bulk=is_bulk), paths, arguments.rounds))


if __name__ == "__main__":
    main()
