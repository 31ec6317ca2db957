"""DM3D-v1m1, the backbone for objects: the paper's, or with a pyramid around its blocks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..building import Choice, Spec, choose, require_count
from ..errors import InputError
from ..ops import Packing
from ..ops.backend import at_least_float32
from ..ops.ordering import SAMPLING_ORDER, require_orders
from .block import BLOCKS
from .decoder import DECODERS
from .embedding import PatchEmbedding, fourier_features, position_embedding
from .geometry import Geometry
from .inputs import Clouds, InputDict, is_validated, require
from .layers import DenseLayer, max_plus_mean
from .pyramid_embedding import PyramidEmbedding, stratified_rows
from .registry import register

EMBEDDINGS = {"patch": PatchEmbedding, "pyramid": PyramidEmbedding}


def stack_of_blocks(channels: int, drop_paths: Sequence[float], block: Spec | None, **defaults: Any) -> nn.ModuleList:
    """`block` holds their options, and may name one of BLOCKS as `type`. They get the `defaults` that they take."""
    choice = {"type": "deformable", **(block if isinstance(block, Mapping) else {"type": block} if block else {})}
    return nn.ModuleList(
        choose(BLOCKS, choice, "block", channels=channels, drop_path=rate, **defaults) for rate in drop_paths
    )


@register("DM3D-v1m1")
class ObjectBackbone(nn.Module):
    """Gives [B, 2 * channels] for each cloud if `enc_mode`, and otherwise [N, channels] for each point.

    `pool_channels` makes the first [B, channels + pool_channels].
    Clouds should be about as large as the unit sphere, since `grid_size`, `radius` and the offsets are absolute.
    """

    capturable = True
    compilable = ("tokenize", "embed", "pool")

    def __init__(
        self,
        in_channels: int = 3,  # xyz, and any extra features
        channels: int = 384,
        depth: int = 6,
        num_patches: int = 128,
        patch_size: int | None = None,  # of the patch embedding: 32
        embed_channels: Sequence[int] | None = None,  # likewise: 128, 256, 512
        drop_path: float = 0.1,  # of the last block, rising from 0 in the first
        order: str | Sequence[str] = "hilbert",  # the blocks take a list's orders in turn
        grid_size: float = 0.02,  # of the curve
        neighbours: int = 4,
        radius: float = 0.1,  # of the deformable scan's ball
        block: Spec | None = None,  # arguments of DeformableMambaBlock
        enc_mode: bool = False,
        num_points: int | None = None,  # if set, the tokens are made from this many points of each cloud
        decoder: Spec | None = None,  # one of DECODERS, by default the paper's
        num_categories: int = 0,  # if set, the decoder is told each cloud's `cls_token`
        frequencies: int = 0,  # of the Fourier features that describe a position, beside xyz
        alternate: bool = False,  # whether every second block scans backwards
        embedding: Choice = "patch",  # one of EMBEDDINGS.
        pool_channels: int | None = None,  # with `enc_mode`, a layer widens the tokens to this before they are pooled
    ) -> None:
        super().__init__()
        self.orders = require_orders(order, SAMPLING_ORDER)
        if SAMPLING_ORDER in self.orders[1:] and self.orders[0] != SAMPLING_ORDER:
            raise InputError(f"A list of orders that holds {SAMPLING_ORDER!r} must start with it.")
        describes_patches = patch_size is not None or embed_channels is not None
        patch_size, embed_channels = 32 if patch_size is None else patch_size, embed_channels or (128, 256, 512)
        if in_channels < 3 or depth < 0 or min(channels, num_patches, patch_size) < 1:
            raise InputError("in_channels counts xyz, so it is at least 3; the other sizes must be positive.")
        self.in_channels, self.num_points, self.num_categories = in_channels, num_points, num_categories
        self.num_patches, self.patch_size, self.frequencies = num_patches, patch_size, frequencies
        self.alternate = alternate
        self.order, self.grid_size, self.neighbours, self.radius = self.orders[0], grid_size, neighbours, radius
        self.channels = channels
        sizes = {"channels": channels, "frequencies": frequencies}
        self.embedding = choose(
            EMBEDDINGS, embedding, "embedding", in_channels=in_channels, widths=embed_channels, **sizes
        )
        self.is_pyramid = isinstance(self.embedding, PyramidEmbedding)
        if self.is_pyramid and describes_patches:
            raise InputError(
                "The pyramid has no patch_size or embed_channels. Set embedding.neighbours or .level_channels."
            )
        if self.is_pyramid and not (num_points and num_points >= num_patches):
            raise InputError(
                f"The pyramid needs num_points, of at least num_patches ({num_patches}), not {num_points}."
            )
        self.position = position_embedding(channels, frequencies)
        self.class_token = nn.Parameter(nn.init.trunc_normal_(torch.empty(channels), std=0.02))
        self.class_position = nn.Parameter(nn.init.trunc_normal_(torch.empty(channels), std=0.02))
        self.blocks = stack_of_blocks(channels, torch.linspace(0, drop_path, depth).tolist(), block)
        self.norm = nn.LayerNorm(channels)
        level_channels = getattr(self.embedding, "level_channels", ())
        widths = {**sizes, "skip_channels": num_categories + in_channels, "level_channels": level_channels}
        self.decoder = None if enc_mode else choose(DECODERS, {"type": "edge", **(decoder or {})}, "decoder", **widths)
        widens = enc_mode and pool_channels is not None
        self.widen = DenseLayer(channels, require_count("pool_channels", pool_channels)) if widens else None
        pooled = channels + (self.widen.linear.out_features if self.widen else channels)
        self.out_channels = pooled if self.decoder is None else getattr(self.decoder, "out_channels", channels)

    def forward(self, batch: InputDict, summary: bool = False) -> Tensor:
        """With `summary`, it gives what `enc_mode` would."""
        points = Clouds.from_batch(batch, self.in_channels)
        seen, asked = self.subsample(points), getattr(self.decoder, "levels", ())
        sizes = self.embedding.sizes(self.num_points, self.num_patches) if self.is_pyramid else ()
        sampled = ops.farthest_points(seen.coord, seen.packing, max([self.num_patches, *sizes, *asked]))
        if self.is_pyramid:
            *levels, centres = self.embedding(seen, sampled, self.scan_order(seen.take(sampled[:, : self.num_patches])))
            tokens = centres.extra
        else:
            centres, patches = self.tokenize(seen, sampled)
            levels, tokens = [], self.embedding(patches)
        outputs = self.encode(tokens, centres.coord, centres.packing)
        if self.decoder is None or summary:
            return self.pool(outputs[-1])
        latest = [outputs[max(len(outputs) - 1 - back, 0)] for back in range(len(asked) + 1)]
        features = [self.norm(x[:, 1:]).flatten(0, 1) for x in latest]
        skip = torch.cat([self.category_code(batch, points.packing), points.coord, points.extra], 1)
        return self.decoder(features, centres, [seen.take(sampled[:, :size]) for size in asked] or levels, points, skip)

    def subsample(self, points: Clouds) -> Clouds:
        """The points that the tokens are made from."""
        if self.num_points and self.is_pyramid:
            return points.take(stratified_rows(points, self.num_points))
        if self.num_points and not points.packing.has_size(self.num_points):
            return points.take(ops.evenly_spaced(points.packing, self.num_points))
        return points

    def tokenize(self, clouds: Clouds, sampled: Tensor) -> tuple[Clouds, Tensor]:
        centres = self.ordered_centres(clouds, sampled)
        return centres, self.patches(clouds, centres)

    def pool(self, x: Tensor) -> Tensor:
        """[B, 2C], or [B, C + pool_channels], from the last block's output [B, 1 + G, C]."""
        x = self.norm(x)
        tokens = self.widen(x[:, 1:].flatten(0, 1)).unflatten(0, (len(x), -1)) if self.widen else x[:, 1:]
        return torch.cat([x[:, 0], max_plus_mean(tokens)], 1)

    def ordered_centres(self, clouds: Clouds, sampled: Tensor) -> Clouds:
        """The first of the `sampled` rows [B, n], in scan order."""
        centres = clouds.take(sampled[:, : self.num_patches])
        rows = self.scan_order(centres)
        return Clouds(centres.coord[rows], centres.extra[rows], centres.packing)

    def scan_order(self, centres: Clouds) -> Tensor:
        """[B * G] rows."""
        if self.order == SAMPLING_ORDER:
            return torch.arange(len(centres.coord), device=centres.coord.device)
        return ops.curve_order(centres.coord, centres.packing, self.grid_size, self.order)

    def patches(self, clouds: Clouds, centres: Clouds) -> Tensor:
        """[B * G, K, in_channels] the points nearest to each centre, relative to it."""
        index = ops.nearest_neighbours(centres.coord, centres.packing, clouds.coord, clouds.packing, self.patch_size)
        relative = clouds.coord[index] - centres.coord[:, None]
        return torch.cat([relative, clouds.extra[index]], 2) if self.in_channels > 3 else relative

    def geometry(self, coord: Tensor, packing: Packing, class_token: bool = True) -> Geometry:
        window_radius = getattr(self.blocks[0], "window_radius", 0)
        return Geometry.search(coord, packing, window_radius, class_token, self.neighbours, self.radius)

    def embed(self, tokens: Tensor, coord: Tensor, packing: Packing) -> tuple[Tensor, Geometry, Tensor]:
        """The first block's arguments: the tokens and their positions behind the class token's, and the geometry."""

        def behind(first: Tensor, rows: Tensor) -> Tensor:
            return packing.map(lambda cloud: torch.cat([first.expand(len(cloud), 1, -1), cloud], 1), rows)

        x = behind(self.class_token, at_least_float32(tokens))
        position = self.position(
            torch.cat([coord, fourier_features(coord, self.frequencies)], 1) if self.frequencies else coord
        )
        return x, self.geometry(coord, packing), behind(self.class_position, position)

    def encode(self, tokens: Tensor, coord: Tensor, packing: Packing) -> list[Tensor]:
        """Every block's output [B, 1 + G, C], class token first, from `tokens` [B * G, C] at `coord` [B * G, 3]."""
        if not self.blocks:
            return [F.pad(tokens.unflatten(0, (packing.count, -1)), (0, 0, 1, 0))]
        x, geometry, position = self.embed(tokens, coord, packing)
        views: dict[tuple[str, bool], tuple[Any, ...]] = {}
        outputs = []
        for number, block in enumerate(self.blocks):
            view = self.orders[number % len(self.orders)], self.alternate and number % 2 == 1
            if view == (self.order, False):
                x = block(x, geometry, position)
            else:
                if view not in views:
                    views[view] = self.other_view(tokens, coord, packing, *view)
                there, back, *arguments = views[view]
                x = back(block(there(x), *arguments))
            outputs.append(x.unflatten(0, (packing.count, -1)))
        return outputs

    def other_view(self, tokens: Tensor, coord: Tensor, packing: Packing, order: str, flip: bool) -> tuple[Any, ...]:
        """Functions that take a block's rows to another order and back, and the geometry and position in that order."""
        count = packing.count
        if order == self.order:

            def flipped(x: Tensor) -> Tensor:
                clouds = x.unflatten(0, (count, -1))
                return torch.cat([clouds[:, :1], clouds[:, 1:].flip(1)], 1).flatten(0, 1)

            return flipped, flipped, *self.embed(tokens, packing.map(lambda cloud: cloud.flip(1), coord), packing)[1:]
        rows = ops.curve_order(coord, packing, self.grid_size, order).view(count, -1)
        rows = rows.flip(1) if flip else rows
        # Each cloud's class token stays in front, so the rows of cloud i move down by i + 1.
        there = F.pad(rows - packing.starts[:, None] + 1, (1, 0))
        there = (there + torch.arange(count, device=rows.device)[:, None] * there.shape[1]).flatten()
        back, arguments = there.argsort(), self.embed(tokens, coord[rows.flatten()], packing)[1:]
        return lambda x: x.index_select(0, there), lambda x: x.index_select(0, back), *arguments

    def category_code(self, batch: InputDict, packing: Packing) -> Tensor:
        """[N, num_categories] one-hot."""
        if not self.num_categories:
            return self.class_token.new_zeros(packing.rows, 0)
        category = require(batch, "cls_token", "This model is told each shape's category").flatten()
        if len(category) != packing.count or not (
            is_validated(batch) or ((category >= 0) & (category < self.num_categories)).all()
        ):
            raise InputError(f"`cls_token` must hold one category in 0..{self.num_categories - 1} for each cloud.")
        return packing.broadcast(F.one_hot(category.long(), self.num_categories).float())
