import shutil
from functools import partial

import pytest

from dap_serve import Classifier, Stack
from dap_serve.errors import ConflictError, CorruptDataError, UnavailableError
from dap_serve.formats.base import PRECISIONS
from dap_serve.maintenance import collect_garbage, copy_stack, verify_stack
from helpers.processes import FIXTURES


def get_checkpoint_key(stack, name):
    return f"blobs/{stack.get_state().tasks[name].checkpoint}"


def flip_bit(stack, key):
    data = bytearray(stack.store.get(key))
    data[len(data) // 2] ^= 1
    (stack.store.root / key).write_bytes(data)


def run_before(monkeypatch, store, method_name, key_prefix, action):
    """Run `action` once, just before the store's first call of the method with a matching key."""
    method, pending_actions = getattr(store, method_name), [action]

    def wrapper(key, *arguments, **options):
        if key.startswith(key_prefix) and pending_actions:
            pending_actions.pop()()
        return method(key, *arguments, **options)

    monkeypatch.setattr(store, method_name, wrapper)


def test_verify_detects_flipped_bit_and_add_repairs_it(create_stack, checkpoints):
    stack = create_stack("low")
    flip_bit(stack, key := get_checkpoint_key(stack, "low"))
    assert key in next(verify_stack(stack))
    stack.add(checkpoints["low"])
    assert not list(verify_stack(stack))


def test_gc_deletes_only_old_unreferenced_files(create_stack):
    stack = create_stack("low", "mid")
    key = get_checkpoint_key(stack, "mid")
    stack.remove("mid")
    assert collect_garbage(stack, grace_hours=0) == collect_garbage(stack, keep=1) == []
    assert key in collect_garbage(stack, keep=1, grace_hours=0)
    assert not list(verify_stack(stack))
    with pytest.raises(ConflictError, match="'mid'"):
        stack.rollback(2)


def test_gc_deletes_nothing_while_newest_version_does_not_load(create_stack, checkpoints, images):
    stack = create_stack("low")
    stack.remove("low")
    stack.add(checkpoints["mid"])
    stack.store.delete(get_checkpoint_key(stack, "mid"))
    with pytest.raises(UnavailableError, match="version 3"):
        collect_garbage(stack, keep=1, grace_hours=0)
    stack.rollback(1)
    assert Classifier(stack).predict(images[:1])[0].task == "low"


@pytest.mark.parametrize("write", ["rollback", "add"])
@pytest.mark.parametrize("interrupted", ["writer", "gc"])
def test_gc_without_grace_preserves_concurrent_write(
    create_stack, checkpoints, monkeypatch, write, interrupted
):
    writer = create_stack("low", "mid")
    writer.remove("mid")
    collector = Stack(writer.location)

    def restore_task():
        return writer.rollback(2) if write == "rollback" else writer.add(checkpoints["mid"])

    def run_gc():
        return collect_garbage(collector, keep=1, grace_hours=0)

    if interrupted == "writer":
        run_before(monkeypatch, writer.store, "put", "versions/", run_gc)
        restore_task()
    else:
        run_before(monkeypatch, collector.store, "delete", "blobs/", restore_task)
        run_gc()
    assert list(writer.get_state().tasks) == ["low", "mid"]
    assert not list(verify_stack(Stack(writer.location)))


@pytest.mark.parametrize("interrupted", ["writer", "gc"])
def test_gc_without_grace_preserves_concurrent_compile(create_stack, monkeypatch, interrupted):
    writer = create_stack()
    collector, stage = Stack(writer.location), {precision: precision.encode() for precision in PRECISIONS}
    write_graphs = partial(writer.base.write_graphs, [stage])
    run_gc = partial(collect_garbage, collector, grace_hours=0)
    if interrupted == "writer":
        run_before(monkeypatch, writer.store, "put", "compiled/", run_gc)
        write_graphs()
    else:
        writer.store.put_blob(stage["int8"])  # as an interrupted compile leaves it
        run_before(monkeypatch, collector.store, "delete", "blobs/", write_graphs)
        run_gc()
    assert {precision: b"".join(writer.base.read_graphs(precision)) for precision in PRECISIONS} == stage


def test_gc_without_grace_preserves_concurrent_copy(create_stack, checkpoints, tmp_path, monkeypatch):
    source, target = create_stack("low"), Stack(tmp_path / "copy")
    copy_stack(source, target)
    source.add(checkpoints["mid"])
    run_gc = partial(collect_garbage, Stack(target.location), grace_hours=0)
    run_before(monkeypatch, target.store, "put", "versions/", run_gc)
    assert copy_stack(source, target) == 2
    assert not list(verify_stack(target))


def test_copy_is_incremental_and_never_overwrites_versions(create_stack, checkpoints, images, tmp_path):
    source, target = create_stack("low"), Stack(tmp_path / "copy")
    copy_stack(source, target)
    source.add(checkpoints["mid"])
    assert copy_stack(source, target) == 2
    assert Classifier(target).predict(images) == Classifier(source).predict(images)
    target.remove("low")
    with pytest.raises(ConflictError, match=target.location):  # ahead
        copy_stack(source, target)
    source.remove("mid")
    with pytest.raises(ConflictError, match=target.location):  # diverged
        copy_stack(source, target)
    assert list(target.get_state().tasks) == ["mid"]


def test_copy_skips_damaged_history_and_stray_files(create_stack, images, tmp_path, caplog):
    source, target = create_stack("low", "mid", "high"), Stack(tmp_path / "copy")
    flip_bit(source, old_key := get_checkpoint_key(source, "mid"))
    source.remove("mid")
    source.store.delete("versions/00000002.json")
    source.store.put("versions/00000001.json", b"{", replace=True)
    source.store.put("blobs/Thumbs.db", b"stray", replace=True)
    assert copy_stack(source, target) == target.version == 4
    assert Classifier(target).predict(images) == Classifier(source).predict(images)
    assert all(key in caplog.text for key in (old_key, "00000001.json", "00000002.json"))


def test_copy_fails_if_current_checkpoint_is_damaged(create_stack, tmp_path):
    source, target = create_stack("low"), Stack(tmp_path / "copy")
    flip_bit(source, key := get_checkpoint_key(source, "low"))
    with pytest.raises(CorruptDataError, match=key):
        copy_stack(source, target)
    assert target.version == 0


@pytest.mark.parametrize("is_ahead", [False, True])
def test_copy_repairs_stack_from_backup(create_stack, tmp_path, is_ahead):
    stack, backup = create_stack("low", "mid"), Stack(tmp_path / "backup")
    copy_stack(stack, backup)
    if is_ahead:
        stack.rename_label("0", "zero")
    flip_bit(stack, get_checkpoint_key(stack, "low"))
    stack.store.delete(get_checkpoint_key(stack, "mid"))
    stack.store.put("versions/00000001.json", b"", replace=True)
    assert copy_stack(backup, stack) == 2 + is_ahead
    assert not list(verify_stack(stack))


@pytest.mark.parametrize(
    ("task_names", "damage"),
    [
        ((), lambda data: data[:-10]),
        (("low",), lambda data: data[:-10]),
        (("low",), lambda data: b"{}"),
        (("low",), lambda data: data.replace(b"tiny", b"tinx")),
    ],
    ids=["truncated without versions", "truncated", "invalid", "valid with another id"],
)
def test_copy_repairs_base_record(create_stack, tmp_path, task_names, damage):
    stack, backup = create_stack(*task_names), Stack(tmp_path / "backup")
    copy_stack(stack, backup)
    stack.store.put("base.json", damage(stack.store.get("base.json")), replace=True)
    copy_stack(backup, Stack(stack.location))
    assert not list(verify_stack(Stack(stack.location)))


def test_copy_refuses_other_base_whose_record_is_damaged(base_stack, tmp_path):
    target = Stack(shutil.copytree(FIXTURES / "format1/stack", tmp_path / "stack"))
    target.store.put("base.json", b"{", replace=True)
    with pytest.raises(ConflictError, match=target.location):
        copy_stack(base_stack, target)
    assert target.store.get("base.json") == b"{"
