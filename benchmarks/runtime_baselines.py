"""A timm ViT at 224 px in other runtimes, each tuned for the latency of one image."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from dap_serve.engines.onnx_runtime import create_session, import_onnxruntime
from dap_serve.formats.architecture import DEFAULT_BACKBONE
from dap_serve.utils.concurrency import get_cpu_count

if TYPE_CHECKING:
    import torch

# OpenVINO and NNCF send telemetry on import unless this is set. NNCF_CI stops NNCF from creating a sender.
os.environ |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}

BASELINE_SIZE = 224
INPUT_SHAPE = (1, 3, BASELINE_SIZE, BASELINE_SIZE)

type Baseline = Callable[[np.ndarray], np.ndarray]  # float32 INPUT_SHAPE → the [CLS] token [1, d]


def preprocess_image(path: Path) -> np.ndarray:
    """Return float32 INPUT_SHAPE, normalized as for the AugReg weights."""
    image = Image.open(path).convert("RGB").resize(INPUT_SHAPE[2:], Image.Resampling.BICUBIC)
    return np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1


def create_timm_model(backbone: str = DEFAULT_BACKBONE) -> torch.nn.Module:
    import timm

    return timm.create_model(backbone, pretrained=True, num_classes=0).eval()


def convert_for_onnx_runtime(backbone: str, directory: Path, calibration_paths: Sequence[Path]) -> None:
    """Write fp32.onnx with fused operators, and its dynamic quantization, int8.onnx."""
    import_onnxruntime()
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    model, plain_path = create_timm_model(backbone), directory / "plain.onnx"
    example = (torch.zeros(INPUT_SHAPE),)
    torch.onnx.export(model, example, plain_path, input_names=["x"], opset_version=23, external_data=False)
    head_count = model.blocks[0].attn.num_heads
    optimized = optimize_model(str(plain_path), "vit", head_count, model.embed_dim, opt_level=0)
    optimized.save_model_to_file(str(directory / "fp32.onnx"))
    plain_path.unlink()
    quantize_dynamic(
        directory / "fp32.onnx",
        directory / "int8.onnx",
        op_types_to_quantize=["MatMul", "Gemm"],
        per_channel=True,
        reduce_range=not torch.cpu._is_vnni_supported(),  # without VNNI, full-range sums saturate
        extra_options={"DefaultTensorType": 1},
    )


def convert_for_openvino(backbone: str, directory: Path, calibration_paths: Sequence[Path]) -> None:
    """Write float.xml, and its static quantization by NNCF, int8.xml."""
    import nncf
    import openvino
    import torch

    program = torch.export.export(create_timm_model(backbone), (torch.zeros(INPUT_SHAPE),))
    model = openvino.convert_model(program, input=list(INPUT_SHAPE))
    openvino.save_model(model, directory / "float.xml", compress_to_fp16=False)
    dataset = nncf.Dataset(calibration_paths, preprocess_image)
    quantized = nncf.quantize(
        model, dataset, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(calibration_paths)
    )
    openvino.save_model(quantized, directory / "int8.xml", compress_to_fp16=False)


def load_onnx_runtime(path: Path) -> Baseline:
    session = create_session(path.with_suffix(".onnx").read_bytes(), get_cpu_count())
    return lambda pixels: session.run(None, {"x": pixels})[0]


def load_openvino(path: Path) -> Baseline:
    """The float model runs in bf16 on a CPU that supports it, and otherwise in fp32."""
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": get_cpu_count(),
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    model = openvino.Core().compile_model(path.with_suffix(".xml"), "CPU", settings)
    return lambda pixels: model(pixels)[0]


def load_pytorch_two_passes(backbone: str) -> Baseline:
    """The paper's cost without its prompts: one pass to match the task, and one to classify."""
    import torch

    model = create_timm_model(backbone)

    @torch.inference_mode()
    def run_passes(pixels: np.ndarray) -> np.ndarray:
        model(torch.from_numpy(pixels))
        return model(torch.from_numpy(pixels)).numpy()

    return run_passes


@dataclass(frozen=True)
class Runtime:
    convert_model: Callable[[str, Path, Sequence[Path]], Any]
    load_model: Callable[[Path], Baseline]


RUNTIMES = {
    "onnxruntime": Runtime(convert_for_onnx_runtime, load_onnx_runtime),
    "openvino": Runtime(convert_for_openvino, load_openvino),
}
PYTORCH_BASELINE = "pytorch-two-passes"
BASELINES = ("onnxruntime-int8", "onnxruntime-fp32", "openvino-int8", "openvino-float", PYTORCH_BASELINE)


def load_baseline(name: str, backbone: str, models: Path, calibration_paths: Sequence[Path]) -> Baseline:
    """Load one of BASELINES from the directory `models`, after converting it if it is missing there."""
    if name == PYTORCH_BASELINE:
        return load_pytorch_two_passes(backbone)
    runtime_name, precision = name.split("-")
    runtime, directory = RUNTIMES[runtime_name], models / f"{runtime_name}-{backbone}"
    if not directory.exists():
        models.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=models) as staging:  # an interrupted conversion leaves no model
            runtime.convert_model(backbone, Path(staging), calibration_paths)
            Path(staging).rename(directory)
    return runtime.load_model(directory / precision)
