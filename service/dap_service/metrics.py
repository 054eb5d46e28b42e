"""Prometheus metrics, aggregated over the workers. Every label has a bounded set of values."""

import os
from collections import Counter as Tally
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from dap_serve.schemas.predictions import Prediction

MAX_TASK_LABELS = 100  # a worker counts further tasks under OTHER_TASKS
OTHER_TASKS = "(others)"
LATENCY_BUCKETS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Metrics:
    def __init__(self) -> None:
        self.latency = Histogram(
            "dap_request_seconds", "Request latency.", ["route", "status"], buckets=LATENCY_BUCKETS
        )
        self.predictions = Counter("dap_predictions", "Images classified.", ["task"])
        self.unknowns = Counter("dap_unknowns", "Images flagged as unknown.")
        self.second_passes = Counter("dap_second_passes", "Images that took a second pass.")
        self.early_exits = Counter("dap_early_exits", "Images decided before the last layer.")
        self.captures = Counter("dap_captures", "Images selected for review.", ["outcome"])
        self.version = Gauge(
            "dap_version", "The oldest version that a worker uses.", multiprocess_mode="livemin"
        )
        self.load_error = Gauge(
            "dap_fault", "1 if the stack is unreachable, damaged or deleted.", multiprocess_mode="livemax"
        )
        self._task_names: set[str] = set()

    def record_request(self, route: str, status_code: int, seconds: float) -> None:
        self.latency.labels(route, status_code).observe(seconds)

    def record_predictions(self, predictions: Sequence[Prediction]) -> None:
        for task, count in Tally(prediction.task for prediction in predictions).items():
            if len(self._task_names) < MAX_TASK_LABELS:
                self._task_names.add(task)
            self.predictions.labels(task if task in self._task_names else OTHER_TASKS).inc(count)
        self.unknowns.inc(sum(prediction.unknown for prediction in predictions))
        self.early_exits.inc(sum(prediction.early_exit for prediction in predictions))
        self.second_passes.inc(sum(prediction.second_pass for prediction in predictions))


def render_metrics() -> bytes:
    """Return the text exposition of all workers' metrics, without the gauges of dead workers."""
    for path in Path(os.environ["PROMETHEUS_MULTIPROC_DIR"]).glob("gauge_live*.db"):
        if not psutil.pid_exists(pid := int(path.stem.rpartition("_")[2])):
            with suppress(FileNotFoundError):  # another worker deleted it first
                multiprocess.mark_process_dead(pid)
    multiprocess.MultiProcessCollector(registry := CollectorRegistry())
    return generate_latest(registry)
