"""Compiles a base's graphs, and exports a stack as one ONNX file."""

from typing import TYPE_CHECKING

from dap_serve.utils.imports import create_lazy_getattr

if TYPE_CHECKING:
    from dap_export.exporter import export
    from dap_export.graphs.base_graphs import compile_base

__all__ = ["compile_base", "export"]
__getattr__ = create_lazy_getattr(__name__, {"compile_base": "graphs.base_graphs", "export": "exporter"})
