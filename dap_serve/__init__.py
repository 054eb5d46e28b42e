"""An image classifier that keeps learning. This package runs inference and needs no torch."""

from typing import TYPE_CHECKING

from dap_serve.errors import DapError
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.inference.classifier import Classifier
from dap_serve.schemas.predictions import Prediction
from dap_serve.stack.stack import Stack
from dap_serve.utils.imports import create_lazy_getattr

if TYPE_CHECKING:
    from dap_serve.clients.remote_classifier import Client

__all__ = ["Checkpoint", "Classifier", "Client", "DapError", "Prediction", "Stack"]

if not TYPE_CHECKING:  # httpx is slow to import
    __getattr__ = create_lazy_getattr(__name__, {"Client": "clients.remote_classifier"})
