"""Making a base, training a task, and evaluation."""

from typing import TYPE_CHECKING

from dap_serve.schemas.datasets import DatasetOptions
from dap_serve.utils.imports import create_lazy_getattr

if TYPE_CHECKING:
    from dap_training.base_builder import init_base
    from dap_training.data.index import read_index
    from dap_training.evaluation.evaluator import evaluate
    from dap_training.task import train_task

__all__ = ["DatasetOptions", "evaluate", "init_base", "read_index", "train_task"]
__getattr__ = create_lazy_getattr(
    __name__,
    {
        "evaluate": "evaluation.evaluator",
        "init_base": "base_builder",
        "read_index": "data.index",
        "train_task": "task",
    },
)
