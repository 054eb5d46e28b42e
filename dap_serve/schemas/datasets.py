"""Data set options and summaries. They are here so that the service can use them without dap_training."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

Split = Literal["train", "validation", "test"]
Assignment = Annotated[str, Field(pattern="=")]


class DatasetOptions(BaseModel, frozen=True, extra="forbid"):
    """Settles what is ambiguous in a data set. Each field is also a flag and a query parameter."""

    path_column: str | None = Field(default=None, description="The column of image paths, file names or ids.")
    label_column: str | None = Field(default=None, description="The column of labels.")
    split_column: str | None = Field(default=None, description="The column of splits; empty for none.")
    label_file: list[str] = Field(default=[], description="Read only this label file. Repeatable.")
    label_level: int | None = Field(
        default=None, description="Take labels from this directory level: 1 is the top, -1 an image's parent."
    )
    exclude: list[str] = Field(
        default=[], description="Skip files and directories that match this glob. Repeatable."
    )
    map_split: list[Assignment] = Field(
        default=[], description="VALUE=SPLIT, such as fold5=test. Repeatable."
    )
    map_label: list[Assignment] = Field(
        default=[], description="OLD=NEW renames or merges a label. Repeatable."
    )
    skip_multi_label: bool = Field(default=False, description="Skip the images that have several labels.")
    ignore_regions: bool = Field(
        default=False, description="Apply the labels of boxes and masks to whole images."
    )


class SplitCounts(BaseModel, frozen=True):
    """Image counts, as the data set assigns them. Training holds out more if `validation` is 0."""

    train: int = 0
    validation: int = 0
    test: int = 0


class DatasetSummary(BaseModel, frozen=True):
    """What training would learn from a data set. No image is decoded for it."""

    name: str
    format: str
    labels: dict[str, SplitCounts]
    skipped: list[str]  # one sentence for each reason


class Suspect(BaseModel, frozen=True):
    """An image that is probably mislabelled: it resembles the images of `predicted` more than `label`'s."""

    path: str  # within the data set
    label: str
    predicted: str


class DatasetInspection(DatasetSummary, frozen=True):
    """A summary after encoding the images. `skipped` includes the unreadable and duplicate ones."""

    suspects: list[Suspect]  # the most probable first


class ExampleSummary(BaseModel, frozen=True):
    name: str  # the file name as the form gave it, or the path within the archive
    label: str
    split: Split


class UploadSummary(DatasetSummary, frozen=True):
    """An upload's summary, with each image, so that a client can show the images by label."""

    examples: list[ExampleSummary]


class UploadedFile(BaseModel, frozen=True):
    """One file of a multipart form: `size` bytes at `offset` in the stored request body."""

    path: str
    offset: int
    size: int
    label: str | None = None  # set if the form states it
    use_parent_label: bool = False  # an `image` field: the innermost directory is the label, not the top one
