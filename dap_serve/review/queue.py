"""The review queue's files, under `review/` in the stack's store.

Every file is written once and never changed, so workers and replicas need no lock, and a reader fetches
only the files that it has not seen.
"""

import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from dap_serve.errors import CorruptDataError, NotFoundError, UnavailableError
from dap_serve.formats.record import DIGEST_PATTERN
from dap_serve.formats.review import Capture, Feedback, TrainingLabels
from dap_serve.schemas.predictions import ID_PATTERN, create_id, get_id_time
from dap_serve.schemas.review import FeedbackRequest, FeedbackResult
from dap_serve.storage.store import Store
from dap_serve.utils.atomic_write import is_staging_name
from dap_serve.utils.concurrency import map_ordered

IMAGES, CAPTURES, FEEDBACK, TRAINING = DIRECTORIES = tuple(
    f"review/{name}" for name in ("images", "captures", "feedback", "training")
)
REMOTE_CONCURRENCY = 64
CAPTURE_DELAY_SECONDS = 3  # feedback for a prediction this recent waits for its capture to be written
POLL_INTERVAL_SECONDS = 0.1
ORPHAN_GRACE_SECONDS = 600  # an image is written before its capture

_RECORD_NAME = re.compile(rf"{ID_PATTERN}\.json")


@dataclass(frozen=True)
class Retention:
    """Limits on the unlabelled captures. Labelled images stay until they are discarded."""

    max_count: int
    max_bytes: int
    max_age_seconds: float


@dataclass(frozen=True, eq=False)
class QueueState:
    captures: dict[str, Capture]  # by id, oldest first
    labels: dict[str, str]  # by image digest
    unreadable_ids: list[str]
    last_feedback_id: str | None

    @cached_property
    def images(self) -> dict[str, Capture]:
        """Each image's oldest capture, which represents it, by image digest and oldest first."""
        images: dict[str, Capture] = {}
        for capture in self.captures.values():
            images.setdefault(capture.image, capture)
        return images

    @cached_property
    def labelled(self) -> list[Capture]:
        return [capture for image, capture in self.images.items() if image in self.labels]

    @cached_property
    def sample(self) -> list[Capture]:
        """The random sample. An image occurs once for each time that it, or a near-duplicate, was drawn."""
        return [capture for capture in self.captures.values() if "sample" in capture.reasons]


class ReviewQueue:
    """Thread-safe. Every method raises UnavailableError if the store fails."""

    def __init__(self, store: Store) -> None:
        self.store, self._lock = store, threading.Lock()
        self._captures: dict[str, Capture | None] = {}  # None if unreadable
        self._feedback: dict[str, Feedback] = {}
        self._state, self._is_stale = QueueState({}, {}, [], None), False

    def read_state(self) -> QueueState:
        """Return the current content. The result is the same object for as long as nothing changes."""
        with self._lock:
            self._is_stale |= self._refresh(self._captures, CAPTURES, self._read_capture)
            self._is_stale |= self._refresh(self._feedback, FEEDBACK, self._read_feedback)
            if self._is_stale:
                self._state, self._is_stale = self._build_state(), False
            return self._state

    def add(self, capture: Capture, image: bytes) -> None:
        """Store `capture`. `image` is its JPEG file, or empty if an earlier capture has stored it."""
        if image:
            self.store.put(_get_image_key(capture.image), image, replace=True, durable=False)
        self.store.put(f"{CAPTURES}/{capture.id}.json", capture.to_stored(), replace=True, durable=False)

    def has_image(self, digest: str) -> bool:
        return self.store.exists(_get_image_key(digest))

    def read_image(self, capture_id: str) -> bytes:
        """Return the JPEG file of a capture, or raise NotFoundError."""
        if re.fullmatch(ID_PATTERN, capture_id):
            with suppress(CorruptDataError):
                if capture := self._state.captures.get(capture_id) or self._read_capture(capture_id):
                    return self.store.get(_get_image_key(capture.image))
        raise _create_missing_error([capture_id[:40]])

    def apply_feedback(self, request: FeedbackRequest) -> FeedbackResult:
        """Label or discard images. If an id is not in the queue, raise NotFoundError and change nothing."""
        state = self._wait_for_captures(request.ids)
        images = {state.captures[capture_id].image for capture_id in request.ids}
        changed = sorted(image for image in images if state.labels.get(image) != request.label)
        if changed:  # also for a discard, so that a later capture of the same image has no label
            feedback_id = create_id()
            if state.last_feedback_id and feedback_id <= state.last_feedback_id:  # another clock is ahead
                feedback_id = f"{int(state.last_feedback_id[:16], 16) + 1:016x}{feedback_id[16:]}"
            feedback = Feedback(format=Feedback.FORMAT, images=changed, label=request.label)
            self.store.put(f"{FEEDBACK}/{feedback_id}.json", feedback.to_stored(), replace=True)
        if request.discard:
            self._delete(
                state, {capture.id for capture in state.captures.values() if capture.image in images}
            )
        previous_labels = Counter(state.labels[image] for image in changed if image in state.labels)
        return FeedbackResult(images=len(images), previous_labels=previous_labels)

    def evict(self, retention: Retention) -> QueueState:
        """Delete the oldest unlabelled captures until the rest is within `retention`, and return the rest."""
        state, min_time = self.read_state(), time.time() - retention.max_age_seconds
        labelled_ids = {capture.id for capture in state.labelled}
        evicted_ids = {
            capture_id for capture_id in state.unreadable_ids if get_id_time(capture_id) < min_time
        }
        count = byte_count = 0
        for capture in reversed(state.captures.values()):
            if capture.id not in labelled_ids:
                count, byte_count = count + 1, byte_count + capture.image_bytes + len(capture.query)
                is_over_limit = count > retention.max_count or byte_count > retention.max_bytes
                if is_over_limit or get_id_time(capture.id) < min_time:
                    evicted_ids.add(capture.id)
        if not evicted_ids:
            return state
        self._delete(state, evicted_ids)
        return self.read_state()

    def delete_orphans(self) -> None:
        """Delete what interrupted writes have left: staging files, and images without a capture."""
        state, min_time = self.read_state(), time.time() - ORPHAN_GRACE_SECONDS
        keys = [
            f"{directory}/{name}"
            for directory in DIRECTORIES
            for name in self.store.list_names(directory)
            if is_staging_name(name)
            or (re.fullmatch(rf"{DIGEST_PATTERN}\.jpg", name) and name[:-4] not in state.images)
        ]
        for key in keys:
            # An unreadable capture may have a later format, and then its image is not an orphan.
            is_orphan = not (state.unreadable_ids and key.endswith(".jpg"))
            if is_orphan and (self.store.get_modified_time(key) or min_time) < min_time:
                self.store.delete(key)

    def save_training_labels(self, checkpoint_digest: str, labels: dict[str, str]) -> None:
        """Record that a checkpoint was trained on the queue, with `labels` by image digest."""
        record = TrainingLabels(format=TrainingLabels.FORMAT, labels=labels)
        self.store.put(f"{TRAINING}/{checkpoint_digest}.json", record.to_stored(), replace=True)

    def list_trained_checkpoints(self) -> set[str]:
        return {name.removesuffix(".json") for name in self.store.list_names(TRAINING)}

    def read_training_labels(self, checkpoint_digest: str) -> dict[str, str]:
        key = f"{TRAINING}/{checkpoint_digest}.json"
        return TrainingLabels.from_stored(self.store.get(key), key).labels

    def copy_to(self, target: Store) -> None:
        """Copy the files that `target` lacks."""

        def copy_file(key: str) -> None:
            with suppress(CorruptDataError):  # it was evicted or discarded meanwhile
                target.put(key, self.store.get(key), replace=True)

        for directory in (FEEDBACK, TRAINING, IMAGES, CAPTURES):  # a capture without its label is evictable
            names = set(self.store.list_names(directory)) - set(target.list_names(directory))
            self._map(copy_file, [f"{directory}/{name}" for name in names if not is_staging_name(name)])

    def _wait_for_captures(self, ids: list[str]) -> QueueState:
        deadline = time.time() + CAPTURE_DELAY_SECONDS
        while True:
            state = self.read_state()
            if not (missing_ids := [capture_id for capture_id in ids if capture_id not in state.captures]):
                return state
            if time.time() > min(get_id_time(min(missing_ids)) + CAPTURE_DELAY_SECONDS, deadline):
                raise _create_missing_error(missing_ids)
            time.sleep(POLL_INTERVAL_SECONDS)

    def _delete(self, state: QueueState, ids: Collection[str]) -> None:
        """Delete captures, and first their unshared images, so that a crash leaves no image unlisted."""
        kept_images = {capture.image for capture in state.captures.values() if capture.id not in ids}
        self._map(self.store.delete, map(_get_image_key, state.images.keys() - kept_images))
        self._map(self.store.delete, [f"{CAPTURES}/{capture_id}.json" for capture_id in ids])

    def _refresh[Value](self, cache: dict[str, Value], directory: str, read: Callable[[str], Value]) -> bool:
        """Make `cache` match the records in `directory`. Return whether it changed."""
        names = filter(_RECORD_NAME.fullmatch, self.store.list_names(directory))
        ids = {name.removesuffix(".json") for name in names}
        new_ids, deleted_ids = list(ids - cache.keys()), cache.keys() - ids
        cache.update(zip(new_ids, self._map(read, new_ids), strict=True))
        for deleted_id in deleted_ids:
            del cache[deleted_id]
        return bool(new_ids or deleted_ids)

    def _read_capture(self, capture_id: str) -> Capture | None:
        key = f"{CAPTURES}/{capture_id}.json"
        try:
            data = self.store.get(key)
        except CorruptDataError:  # it was deleted after the listing
            return None
        with suppress(UnavailableError):  # captures are not synced to disk, so a power cut can truncate one
            return Capture.from_stored(data, key)
        return None

    def _read_feedback(self, feedback_id: str) -> Feedback:
        """An unreadable record is an error, because without it labelled images would be evicted."""
        key = f"{FEEDBACK}/{feedback_id}.json"
        return Feedback.from_stored(self.store.get(key), key)

    def _build_state(self) -> QueueState:
        labels: dict[str, str | None] = {}
        for feedback_id in sorted(self._feedback):
            labels |= dict.fromkeys(self._feedback[feedback_id].images, self._feedback[feedback_id].label)
        return QueueState(
            {key: capture for key in sorted(self._captures) if (capture := self._captures[key])},
            {image: label for image, label in labels.items() if label},
            [key for key, capture in self._captures.items() if not capture],
            max(self._feedback, default=None),
        )

    def _map[Result](self, request: Callable[[str], Result], arguments: Iterable[str]) -> list[Result]:
        if self.store.is_remote:
            return list(map_ordered(request, arguments, REMOTE_CONCURRENCY))
        return list(map(request, arguments))


def _get_image_key(digest: str) -> str:
    return f"{IMAGES}/{digest}.jpg"


def _create_missing_error(ids: list[str]) -> NotFoundError:
    others = f" and {len(ids) - 1:,} more" if len(ids) > 1 else ""
    return NotFoundError(
        f"The review queue lacks the id {ids[0]!r}{others}. The image was not captured, was a "
        "near-duplicate, or has been deleted. `dap review list` and GET /v1/review give the ids."
    )
