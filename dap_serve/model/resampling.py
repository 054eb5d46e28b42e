"""Image resampling as matrix products, which every ONNX runtime supports, for an exported file to trace."""

import torch
from torch import Tensor, nn

from dap_serve.decision.zoom import get_zoom_matrix

PILLOW_CUBIC_COEFFICIENT = -0.5
PILLOW_FIXED_POINT_SCALE = 2**22  # of the filter's weights


class BicubicResize(nn.Module):
    """Pillow's antialiased bicubic filter. An image of the target size is unchanged.

    In int8, one differing sample can change a close prediction, so this repeats Pillow's fixed-point
    arithmetic exactly, in float64.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, image: Tensor) -> Tensor:
        """uint8 [1, H, W, 3] → [1, size, size, 3]."""
        planes = image.permute(0, 3, 1, 2).double()
        planes = _round_half_up(planes @ self.create_matrix(image.shape[2]).T).clamp(0, 255)
        planes = _round_half_up(self.create_matrix(image.shape[1]) @ planes).clamp(0, 255)
        return planes.to(torch.uint8).permute(0, 2, 3, 1)

    def create_matrix(self, length: int) -> Tensor:
        """[size, length]."""
        centres, a = torch.arange(length).double() + 0.5, PILLOW_CUBIC_COEFFICIENT
        scale = (centres[-1:] + 0.5) / self.size
        distances = centres - (torch.arange(self.size).double()[:, None] + 0.5) * scale
        x = (distances / scale.clamp(min=1)).abs().clamp(max=2)
        weights = torch.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a)
        weights = weights / weights.sum(1, keepdim=True)
        return _round_half_up(weights * PILLOW_FIXED_POINT_SCALE) / PILLOW_FIXED_POINT_SCALE


class ZoomView(nn.Module):
    """`dap_serve.decision.zoom.create_zoom_views` for one image."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.rows = nn.Buffer(torch.tensor(get_zoom_matrix(size)))
        self.columns = nn.Buffer(self.rows.flip(0).T.contiguous())

    def forward(self, image: Tensor) -> Tensor:
        """uint8 [1, size, size, 3] → the same."""
        planes = self.rows @ image.permute(0, 3, 1, 2).float() @ self.columns
        return planes.round().clamp(0, 255).permute(0, 2, 3, 1).to(torch.uint8)


def _round_half_up(values: Tensor) -> Tensor:
    return (values + 0.5).floor()
