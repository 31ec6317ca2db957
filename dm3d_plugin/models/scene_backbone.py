"""DM3D-v1m2, the backbone for whole scenes: a U of Deformable Mamba Blocks over ever coarser grids."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..building import Spec, require_count
from ..errors import InputError
from ..ops import Grid, Packing
from ..ops.grid_geometry import local_heights, member_table, nearest_cells, neighbourhood_shapes
from ..ops.ordering import require_orders
from .backbone import stack_of_blocks
from .inputs import InputDict, check_finite, read_coord, require
from .pyramid import NeighbourLayer
from .registry import register
from .reordering import GlobalReordering
from .resampling import NearestResampling
from .scene_layers import CellPooling, GridConv, GridPooling, GridUnpooling, Level, PointEmbedding, Stage
from .scene_norms import choose_norms, make_norms_conditional
from .scene_points import as_hierarchy, as_point, is_point

ORDER = ("hilbert", "hilbert-trans-reversed", "z", "z-trans-reversed")
OUTDOOR_GRID, OUTDOOR_HEIGHTS = 0.1, (1, 4, 16)
LAYERS = {"convolution": GridConv, "neighbour": NeighbourLayer}


@register("DM3D-v1m2")
class SceneBackbone(nn.Module):
    """Gives [N, dec_channels[0]] for each point, or if `enc_mode` [B, enc_channels[-1]] for each cloud.

    It reads `coord`, `feat`, `offset` and, if the batch has them, `grid_coord`, `mask` and `condition`. Given
    Pointcept's `Point`, it returns one as PTv3 does. With `enc_mode` that is the coarsest grid's, and `pooling_parent`
    and `pooling_inverse` lead from it to the points. Stages are listed from fine to coarse. Offsets and distances
    inside a layer are in cells of its grid.

    Args:
        in_channels: the width of `feat`. It may be 0 with `heights` or neighbour layers.
        grid_size: of the finest cells, in the unit of `coord`.
        stride: how much wider each grid's cells are than the last's: 2, 4 or 8.
        enc_channels, dec_channels: the stages' widths.
        enc_convs, dec_convs: the stages' local layers.
        enc_depths, dec_depths: the stages' blocks.
        order: the encoder's blocks take these in turn; the decoder's follow their stage.
        neighbours: the cells that a block reads around each: the nearest of the 27.
        drop_path: of the deepest block, rising from 0.
        block: arguments of `DeformableMambaBlock`. Its two quadratic variants are refused.
        enc_mode: leaves out the decoder.
        checkpointing: recomputes each block and convolution in the backward pass.
        layer: the local layers' kind, "convolution" or "neighbour". With the second, each cell also reads the mean and
            covariance of its neighbours, and each point its position in its cell.
        layer_neighbours: the cells that a neighbour layer reads around each: the nearest of the 6×6×6.
        heights: widths of upright columns, in finest cells. Each gives the points a feature: their height above the
            lowest point in the 3×3 columns around them. "auto" is (1, 4, 16) for cells of at least 0.1 m. Finer
            ones are for rooms, where the lowest point may be on another storey, and get none.
        num_classes: adds a linear layer that gives logits, as Pointcept's `DefaultSegmentor` expects.
        mask_token: learns features for the points that the batch's `mask` [N] hides.
        pdnorm_conditions: names of data sets. Each gets its own norms, which the batch's `condition` chooses.
        return_point: True always returns a `Point`, and False never.
    """

    def __init__(
        self,
        in_channels: int = 6,
        grid_size: float = 0.02,
        stride: Sequence[int] = (2, 2, 2, 2),
        enc_channels: Sequence[int] = (32, 64, 128, 256, 512),
        enc_convs: Sequence[int] = (2, 1, 1, 1, 1),
        enc_depths: Sequence[int] = (0, 1, 1, 1, 1),
        dec_channels: Sequence[int] = (64, 64, 128, 256),
        dec_convs: Sequence[int] = (1, 1, 1, 1),
        dec_depths: Sequence[int] = (0, 0, 1, 1),
        order: Sequence[str] | str = ORDER,
        neighbours: int = 4,
        drop_path: float = 0.1,
        block: Spec | None = None,
        enc_mode: bool = False,
        checkpointing: bool = False,
        layer: str = "convolution",
        layer_neighbours: int = 12,
        heights: Sequence[int] | str = (),
        num_classes: int = 0,
        mask_token: bool = False,
        pdnorm_conditions: Sequence[str] = (),
        return_point: bool | None = None,
    ) -> None:
        super().__init__()
        order = require_orders(order)
        if layer not in LAYERS:
            raise InputError(f"layer is {layer!r}; choose one of {', '.join(LAYERS)}.")
        self.is_pyramid = layer == "neighbour"
        if isinstance(heights, str):
            if heights != "auto":
                raise InputError(f'heights is {heights!r}; give "auto" or widths, such as (1, 4, 16).')
            heights = OUTDOOR_HEIGHTS if grid_size >= OUTDOOR_GRID else ()
        require_count("in_channels", in_channels, least=int(not (heights or self.is_pyramid)))
        if not grid_size > 0 or not 1 <= neighbours <= 27 or not 1 <= layer_neighbours <= 64:
            raise InputError("grid_size must be positive, neighbours from 1 to 27, and layer_neighbours from 1 to 64.")
        if list(heights) != [width for width in (2**bit for bit in range(12)) if width in heights]:
            raise InputError(f"heights is {heights!r}; list ascending powers of two up to 2048, such as (1, 4, 16).")
        self.levels = _levels(stride)
        _check_stages(len(stride) + 1, enc_channels=enc_channels, enc_convs=enc_convs, enc_depths=enc_depths)
        if enc_mode:
            dec_channels = dec_convs = dec_depths = ()
        else:
            _check_stages(len(stride), dec_channels=dec_channels, dec_convs=dec_convs, dec_depths=dec_depths)
        self.in_channels, self.grid_size, self.neighbours, self.enc_mode = in_channels, grid_size, neighbours, enc_mode
        self.layer_neighbours, self.heights, self.return_point = layer_neighbours, tuple(heights), return_point
        self.enc_channels, self.num_classes = tuple(enc_channels), require_count("num_classes", num_classes, least=0)
        turns = [0, *accumulate(enc_depths)]

        def stages(widths: Sequence[int], convs: Sequence[int], depths: Sequence[int]) -> nn.ModuleList:
            rates = torch.linspace(0, drop_path, sum(depths), device="cpu").split(list(depths)) if depths else ()
            built = nn.ModuleList()
            for channels, conv_count, stage_rates, turn in zip(widths, convs, rates, turns, strict=False):
                options = {"fusion": {"type": "gated", "group_size": 4}, "squeeze_channels": max(4, channels // 32)}
                blocks = stack_of_blocks(channels, stage_rates.tolist(), block, **options)
                orders = [order[(turn + number) % len(order)] for number in range(len(blocks))]
                built.append(Stage([LAYERS[layer](channels) for _ in range(conv_count)], blocks, orders, checkpointing))
            return built

        inputs = in_channels + len(heights) + 3 * self.is_pyramid
        skips, widths = [inputs, *enc_channels[:-1]], [*dec_channels, enc_channels[-1]]
        self.out_channels = num_classes or widths[0]
        pooling = [PointEmbedding, *[CellPooling] * len(stride)] if self.is_pyramid else [GridPooling] * len(skips)
        self.down = nn.ModuleList(kind(*sizes) for kind, *sizes in zip(pooling, skips, enc_channels, strict=True))
        self.encoder = stages(enc_channels, enc_convs, enc_depths)
        self.norm = nn.LayerNorm(enc_channels[-1])
        unpooling = partial(GridUnpooling, batch_norm=self.is_pyramid)
        self.up = nn.ModuleList(() if enc_mode else map(unpooling, widths, skips, [widths[0], *widths]))
        self.decoder = stages(dec_channels, dec_convs, dec_depths)
        self.seg_head = nn.Linear(widths[0], num_classes) if num_classes else nn.Identity()
        self.mask_token = nn.Parameter(torch.zeros(in_channels)) if mask_token else None
        self.window_radius = max(getattr(module, "window_radius", 0) for module in self.modules())
        if any(isinstance(module, GlobalReordering | NearestResampling) for module in self.modules()):
            raise InputError('reordering="global" and resampling="nearest" take quadratic time, too long for scenes.')
        self.conditions = [pdnorm_conditions] if isinstance(pdnorm_conditions, str) else list(pdnorm_conditions)
        if self.conditions:
            make_norms_conditional(self, len(self.conditions))

    def forward(self, batch: InputDict, return_point: bool | None = None) -> Any:
        coord, packing = read_coord(batch)
        feat = self.read_feat(batch, coord, packing)
        if self.conditions:
            choose_norms(self, self.conditions, batch.get("condition"))
        levels = self.build_levels(coord, packing, _read_grid_coord(batch, packing))
        feats = self.encode(feat, levels)
        as_dict = next(each for each in (return_point, self.return_point, is_point(batch)) if each is not None)
        if not self.enc_mode:
            return as_point(batch, self.decode(feats, levels), packing) if as_dict else self.decode(feats, levels)
        if as_dict:
            return as_hierarchy(batch, packing, feats[1:], levels, self.levels)
        return self.seg_head(levels[-1].packing.reduce(lambda cloud: cloud.mean(1), feats[-1]))

    def read_feat(self, batch: InputDict, coord: Tensor, packing: Packing) -> Tensor:
        """[N, in_channels] the checked features, with the mask token in place of those that are hidden."""
        if not self.in_channels:
            return coord[:, :0].to(self.norm.weight.dtype)
        feat = require(batch, "feat", f"This model reads {self.in_channels} features of each point")
        if feat.ndim != 2 or feat.shape[1] != self.in_channels:
            raise InputError(f"`feat` is {tuple(feat.shape)}, but this model has in_channels={self.in_channels}.")
        packing.check("feat", len(feat))
        check_finite(feat, "features", packing)
        feat = feat.to(self.norm.weight.dtype)
        if self.mask_token is None or "mask" not in batch:
            return feat
        if batch["mask"].shape != (len(feat),) or batch["mask"].dtype != torch.bool:
            raise InputError(f"`mask` must be {len(feat)} booleans, not {batch['mask'].dtype} {batch['mask'].shape}.")
        return torch.where(batch["mask"][:, None], self.mask_token, feat)

    def build_levels(self, coord: Tensor, packing: Packing, grid_coord: Tensor | None = None) -> list[Level]:
        """All the sorting and searching. The layers read nothing else about where the points lie."""
        grids = ops.build_grids(coord, packing, self.grid_size, self.levels, grid_coord)
        tables = [self._tables_of(grid, number) for number, grid in enumerate(grids)]
        if self.heights:
            tables[0]["heights"] = 0.5 * local_heights(grids, self.heights).log1p()
        return [Level(each, grid.packing, self.window_radius) for each, grid in zip(tables, grids, strict=True)]

    def _tables_of(self, grid: Grid, number: int) -> dict[str, Tensor]:
        stages: list[Any] = [self.encoder[number], *self.decoder[number : number + 1]]
        tables = {"coord": grid.coord, "owner": grid.owner, **({"cells": grid.cells} if self.enc_mode else {})}
        if self.is_pyramid:
            tables["neighbours"] = nearest_cells(grid, self.layer_neighbours)
            tables["shapes"] = neighbourhood_shapes(grid, tables["neighbours"])
        elif any(stage.convs for stage in stages):
            tables["adjacent"] = grid.adjacent
        if self.is_pyramid and number:
            tables["members"] = member_table(grid, 8 ** (grid.level - self.levels[number - 1]))
        else:
            tables["member_vectors"] = grid.member_vectors
        if orders := dict.fromkeys(order for stage in stages for order in stage.orders):
            tables["nearest"] = grid.nearest(self.neighbours)
            tables |= {f"order_{order}": grid.order(order) for order in orders}
        return tables

    def encode(self, feat: Tensor, levels: Sequence[Level]) -> list[Tensor]:
        """The points' inputs, and then each level's features."""
        keys = ["heights"] * bool(self.heights) + ["member_vectors"] * self.is_pyramid
        feats = [torch.cat([feat, *(levels[0].tables[key].to(feat.dtype) for key in keys)], 1)]
        for down, stage, level in zip(self.down, self.encoder, levels, strict=True):
            feats.append(stage(down(feats[-1], level), level))
        return [*feats[:-1], self.norm(feats[-1])]

    def decode(self, feats: list[Tensor], levels: Sequence[Level]) -> Tensor:
        """[N, out_channels]. It empties `feats`, so that each is freed once it has been used."""
        x = feats.pop()
        for finer in reversed(range(len(self.decoder))):
            x = self.decoder[finer](self.up[finer + 1](x, feats.pop(), levels[finer + 1]), levels[finer])
        return self.seg_head(self.up[0](x, feats.pop(), levels[0]))


def _read_grid_coord(batch: InputDict, packing: Packing) -> Tensor | None:
    cells = batch.get("grid_coord")
    if cells is not None and (cells.shape != (packing.rows, 3) or cells.is_floating_point()):
        raise InputError(f"`grid_coord` must be integers [{packing.rows}, 3], not {cells.dtype} {tuple(cells.shape)}.")
    return cells


def _levels(stride: Sequence[int]) -> list[int]:
    """How often each stage's cells have been doubled."""
    if any(step not in (2, 4, 8) for step in stride):
        raise InputError(f"stride is {stride!r}; each must be 2, 4 or 8.")
    return [0, *accumulate(int(step).bit_length() - 1 for step in stride)]


def _check_stages(count: int, **settings: Sequence[int]) -> None:
    for name, values in settings.items():
        least = int(name.endswith("channels"))
        if not isinstance(values, Sequence) or len(values) != count or min(values, default=least) < least:
            raise InputError(f"{name} is {values!r}, but `stride` calls for {count} numbers, each at least {least}.")
