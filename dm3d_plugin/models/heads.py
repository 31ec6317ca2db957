"""From a backbone's features to logits."""

from torch import Tensor, nn

from .layers import DenseLayer, DropPath
from .registry import register


def _dropout(rate: float) -> nn.Module:
    return DropPath(rate) if rate else nn.Identity()


class Head(nn.Sequential):
    compilable = ("forward",)

    def forward(self, x: Tensor) -> Tensor:  # the compiler skips torch's own
        for layer in self:
            x = layer(x)
        return x


@register()
class DM3DClsHead(Head):
    """[B, in_channels] to [B, num_classes]."""

    def __init__(self, in_channels: int, num_classes: int, hidden_channels: int = 256, dropout: float = 0.5) -> None:
        super().__init__(
            DenseLayer(in_channels, hidden_channels),
            _dropout(dropout),
            DenseLayer(hidden_channels, hidden_channels),
            _dropout(dropout),
            nn.Linear(hidden_channels, num_classes),
        )


@register()
class DM3DPartHead(Head):
    """[N, in_channels] to [N, num_classes]."""

    def __init__(self, in_channels: int, num_classes: int, hidden_channels: int = 128, dropout: float = 0.5) -> None:
        super().__init__(
            DenseLayer(in_channels, hidden_channels), _dropout(dropout), nn.Linear(hidden_channels, num_classes)
        )
