"""Pre-training without labels: a masked autoencoder on the object backbone, after Point-MAE."""

import torch
from torch import Tensor, nn

from .. import ops
from ..building import Spec
from ..errors import InputError
from ..ops.backend import at_least_float32
from .backbone import ObjectBackbone, stack_of_blocks
from .embedding import position_embedding
from .geometry import Geometry
from .inputs import Clouds, InputDict
from .registry import build_model, register


def nearest_squared(predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """[..., K] from each point of `predicted` [..., K, 3] to the nearest of `target` [..., K, 3], and back."""
    squared = (predicted[..., :, None, :] - target[..., None, :, :]).square().sum(-1)
    negated = -squared.flatten(0, -3)
    there, back = (-ops.group_max(each).unflatten(0, squared.shape[:-2]) for each in (negated.mT, negated))
    return there, back


class PatchDecoder(nn.Module):
    """Predicts the points of the masked patches."""

    def __init__(self, channels: int, patch_size: int, depth: int, drop_path: float, block: Spec | None) -> None:
        super().__init__()
        self.mask_token = nn.Parameter(nn.init.trunc_normal_(torch.empty(channels), std=0.02))
        self.position = position_embedding(channels)
        self.blocks = stack_of_blocks(channels, torch.linspace(0, drop_path, depth).tolist(), block)
        self.norm = nn.LayerNorm(channels)
        self.points = nn.Linear(channels, 3 * patch_size)

    def forward(self, visible: Tensor, geometry: Geometry) -> Tensor:
        """[B, G - V, K, 3] from the features `visible` [B, V, C] of the first V of each cloud's G tokens."""
        count, seen, _ = visible.shape
        masked = self.mask_token.expand(count, geometry.packing.common_size - seen, -1)
        x, position = torch.cat([visible, masked], 1).flatten(0, 1), self.position(geometry.coord)
        for block in self.blocks:
            x = block(x, geometry, position)
        return at_least_float32(self.points(self.norm(x.unflatten(0, (count, -1))[:, seen:]))).unflatten(2, (-1, 3))


@register()
class DM3DMaskedAutoencoder(nn.Module):
    """Gives `loss`, the squared Chamfer distance of the masked patches.

    In evaluation every cloud has the same places of its sequence masked, and the result holds `predicted_patches`
    and `true_patches` [B, masked, K, 3] too, in the cloud's coordinates.
    """

    capturable = True
    fixed_draw: Tensor

    def __init__(
        self, backbone: Spec, mask_ratio: float = 0.6, decoder_depth: int = 4, decoder_drop_path: float = 0.1
    ) -> None:
        super().__init__()
        built = build_model({**backbone, "enc_mode": True})
        if not isinstance(built, ObjectBackbone) or built.is_pyramid:
            raise InputError(f"The masked autoencoder needs DM3D-v1m1 with its patch embedding, not {dict(backbone)}.")
        self.backbone, patches = built, built.num_patches
        self.visible = patches - int(mask_ratio * patches)
        if not 0 < self.visible < patches or decoder_depth < 1:
            raise InputError(
                f"mask_ratio ({mask_ratio}) must hide some of the {patches} patches but not all, "
                f"and decoder_depth ({decoder_depth}) must be at least 1."
            )
        sizes = built.channels, built.patch_size, decoder_depth
        self.decoder = PatchDecoder(*sizes, decoder_drop_path, backbone.get("block"))
        draw = torch.rand(1, patches, generator=torch.Generator().manual_seed(0), device="cpu")
        self.register_buffer("fixed_draw", draw, persistent=False)

    def forward(self, batch: InputDict) -> dict[str, Tensor]:
        backbone, clouds = self.backbone, Clouds.from_batch(batch, self.backbone.in_channels)
        sampled = ops.farthest_points(clouds.coord, clouds.packing, backbone.num_patches)
        centres = backbone.ordered_centres(clouds, sampled)
        rows = self.visible_first(centres)
        centres, visible = centres.take(rows), centres.take(rows[:, : self.visible])
        patches = backbone.patches(clouds, centres).unflatten(0, rows.shape)  # [B, G, K, in_channels]
        tokens = backbone.embedding(patches[:, : self.visible].flatten(0, 1))
        encoded = backbone.norm(backbone.encode(tokens, visible.coord, visible.packing)[-1][:, 1:])
        predicted = self.decoder(encoded, backbone.geometry(centres.coord, centres.packing, class_token=False))
        target = patches[:, self.visible :, :, :3]
        there, back = nearest_squared(predicted, target)
        loss = there.mean() + back.mean()
        if self.training:
            return {"loss": loss}
        origin = centres.coord.unflatten(0, rows.shape)[:, self.visible :, None]
        return {"loss": loss, "predicted_patches": predicted + origin, "true_patches": target + origin}

    def visible_first(self, centres: Clouds) -> Tensor:
        """[B, G] rows: the visible centres and then the masked, each in scan order.

        The scans are causal, so this lets every masked token see all the visible ones.
        """
        draw = self.fixed_draw.expand(centres.packing.count, -1)
        shuffled = (torch.rand(draw.shape, device=draw.device) if self.training else draw).argsort(dim=1)
        halves = shuffled.split([self.visible, draw.shape[1] - self.visible], 1)
        return torch.cat([half.sort(dim=1).values for half in halves], 1) + centres.packing.starts[:, None]
