"""Random sequences of writes and maintenance, checked against a model of plain dictionaries."""

import tempfile
from contextlib import nullcontext

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from dap_serve import Classifier, Stack
from dap_serve.clients.local import list_tasks
from dap_serve.errors import ConflictError
from dap_serve.maintenance import collect_garbage, copy_stack, verify_stack
from dap_serve.storage.store import compute_digest
from helpers.samples import modify_checkpoint

NEW_NAMES = ["x", "y"]  # no checkpoint has these labels


class StackMachine(RuleBasedStateMachine):
    """`history[version]` maps a task's name to its checkpoint's digest and its label changes."""

    def __init__(self, stack, checkpoints, images, backup_directory):
        super().__init__()
        self.stack, self.checkpoints, self.images = stack, checkpoints, images
        self.backup, self.classifier = Stack(backup_directory), Classifier(stack.location)
        self.history, self.stored_digests, self.predictions_by_state = [{}], set(), {}

    @property
    def tasks(self):
        return self.history[-1]

    def get_labels(self, digest, changes):
        return [name for label in self.checkpoints[digest].info.labels if (name := changes.get(label, label))]

    def apply_write(self, write, expected_tasks, is_refused=False):
        with pytest.raises(ConflictError) if is_refused else nullcontext():
            assert write().changed == (expected_tasks != self.tasks)
            if expected_tasks != self.tasks:
                self.history.append(expected_tasks)

    @rule(data=st.data(), replace=st.booleans(), drop_labels=st.booleans())
    def add_task(self, data, replace, drop_labels):
        digest = list(self.checkpoints)[data.draw(st.integers(0, len(self.checkpoints) - 1))]
        info, is_refused = self.checkpoints[digest].info, False
        old_digest, changes = self.tasks.get(info.name, (digest, {}))
        if old_digest != digest:
            old_labels = self.get_labels(old_digest, changes)
            changes = {label: name for label, name in changes.items() if label in info.labels or not name}
            new_labels = self.get_labels(digest, changes)
            is_refused = not (replace and new_labels and (drop_labels or set(old_labels) <= set(new_labels)))
        self.apply_write(
            lambda: self.stack.add(self.checkpoints[digest], replace=replace, drop_labels=drop_labels),
            self.tasks | {info.name: (digest, changes)},
            is_refused,
        )
        if not is_refused:
            self.stored_digests.add(digest)

    @precondition(lambda self: self.tasks)
    @rule(data=st.data())
    def remove_task(self, data):
        name = data.draw(st.sampled_from(sorted(self.tasks)))
        remaining_tasks = {other: task for other, task in self.tasks.items() if other != name}
        self.apply_write(lambda: self.stack.remove(name), remaining_tasks)

    @precondition(lambda self: self.tasks)
    @rule(data=st.data(), new_name=st.sampled_from([*NEW_NAMES, None]))
    def rename_or_retire_label(self, data, new_name):
        labels = {label for task in self.tasks.values() for label in self.get_labels(*task)}
        label, expected_tasks = data.draw(st.sampled_from(sorted(labels))), {}
        for name, (digest, changes) in self.tasks.items():
            originals = [
                old for old in self.checkpoints[digest].info.labels if changes.get(old, old) == label
            ]
            expected_tasks[name] = digest, changes | dict.fromkeys(originals, new_name)
        self.apply_write(
            lambda: self.stack.rename_label(label, new_name) if new_name else self.stack.retire_label(label),
            expected_tasks,
            is_refused=not all(self.get_labels(*task) for task in expected_tasks.values()),
        )

    @precondition(lambda self: len(self.history) > 1)
    @rule(data=st.data())
    def roll_back(self, data):
        version = data.draw(st.integers(0, len(self.history) - 1))
        is_refused = any(digest not in self.stored_digests for digest, _ in self.history[version].values())
        self.apply_write(lambda: self.stack.rollback(version), self.history[version], is_refused)

    @precondition(lambda self: len(self.history) > 2)
    @rule(keep=st.integers(1, 2))
    def run_gc(self, keep):
        collect_garbage(self.stack, keep, grace_hours=0)
        self.stored_digests &= {digest for tasks in self.history[-keep:] for digest, _ in tasks.values()}
        assert self.stored_digests == set(self.stack.store.list_names("blobs")) & self.checkpoints.keys()

    @precondition(lambda self: len(self.history) > self.backup.version + 2)
    @rule()
    def update_backup(self):
        copy_stack(self.stack, self.backup)
        assert list_tasks(self.backup) == list_tasks(self.stack)
        assert not list(verify_stack(self.backup))

    @invariant()
    def check_listing(self):
        listing = list_tasks(Stack(self.stack.location))
        assert listing.version == len(self.history) - 1
        assert {task.name: (task.checkpoint, task.labels) for task in listing.tasks} == {
            name: (digest, self.get_labels(digest, changes)) for name, (digest, changes) in self.tasks.items()
        }

    @precondition(lambda self: self.tasks)
    @invariant()
    def check_predictions(self):
        """The predictions depend on the state alone, not on the history that led to it."""
        predictions = self.classifier.predict(self.images, top=99)
        assert predictions[0].version == len(self.history) - 1
        labels = {label for task in self.tasks.values() for label in self.get_labels(*task)}
        assert {score.label for score in predictions[0].top} == labels
        state = frozenset((digest, frozenset(changes.items())) for digest, changes in self.tasks.values())
        scores = [prediction.top for prediction in predictions]
        assert self.predictions_by_state.setdefault(state, scores) == scores


def test_stack_matches_model(create_stack, checkpoints, images, tmp_path):
    variants = [
        checkpoints["low"],
        modify_checkpoint(checkpoints["low"], accuracy=0.5),
        modify_checkpoint(checkpoints["mid"], name="low", labels=["1", "2"]),
        modify_checkpoint(checkpoints["mid"], labels=["2", "4"]),
    ]
    by_digest = {compute_digest(checkpoint.data): checkpoint for checkpoint in variants}
    run_state_machine_as_test(
        lambda: StackMachine(create_stack(), by_digest, images[::40], tempfile.mkdtemp(dir=tmp_path)),
        settings=settings(
            max_examples=10,
            stateful_step_count=25,
            deadline=None,
            derandomize=True,
            suppress_health_check=list(HealthCheck),
        ),
    )
