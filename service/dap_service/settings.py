"""The service's settings, from its environment. docs/operations.md lists them."""

import os
from pathlib import Path
from typing import Annotated, Self, get_args

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, SecretStr, ValidationError, field_validator

from dap_serve.engines.engine import ENGINES
from dap_serve.errors import InvalidInputError, format_validation_error
from dap_serve.formats.base import Precision
from dap_serve.formats.review import CaptureReason
from dap_serve.storage.store import make_absolute
from dap_serve.utils.concurrency import get_cpu_count


class Settings(BaseModel, frozen=True):
    """Each field is read from the variable DAP_ plus its name in upper case."""

    stack: str = "stack"
    token: SecretStr | None = None
    read_token: SecretStr | None = None
    allowed_hosts: tuple[str, ...] = ()
    workers: Annotated[int, Field(ge=1, le=256)] = 1
    threads: PositiveInt | None = None
    precision: Precision | None = None
    device: str | None = None
    queue: PositiveInt = 128
    upload_mb: PositiveInt = 16 * 1024
    capture: tuple[CaptureReason, ...] = ()
    capture_confidence: Annotated[float, Field(gt=0, le=1)] = 0.95
    capture_sample_rate: Annotated[float, Field(gt=0, le=1)] = 0.01
    capture_duplicate_cosine: Annotated[float, Field(gt=0, le=1)] = 0.98
    capture_max_images: PositiveInt = 10_000
    capture_max_mb: Annotated[PositiveFloat, Field(le=2**30)] = 1024
    capture_max_days: PositiveFloat = 30

    @classmethod
    def from_environment(cls) -> Self:
        values = {name: os.environ.get(f"DAP_{name.upper()}", "").strip() for name in cls.model_fields}
        values["stack"] = _resolve_stack_location(values["stack"] or "stack")
        try:
            return cls.model_validate({name: value for name, value in values.items() if value})
        except ValidationError as error:
            name, _, cause = format_validation_error(error).partition(":")
            raise InvalidInputError(f"DAP_{name.upper()} is not valid:{cause}.") from None

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _parse_allowed_hosts(cls, text: str) -> list[str]:
        hosts = text.lower().replace(",", " ").split()
        if invalid := [host for host in hosts if "/" in host or host.count(":") == 1]:
            raise ValueError(f"{invalid[0]!r} must be a host name without a scheme or port")
        return hosts

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        if device not in ENGINES:
            raise ValueError(f"{device!r} must be one of {', '.join(ENGINES)}")
        return device

    @field_validator("capture", mode="before")
    @classmethod
    def _parse_capture(cls, text: str) -> list[str]:
        reasons = text.lower().replace(",", " ").split()
        if invalid := [reason for reason in reasons if reason not in get_args(CaptureReason)]:
            raise ValueError(f"{invalid[0]!r} must be one of {', '.join(get_args(CaptureReason))}")
        return reasons

    @property
    def threads_per_worker(self) -> int:
        return self.threads or max(get_cpu_count() // self.workers, 1)


def _resolve_stack_location(location: str) -> str:
    """Make `location` absolute. A bento runs in its own src directory, where a stack must not be stored."""
    bento_directory = Path.cwd().parent
    if "://" in location or not (bento_directory / "bento.yaml").is_file():
        return make_absolute(location)
    path = Path(os.environ.get("PWD", "."), Path(location).expanduser()).resolve()
    if path.is_relative_to(bento_directory):
        raise InvalidInputError(
            "The stack would be inside the bento. Set DAP_STACK to an absolute path or an s3:// URL."
        )
    return str(path)
