"""Lazy imports, and imports of optional dependencies."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dap_serve.errors import NotInstalledError


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a ModuleNotFoundError in the block to an error that names the `extra` to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise NotInstalledError(
            f"The module {error.name} is not installed. Install dap-serve[{extra}]."
        ) from None


def create_lazy_getattr(package: str, modules: dict[str, str]) -> Callable[[str], object]:
    """Return a `__getattr__` for `package` that imports each name from `modules[name]` on first use."""

    def import_attribute(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with require_extra("train"):
            return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    return import_attribute
