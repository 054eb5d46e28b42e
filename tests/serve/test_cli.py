import csv
import json
import shutil
import sys

import pytest
import typer.main

from dap_serve import Stack
from dap_serve.cli.main import create_root_app
from helpers.processes import TOKEN, run_dap
from helpers.samples import modify_checkpoint


def iter_commands(group):
    for command in group.commands.values():
        yield command
        if hasattr(command, "commands"):
            yield from iter_commands(command)


def test_every_command_has_example():
    commands = list(iter_commands(typer.main.get_command(create_root_app())))
    expected_names = {"init", "train", "export", "serve", "demo", "eval", "experiment", "rollback"}
    assert expected_names <= {command.name for command in commands}
    assert [command.name for command in commands if "Example:" not in command.help] == []


def test_shell_completion_suggests_commands():
    result = run_dap(_DAP_COMPLETE="complete_bash", COMP_WORDS="dap stack rol", COMP_CWORD="2")
    assert result.stdout.split() == ["rollback"]


def test_predict_continues_after_invalid_image(full_stack, images, tmp_path):
    shutil.copy(images[0], tmp_path / "valid.PNG")
    (tmp_path / "invalid.jpg").write_text("no")
    (tmp_path / ".DS_Store").write_text("no")
    result = run_dap("predict", tmp_path, "--json", "--top", 2, DAP_STACK=full_stack.location, code=2)
    error_row, row = map(json.loads, result.stdout.splitlines())
    assert list(row) == ["path", "label", "confidence", "task", "unknown", "top", "version"]
    assert (row["label"], row["task"], len(row["top"]), row["version"]) == ("0", "low", 2, 3)
    assert "invalid.jpg" in error_row["error"]


@pytest.mark.parametrize("option", ["--stack", "--server"])
def test_predict_uses_requested_version(service, checkpoints, images, option):
    service.stack.add(checkpoints["mid"])
    location = service.url if option == "--server" else service.stack.location
    row = json.loads(run_dap("predict", images[24], "--json", "--version", 1, option, location).stdout)
    assert (row["version"], row["task"]) == (1, "low")
    assert "99999" in run_dap("predict", images[24], "--version", 99999, option, location, code=1).stderr


def test_csv_escapes_formulas_and_terminal_controls(create_stack, images, tmp_path):
    stack = create_stack("low")
    stack.rename_label("0", '=cmd|"x",y')
    shutil.copy(images[0], tmp_path / "@sum\x1b[2J\x9b\u202fPM.png")
    result = run_dap("--stack", stack.location, "predict", ".", "--csv", cwd=tmp_path)
    (row,) = csv.DictReader(result.stdout.splitlines())
    assert (row["path"], row["label"]) == ("'@sum\\x1b[2J\\x9b\u202fPM.png", '\'=cmd|"x",y')


@pytest.mark.parametrize("option", ["--stack", "--server"])
def test_stack_commands_work_locally_and_remotely(service, checkpoints, images, tmp_path, option):
    def run_command(*arguments, code=0):
        location = service.url if option == "--server" else service.stack.location
        return run_dap(*arguments, option, location, code=code, DAP_TOKEN=TOKEN)

    checkpoints["mid"].save(tmp_path / "mid.pt")
    assert "Dry run" in run_command("stack", "add", tmp_path / "mid.pt", "--dry-run").stdout
    assert "add mid" in run_command("stack", "add", tmp_path / "mid.pt").stdout
    run_command("stack", "rename", "3", "a/b?")
    assert ": a/b? " in run_command("predict", images[24], "--task", "mid").stdout
    run_command("stack", "retire", "4")
    run_command("stack", "unknown-rate", 0.25)
    run_command("stack", "remove", "low")
    assert "'low'" in run_command("stack", "remove", "low", code=1).stderr
    listing = json.loads(run_command("stack", "list", "--json").stdout)
    assert [(task["name"], task["labels"]) for task in listing["tasks"]] == [("mid", ["a/b?"])]
    assert listing["unknown_rate"] == 0.25
    run_command("stack", "rollback", 1)
    assert "roll back to version 1" in run_command("stack", "log").stdout.splitlines()[0]


def test_replace_commands_require_drop_labels(create_stack, checkpoints, data, tmp_path):
    stack = create_stack("low")
    options = {"cwd": tmp_path, "DAP_STACK": stack.location}
    error = run_dap("train", data / "mid", "--name", "low", "--replace", code=1, **options).stderr
    assert "'0', '1', '2'" in error
    assert not list(tmp_path.iterdir())  # refused before training
    modify_checkpoint(checkpoints["mid"], name="low").save(tmp_path / "new.pt")
    assert (
        "'0', '1', '2'" in run_dap("stack", "add", "new.pt", "--replace", "--drop-labels", **options).stdout
    )
    assert stack.version == 2


def test_init_creates_base_once(weights, tmp_path):
    arguments = ("init", "--backbone", weights, "--size", 32, "--stack", tmp_path / "stack")
    run_dap(*arguments)
    stack = Stack(tmp_path / "stack")
    assert (stack.version, stack.base.architecture.size) == (0, 32)
    assert "base" in run_dap(*arguments, code=1).stderr


def test_copy_verify_and_gc_commands(create_stack, tmp_path):
    stack, backup = create_stack("low", "mid"), tmp_path / "backup"
    kept_key, removed_key = (f"blobs/{task.checkpoint}" for task in stack.get_state().tasks.values())
    stack.remove("mid")
    run_dap("stack", "copy", backup, "--stack", stack.location)
    stack.store.put(kept_key, b"corrupt", replace=True)
    assert kept_key in run_dap("stack", "verify", "--stack", stack.location, code=1).stdout
    assert kept_key in run_dap("stack", "copy", backup, stack.location).stderr
    run_dap("stack", "verify", "--stack", stack.location)
    stack.store.put("blobs/\x1b[2J", b"stray", replace=True)
    for flags in (["--dry-run"], []):
        output = run_dap("stack", "gc", "--keep", 1, "--grace", 0, *flags, "--stack", stack.location).stdout
        assert {removed_key, "blobs/\\x1b[2J"} <= set(output.splitlines())
        assert (stack.store.exists(kept_key), stack.store.exists(removed_key)) == (True, bool(flags))


def test_predict_does_not_create_missing_stack(images, tmp_path):
    assert "dap train" in run_dap("predict", images[0], cwd=tmp_path, code=1).stderr
    assert not list(tmp_path.iterdir())


def test_cli_imports_no_heavy_modules():
    code = "import sys, dap_serve.cli.main as main; main.create_root_app(); print(*sys.modules)"
    imported_modules = set(run_dap("-c", code, program=sys.executable).stdout.split())
    heavy_modules = {"torch", "timm", "onnx", "scipy", "bentoml", "fastapi", "ray", "httpx", "onnxruntime"}
    assert not imported_modules & heavy_modules
