"""The base class of versioned records, and the types of their names and digests."""

import unicodedata
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, BaseModel, StringConstraints, ValidationError
from pydantic_core import from_json

from dap_serve.errors import (
    CorruptDataError,
    DapError,
    InvalidInputError,
    UnavailableError,
    format_validation_error,
)

MAX_NAME_LENGTH = 255
DIGEST_PATTERN = "[0-9a-f]{64}"


def clean_name(text: str) -> str:
    """Validate a label or task name and return it in NFC, since macOS file names are often in NFD."""
    text = unicodedata.normalize("NFC", text)  # first, because normalization can lengthen the text
    if not text.strip(". ") or len(text) > MAX_NAME_LENGTH:
        raise ValueError(f"a name has 1 to {MAX_NAME_LENGTH} characters in NFC, not only dots and spaces")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise ValueError("a name is valid Unicode without control characters")
    return text


def require_name(text: str) -> str:
    """Like `clean_name`, but raise InvalidInputError."""
    try:
        return clean_name(text)
    except ValueError as error:
        raise InvalidInputError(f"The name {text[:MAX_NAME_LENGTH]!r} is invalid: {error}.") from None


Name = Annotated[str, AfterValidator(clean_name)]
Digest = Annotated[str, StringConstraints(pattern=f"^{DIGEST_PATTERN}$")]


class Record(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True):
    """A stored record. docs/formats.md describes each type.

    Every subclass sets its own `FORMAT`: the number that it writes, and the highest that it reads.
    """

    FORMAT: ClassVar[int] = 1
    format: int

    @classmethod
    def parse(cls, content: object, source: str, error_type: type[DapError]) -> Self:
        """Validate `content`, or raise `error_type` with a message that starts with `source`."""
        cls._check_format(content, source, error_type)
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise error_type(f"{source} is not valid ({format_validation_error(error)}).") from None

    @classmethod
    def from_stored(cls, data: bytes, key: str) -> Self:
        """Parse the JSON `data` that was read from `key`.

        Raises:
            CorruptDataError: The record is damaged.
            UnavailableError: The record has a later format.
        """
        source = f"The stack's {key}"
        try:
            content = from_json(data)
        except ValueError as error:
            raise CorruptDataError(f"{source} is damaged ({error}).") from None
        cls._check_format(content, source, UnavailableError)
        return cls.parse(content, source, CorruptDataError)

    @classmethod
    def _check_format(cls, content: object, source: str, error_type: type[DapError]) -> None:
        actual_format = content.get("format") if isinstance(content, dict) else None
        if isinstance(actual_format, int) and actual_format > cls.FORMAT:
            raise error_type(
                f"{source} has format {actual_format}, but this release reads formats up to {cls.FORMAT}. "
                "Upgrade dap-serve."
            )

    def to_stored(self) -> bytes:
        return self.model_dump_json(indent=1).encode()
