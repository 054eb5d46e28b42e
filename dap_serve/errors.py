"""Exception types, each with its exit code and HTTP status."""

from pydantic import ValidationError


class DapError(Exception):
    """Base class of expected errors. The message states the cause and the remedy."""

    exit_code = 1
    status = 400


class InvalidInputError(DapError):
    """An image, checkpoint, dataset or parameter is invalid."""

    exit_code = 2


class TooLargeError(InvalidInputError):
    """The input exceeds a documented limit."""

    status = 413


class NotFoundError(DapError):
    """The task, label, version or job does not exist."""

    status = 404


class ConflictError(DapError):
    """The request conflicts with the current state of the stack."""

    status = 409


class UnauthorizedError(DapError):
    """The token is missing or incorrect."""

    status = 401


class ForbiddenError(DapError):
    """A write to a service that has no token."""

    status = 403


class UnavailableError(DapError):
    """The stack is empty, corrupt or unreachable."""

    status = 503


class CorruptDataError(UnavailableError):
    """A stored file is missing, cannot be parsed, or does not match its hash."""


class OverloadedError(UnavailableError):
    """The service's queue is full. Retry after a short delay."""


class NotInstalledError(DapError):
    """An optional dependency is not installed."""

    status = 501


def get_error_type(status: int) -> type[DapError]:
    """Return the exception type that the HTTP `status` stands for."""
    error_types = (
        InvalidInputError,
        TooLargeError,
        NotFoundError,
        ConflictError,
        UnauthorizedError,
        ForbiddenError,
        UnavailableError,
        NotInstalledError,
    )
    return next((error_type for error_type in error_types if error_type.status == status), DapError)


def format_validation_error(error: ValidationError) -> str:
    """Return the first of pydantic's errors as `field: message`."""
    detail = error.errors()[0]
    field_path = ".".join(map(str, detail["loc"]))
    return f"{field_path}: {detail['msg']}" if field_path else detail["msg"]
