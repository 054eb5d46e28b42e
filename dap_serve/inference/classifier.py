"""The classifier: images in, predictions out, from the stack's newest version."""

from collections.abc import Iterable, Iterator
from functools import partial
from os import PathLike

import numpy as np

from dap_serve.engines.engine import Engine, create_engine, validate_device
from dap_serve.engines.onnx_runtime import CPU_PROVIDER
from dap_serve.errors import InvalidInputError
from dap_serve.formats.base import Precision, validate_precision
from dap_serve.images import ImageSource
from dap_serve.inference.batches import map_batches
from dap_serve.inference.cascade import Decisions, run_cascade
from dap_serve.inference.loader import VersionLoader
from dap_serve.inference.snapshot import Snapshot
from dap_serve.schemas.predictions import Prediction, Score, require_prediction
from dap_serve.stack.stack import Stack

DEFAULT_TOP = 5


class Classifier:
    """Classifies images with the newest version of a stack. Thread-safe.

    If that version fails to load, the last loadable one stays in use and `load_error` gives the cause.

    Args:
        stack: A `Stack` or its location. By default $DAP_STACK, else ./stack.
        version: Use this version, and do not follow the stack.
        precision: int8, fp16 or fp32. By default int8 on a CPU and fp16 on a GPU.
        threads: By default, the number of usable cores.
        bulk: Give each thread its own image, which raises throughput and the latency of a single image.
        device: cpu or cuda. By default $DAP_DEVICE, else a GPU if the `gpu` extra is installed and finds one.
    """

    def __init__(
        self,
        stack: Stack | str | PathLike[str] | None = None,
        *,
        version: int | None = None,
        precision: Precision | None = None,
        threads: int | None = None,
        bulk: bool = False,
        device: str | None = None,
    ) -> None:
        if precision is not None:
            validate_precision(precision)
        validate_device(device)
        for name, value, minimum in (("version", version, 0), ("threads", threads, 1)):
            if value is not None and value < minimum:
                raise InvalidInputError(f"{name} is {value}, but must be {minimum} or more.")
        self.stack = stack if isinstance(stack, Stack) else Stack(stack)
        engine_factory = partial(
            create_engine, precision=precision, threads=threads, bulk=bulk, device=device
        )
        self.loader = VersionLoader(self.stack, engine_factory, version)

    @property
    def load_error(self) -> str | None:
        """Why the newest version is not the one in use, or None."""
        return self.loader.load_error

    @property
    def engine(self) -> Engine:
        return self.loader.get_engine(self.stack.base)

    @property
    def provider(self) -> str:
        """The ONNX Runtime execution provider in use."""
        return self.engine.provider

    def predict(
        self, images: Iterable[ImageSource], *, top: int = DEFAULT_TOP, task: str | None = None
    ) -> list[Prediction]:
        """Return a prediction for each of `images`, or raise InvalidInputError for the first unreadable one.

        Args:
            images: Paths, encoded bytes, Pillow images or uint8 RGB arrays.
            top: The number of labels in each prediction's `top`.
            task: Choose among this task's labels only.
        """
        return [require_prediction(result) for result in self.stream(images, top=top, task=task)]

    def stream(
        self, images: Iterable[ImageSource], *, top: int = DEFAULT_TOP, task: str | None = None
    ) -> Iterator[Prediction | InvalidInputError]:
        """Like `predict`, but lazy, and yields the error of an unreadable image. One version predicts all."""
        check_arguments(images, top)
        return self.classify_images(self.get_snapshot(task), images, top)

    def get_snapshot(self, task: str | None = None, min_version: int = 0) -> Snapshot:
        """Return the version to predict with, restricted to `task` if one is given."""
        snapshot = self.loader.get_snapshot(min_version)
        return snapshot if task is None else snapshot.select_task(task)

    def classify_images(
        self, snapshot: Snapshot, images: Iterable[ImageSource], top: int
    ) -> Iterator[Prediction | InvalidInputError]:
        classify = partial(self.classify_pixels, snapshot, top=top)
        engine = self.loader.get_engine(snapshot.base)
        return map_batches(
            images, snapshot.read_pixels, classify, engine, use_processes=engine.provider != CPU_PROVIDER
        )

    def classify_pixels(self, snapshot: Snapshot, pixels: np.ndarray, top: int) -> list[Prediction]:
        """Classify one batch of `Snapshot.read_pixels` results, uint8 [N, size, size, 3]."""
        decisions = run_cascade(snapshot, self.loader.get_engine(snapshot.base), pixels)
        return create_predictions(snapshot, decisions, top)


def create_predictions(snapshot: Snapshot, decisions: Decisions, top: int) -> list[Prediction]:
    """Name the labels and tasks of `decisions`, with `top` scores for each image."""
    index = snapshot.label_index
    top_labels = np.argsort(-decisions.probabilities, kind="stable")[:, :top]
    columns = (
        top_labels,
        np.take_along_axis(decisions.probabilities, top_labels, 1),
        decisions.predicted_tasks,
        decisions.is_unknown,
        decisions.used_second_pass,
        decisions.depths < snapshot.base.architecture.depth,
    )
    predictions = []
    for labels, confidences, task, unknown, second_pass, early_exit in zip(
        *(column.tolist() for column in columns), strict=True
    ):
        scores = [
            Score(index.label_names[label], value) for label, value in zip(labels, confidences, strict=True)
        ]
        label, confidence = scores[0].label, scores[0].confidence
        predictions.append(
            Prediction(
                label,
                confidence,
                index.task_names[task],
                unknown,
                scores,
                second_pass,
                early_exit,
                snapshot.version,
            )
        )
    return predictions


def check_arguments(images: Iterable[ImageSource], top: int) -> None:
    """Validate the arguments of `predict` and `stream`, for both `Classifier` and `Client`."""
    if (
        isinstance(images, str | bytes | PathLike)
        or not isinstance(images, Iterable)
        or getattr(images, "ndim", 4) != 4
    ):
        raise InvalidInputError(
            f"images is one {type(images).__name__}, but must be a list of images, such as [image]."
        )
    if top < 1:
        raise InvalidInputError(f"top is {top}, but must be 1 or more.")
