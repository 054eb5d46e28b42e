"""The progress callback of long-running operations."""

import logging
from collections.abc import Callable, Iterable, Iterator

Progress = Callable[[str, int, int], None]  # called with (stage, completed count, total count)

MIN_ESTIMATED_SECONDS = 20  # a shorter stage needs no estimate

logger = logging.getLogger(__name__)


def log_estimated_time(stage: str, seconds: float) -> None:
    if seconds >= MIN_ESTIMATED_SECONDS:
        duration = f"{seconds:.0f} seconds" if seconds < 120 else f"{seconds / 60:.0f} minutes"
        logger.info("%s will take about %s.", stage, duration)


def ignore_progress(stage: str, done: int, total: int) -> None:
    pass


def track_progress[Item](items: Iterable[Item], progress: Progress, stage: str, total: int) -> Iterator[Item]:
    """Yield `items`, calling `progress` before the first and after each."""
    progress(stage, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        progress(stage, done, total)
