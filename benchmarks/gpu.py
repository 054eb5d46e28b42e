"""The GPU path: its predictions against fp32 on the CPU, its node placement, and its speed beside PyTorch."""

import argparse
import itertools
import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean, median

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.io import ImageReadMode, decode_jpeg, read_file

from dap_serve import Classifier, Stack
from dap_serve.engines.onnx_runtime import CUDA_PROVIDER, import_onnxruntime
from dap_serve.formats.architecture import DEFAULT_BACKBONE
from dap_serve.utils.concurrency import get_cpu_count

BASELINE_BATCH_SIZE = 128
BASELINE_SIZE = 224
REFERENCE_IMAGE_COUNT = 300
REPEAT_COUNT = 3


def compare_predictions(stack: Stack, paths: list[Path]) -> dict:
    """Compare batches on the GPU with single images on the GPU, and with fp32 on the CPU."""
    paths = paths[:: max(len(paths) // REFERENCE_IMAGE_COUNT, 1)]
    reference, results = Classifier(stack, precision="fp32", device="cpu", bulk=True).predict(paths), {}
    for precision in ("fp32", "fp16"):
        classifier = Classifier(stack, precision=precision, device="cuda")
        batched, single = classifier.predict(paths), [classifier.predict([path])[0] for path in paths]
        for name, expected in (("cpu_fp32", reference), ("single_images", single)):
            pairs = list(zip(batched, expected, strict=True))
            differences = [abs(a.confidence - b.confidence) for a, b in pairs]
            results[f"{precision} against {name}"] = {
                "images": len(pairs),
                "same_label": fmean(a.label == b.label for a, b in pairs),
                "confidence_difference_p99": float(np.quantile(differences, 0.99)),
                "confidence_difference_max": max(differences),
            }
    return results


def count_nodes_by_provider(stack: Stack) -> dict:
    """Profile the fp16 graphs. ONNX Runtime deliberately keeps shape arithmetic on the CPU."""
    onnxruntime, size, counts = import_onnxruntime(), stack.base.architecture.size, Counter()
    onnxruntime.preload_dlls()
    state = [np.zeros((4, size, size, 3), np.uint8)]
    with tempfile.TemporaryDirectory() as directory:
        for graph in stack.base.read_graphs("fp16"):
            options = onnxruntime.SessionOptions()
            options.enable_profiling, options.profile_file_prefix = True, f"{directory}/profile"
            session = onnxruntime.InferenceSession(graph, options, [CUDA_PROVIDER])
            inputs = dict(zip((argument.name for argument in session.get_inputs()), state, strict=False))
            _, *state = session.run(None, inputs | stack.base.generator)
            for event in json.loads(Path(session.end_profiling()).read_text()):
                if provider := (event.get("args") or {}).get("provider"):
                    counts[
                        provider if provider == CUDA_PROVIDER else f"{provider}: {event['args']['op_name']}"
                    ] += 1
    return dict(counts)


class _PillowDataset(torch.utils.data.Dataset):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        image = Image.open(self.paths[index]).convert("RGB")
        return torch.from_numpy(np.array(image.resize((BASELINE_SIZE,) * 2, Image.Resampling.BICUBIC)))


def create_baseline(backbone: str, batch_size: int) -> Callable[[Iterator[torch.Tensor]], list[int]]:
    """Return ViT-B/16 at 224 px with a linear head, in fp16, as a CUDA graph over uint8 batches."""
    model = (
        timm.create_model(backbone, pretrained=True, num_classes=10)
        .half()
        .cuda()
        .eval()
        .requires_grad_(False)
    )
    pixels = torch.zeros(batch_size, BASELINE_SIZE, BASELINE_SIZE, 3, dtype=torch.uint8, device="cuda")

    def compute_labels() -> torch.Tensor:
        return model(pixels.permute(0, 3, 1, 2).half() / 127.5 - 1).argmax(1)

    compute_labels()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        labels = compute_labels()

    def classify(batches: Iterator[torch.Tensor]) -> list[int]:
        results = []
        for batch in batches:
            pixels[: len(batch)].copy_(batch, non_blocking=True)
            graph.replay()
            results.append(labels[: len(batch)].clone())
        return torch.cat(results).tolist()

    return classify


def decode_with_nvjpeg(paths: list[Path]) -> Iterator[torch.Tensor]:
    """The images of one set have one size, so they are resized as a batch."""
    for batch in itertools.batched(paths, BASELINE_BATCH_SIZE, strict=False):
        images = torch.stack(
            decode_jpeg([read_file(path) for path in batch], ImageReadMode.RGB, device="cuda")
        )
        resized = F.interpolate(images.float(), (BASELINE_SIZE,) * 2, mode="bicubic", antialias=True)
        yield resized.clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)


def measure_seconds(function: Callable[[], object], repeat_count: int) -> float:
    """Return the median duration, after one call that warms up."""
    durations = []
    for _ in range(repeat_count + 1):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return median(durations[1:])


def measure_speed(stack: Stack, paths: list[Path], backbone: str, image_count: int) -> dict:
    paths = list(itertools.islice(itertools.cycle(paths), image_count))
    classifier, dataset = Classifier(stack, device="cuda"), _PillowDataset(paths)
    classify_batches, classify_one = (create_baseline(backbone, size) for size in (BASELINE_BATCH_SIZE, 1))
    loader = torch.utils.data.DataLoader(
        dataset, BASELINE_BATCH_SIZE, num_workers=get_cpu_count(), pin_memory=True, persistent_workers=True
    )
    pipelines = {
        "dap-serve": lambda: classifier.predict(paths),
        "PyTorch, DataLoader": lambda: classify_batches(iter(loader)),
        "PyTorch, nvJPEG": lambda: classify_batches(decode_with_nvjpeg(paths)),
    }
    rates = {name: len(paths) / measure_seconds(run, REPEAT_COUNT) for name, run in pipelines.items()}
    single_images = {
        "dap-serve": lambda: [classifier.predict([path]) for path in paths[:100]],
        "PyTorch": lambda: [classify_one(iter([dataset[index][None]])) for index in range(100)],
    }
    return {
        "images_per_second": rates,
        "ratio": rates["dap-serve"] / max(rate for name, rate in rates.items() if name != "dap-serve"),
        "latency_ms": {name: 10 * measure_seconds(run, REPEAT_COUNT) for name, run in single_images.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stack")
    parser.add_argument("images", type=Path, help="a directory of JPEG files of one size")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE, help="the timm model of the baseline")
    parser.add_argument("--image-count", type=int, default=12_800)
    parser.add_argument("--parts", nargs="+", default=["nodes", "predictions", "speed"])
    arguments = parser.parse_args()
    stack, paths = (
        Stack(arguments.stack),
        sorted(path for path in arguments.images.rglob("*") if path.is_file()),
    )
    parts = {
        "nodes": lambda: count_nodes_by_provider(stack),
        "predictions": lambda: compare_predictions(stack, paths),
        "speed": lambda: measure_speed(stack, paths, arguments.backbone, arguments.image_count),
    }
    for name in arguments.parts:
        print(name, json.dumps(parts[name]()), flush=True)


if __name__ == "__main__":
    main()
