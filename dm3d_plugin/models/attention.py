"""Self-attention as a block's mixer: the usual baseline for the scans."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..building import require_count
from ..errors import InputError
from .geometry import Geometry

HEAD_CHANNELS = 32


class AttentionMixer(nn.Module):
    """Multi-head self-attention within each cloud.

    Args:
        channels: the tokens' width.
        heads: must divide `channels`. By default, as many as leave each at least 32 channels.
        patch_size: a longer cloud is cut into runs of so many tokens along its order, as in PTv3.
    """

    def __init__(self, channels: int, heads: int | None = None, patch_size: int = 1024) -> None:
        super().__init__()
        if heads is None:
            heads = max(count for count in range(1, max(1, channels // HEAD_CHANNELS) + 1) if channels % count == 0)
        if channels % require_count("heads", heads):
            raise InputError(f"The attention's heads, {heads}, must divide its channels, {channels}.")
        self.heads, self.patch_size = heads, require_count("patch_size", patch_size)
        self.qkv, self.out_proj = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)

    def forward(self, h: Tensor, geometry: Geometry) -> Tensor:
        """[T, C] from the normalised tokens `h` [T, C]."""
        return self.out_proj(geometry.packing.map(self._attend_in_patches, self.qkv(h)))

    def _attend_in_patches(self, clouds: Tensor) -> Tensor:
        count, size, _ = clouds.shape
        if not isinstance(size, int) and torch.compiler.is_exporting():
            raise InputError("A scene model with attention cannot be exported: its patches depend on the scene's size.")
        if size <= self.patch_size:
            return self._attend(clouds)
        whole = size - size % self.patch_size
        patches = self._attend(clouds[:, :whole].reshape(-1, self.patch_size, clouds.shape[2])).reshape(
            count, whole, -1
        )
        return patches if whole == size else torch.cat([patches, self._attend(clouds[:, whole:])], 1)

    def _attend(self, qkv: Tensor) -> Tensor:
        """[b, n, C] from [b, n, 3C]."""
        query, key, value = qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
