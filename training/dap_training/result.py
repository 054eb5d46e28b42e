"""The result of training a task. It needs no torch, so a Ray driver can receive it."""

from dataclasses import dataclass

from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.schemas.datasets import Suspect
from dap_serve.schemas.training import Report, Validation

MAX_REPORTED_SUSPECTS = 100  # a report is stored in its job's record


@dataclass(frozen=True)
class TrainingResult:
    checkpoint: Checkpoint
    calibration_image_names: list[str]
    skipped: list[str]
    suspects: list[Suspect]
    generator_note: str

    def create_report(self, validation: Validation) -> Report:
        """`validation` is from the cost of adding the checkpoint to a stack."""
        mistakes = [
            mistake.model_copy(update={"image": self.calibration_image_names[int(mistake.image)]})
            for mistake in validation.mistakes
        ]
        return Report(
            **validation.model_dump(exclude={"mistakes"}),
            mistakes=mistakes,
            images=self.checkpoint.info.image_count,
            skipped=self.skipped,
            suspects=self.suspects[:MAX_REPORTED_SUSPECTS],
            generator=self.generator_note,
        )
