"""From a backbone's features to logits."""

from torch import nn

from .layers import dense_layer
from .registry import register


@register()
class DM3DClsHead(nn.Sequential):
    """[B, in_channels] to [B, num_classes]."""

    def __init__(self, in_channels: int, num_classes: int, hidden_channels: int = 256, dropout: float = 0.5) -> None:
        super().__init__(
            *dense_layer(in_channels, hidden_channels),
            nn.Dropout(dropout),
            *dense_layer(hidden_channels, hidden_channels),
            nn.Dropout(dropout),
            nn.Linear(hidden_channels, num_classes),
        )


@register()
class DM3DPartHead(nn.Sequential):
    """[N, in_channels] to [N, num_classes]."""

    def __init__(self, in_channels: int, num_classes: int, hidden_channels: int = 128, dropout: float = 0.5) -> None:
        super().__init__(
            *dense_layer(in_channels, hidden_channels), nn.Dropout(dropout), nn.Linear(hidden_channels, num_classes)
        )
