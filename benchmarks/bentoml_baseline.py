"""The baseline over HTTP: a plain BentoML service around the timm model."""

import bentoml
import timm
import torch
from PIL import Image

from dap_serve import Stack


@bentoml.service(logging={"access": {"enabled": False}})
class TimmService:
    def __init__(self) -> None:
        backbone = Stack().base.architecture.backbone  # of $DAP_STACK
        self.model = timm.create_model(backbone, pretrained=True, num_classes=10).eval()
        self.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(self.model))

    @bentoml.api
    def classify(self, image: Image.Image) -> int:
        with torch.inference_mode():
            return int(self.model(self.transform(image.convert("RGB"))[None]).argmax())
