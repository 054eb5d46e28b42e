"""Print docs/reference.md from the code: `python scripts/generate_reference.py > docs/reference.md`."""

import annotationlib
import dataclasses
import inspect
import pkgutil
import re
from collections.abc import Iterator
from typing import Any

import pydantic
import typer.main

from dap_serve.cli.main import create_root_app

# Each public name, and for a class its public members.
PYTHON_API = {
    "dap_serve.Classifier": ["predict", "stream", "provider", "load_error"],
    "dap_serve.Client": ["predict", "stream", "close"],
    "dap_serve.Prediction": [],
    "dap_serve.Stack": [
        "version",
        "add",
        "remove",
        "rollback",
        "rename_label",
        "retire_label",
        "set_unknown_rate",
    ],
    "dap_serve.schemas.stack.WriteResult": [],
    "dap_serve.Checkpoint": ["load", "save"],
    "dap_serve.DapError": [],
    "dap_serve.images.read_pixels": [],
    "dap_training.init_base": [],
    "dap_training.train_task": [],
    "dap_training.evaluate": [],
    "dap_training.read_index": [],
    "dap_training.DatasetOptions": [],
    "dap_export.export": [],
}
STRING = annotationlib.Format.STRING
HEADER = """# Reference

Every command's options, then the [Python API](#python-api). To regenerate this page from the code, run
`python scripts/generate_reference.py > docs/reference.md`."""


def render_command(command: Any, name: str) -> Iterator[str]:
    description, _, example = inspect.cleandoc(command.help).partition("\b\nExample:")
    yield f"### `{name}`"
    yield description.strip()
    yield f"```sh\n{inspect.cleandoc(example)}\n```"
    context = command.context_class(command)
    if records := [record for parameter in command.params if (record := parameter.get_help_record(context))]:
        rows = [render_row(f"`{usage}`", help_text) for usage, help_text in records]
        yield "\n".join(["| parameter | description |", "|---|---|", *rows])
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        yield from render_command(subcommand, f"{name} {subcommand_name}")


def render_row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def render_definition(definition: Any, name: str) -> Iterator[str]:
    """Yield the signature, or a data class's fields, and the docstring."""
    if isinstance(definition, property):
        signature = f"{name}: {annotationlib.get_annotations(definition.fget, format=STRING)['return']}"
    elif dataclasses.is_dataclass(definition) or pydantic.BaseModel in getattr(definition, "__mro__", ()):
        fields = {
            field: hint
            for base_class in reversed(definition.__mro__)
            if base_class is not pydantic.BaseModel
            for field, hint in annotationlib.get_annotations(base_class, format=STRING).items()
        }
        signature = "\n    ".join([f"class {name}:", *(f"{field}: {hint}" for field, hint in fields.items())])
    elif inspect.isclass(definition) and issubclass(definition, Exception):
        signature = f"class {name}(Exception)"
    else:
        parsed = inspect.signature(definition, annotation_format=STRING)
        parsed = parsed.replace(parameters=[p for p in parsed.parameters.values() if p.name != "self"])
        if inspect.isclass(definition):
            parsed = parsed.replace(return_annotation=inspect.Signature.empty)
        signature = name + parsed.format(max_width=80, quote_annotation_strings=False)
    yield "```python\n" + re.sub(r"<function (\w+) at \w+>", r"\1", signature) + "\n```"
    docstring = inspect.getdoc(definition)
    if docstring and not docstring.startswith(f"{name}("):  # what a data class without one generates
        docstring = re.sub(r"^(Args|Returns|Raises):$", r"\1:\n", docstring, flags=re.MULTILINE)
        docstring = re.sub(r"\n {8}", " ", docstring)
        yield re.sub(r"^ {4}(\*{0,2}\w+): ", r"- `\1`: ", docstring, flags=re.MULTILINE)


def render_reference() -> Iterator[str]:
    yield HEADER
    yield "## Commands"
    yield from render_command(typer.main.get_command(create_root_app()), "dap")
    yield "## Python API"
    for path, member_names in PYTHON_API.items():
        definition, name = pkgutil.resolve_name(path), path.rpartition(".")[2]
        yield f"### `{path}`"
        yield from render_definition(definition, name)
        for member_name in member_names:
            yield f"#### `{name}.{member_name}`"
            yield from render_definition(getattr(definition, member_name), f"{name}.{member_name}")


if __name__ == "__main__":
    print("\n\n".join(render_reference()))
