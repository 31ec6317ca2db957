"""DM3D-v1m2, the backbone for whole scenes: a U of Deformable Mamba Blocks over ever coarser grids."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from .. import ops
from ..building import Spec
from ..errors import InputError
from ..ops import Packing
from .backbone import stack_of_blocks
from .inputs import InputDict, check_finite, read_coord, require
from .registry import register
from .reordering import GlobalReordering
from .resampling import NearestResampling
from .scene_layers import GridPooling, GridUnpooling, Routes, Stage

ORDER = ("hilbert", "hilbert-trans-reversed", "z", "z-trans-reversed")


@register("DM3D-v1m2")
class SceneBackbone(nn.Module):
    """Gives [N, dec_channels[0]] for each point, or if `enc_mode` [B, enc_channels[-1]] for each cloud.

    It reads `coord`, `feat`, `offset` and, if the batch has it, `grid_coord`. Stages are listed from fine to coarse.
    """

    def __init__(
        self,
        in_channels: int = 6,  # the width of `feat`
        grid_size: float = 0.02,  # of the finest cells, in the unit of `coord`
        stride: Sequence[int] = (2, 2, 2, 2),
        enc_channels: Sequence[int] = (32, 64, 128, 256, 512),
        enc_convs: Sequence[int] = (2, 1, 1, 1, 1),
        enc_depths: Sequence[int] = (0, 1, 1, 1, 1),  # blocks
        dec_channels: Sequence[int] = (64, 64, 128, 256),
        dec_convs: Sequence[int] = (1, 1, 1, 1),
        dec_depths: Sequence[int] = (0, 0, 1, 1),
        order: Sequence[str] | str = ORDER,  # the encoder's blocks take these in turn; the decoder's follow their stage
        neighbours: int = 4,
        drop_path: float = 0.1,  # of the deepest block, rising from 0
        block: Spec | None = None,  # arguments of DeformableMambaBlock
        enc_mode: bool = False,
        checkpointing: bool = False,  # recompute each block and convolution in the backward pass
    ) -> None:
        super().__init__()
        order = [order] if isinstance(order, str) else list(order)
        if not order or set(order) - set(ops.GRID_ORDERS):
            raise InputError(f"order is {order!r}; list one or more of {', '.join(ops.GRID_ORDERS)}.")
        if in_channels < 1 or not grid_size > 0 or not 1 <= neighbours <= 27:
            raise InputError("in_channels and grid_size must be positive, and neighbours from 1 to 27.")
        self.levels = _levels(stride)
        _check_stages(len(stride) + 1, enc_channels=enc_channels, enc_convs=enc_convs, enc_depths=enc_depths)
        if enc_mode:
            dec_channels = dec_convs = dec_depths = ()
        else:
            _check_stages(len(stride), dec_channels=dec_channels, dec_convs=dec_convs, dec_depths=dec_depths)
        self.in_channels, self.grid_size, self.neighbours, self.enc_mode = in_channels, grid_size, neighbours, enc_mode
        turns = [0, *accumulate(enc_depths)]

        def stages(widths: Sequence[int], convs: Sequence[int], depths: Sequence[int]) -> nn.ModuleList:
            rates = torch.linspace(0, drop_path, sum(depths), device="cpu").split(list(depths)) if depths else ()
            built = nn.ModuleList()
            for channels, conv_count, stage_rates, turn in zip(widths, convs, rates, turns, strict=False):
                options = {"fusion": {"type": "gated", "group_size": 4}, "squeeze_channels": max(4, channels // 32)}
                blocks = stack_of_blocks(channels, stage_rates.tolist(), options | dict(block or {}))
                orders = [order[(turn + number) % len(order)] for number in range(len(blocks))]
                built.append(Stage(channels, conv_count, blocks, orders, checkpointing))
            return built

        skips, widths = [in_channels, *enc_channels[:-1]], [*dec_channels, enc_channels[-1]]
        self.out_channels = widths[0]
        self.down = nn.ModuleList(map(GridPooling, skips, enc_channels))
        self.encoder = stages(enc_channels, enc_convs, enc_depths)
        self.norm = nn.LayerNorm(enc_channels[-1])
        self.up = nn.ModuleList(() if enc_mode else map(GridUnpooling, widths, skips, [widths[0], *widths]))
        self.decoder = stages(dec_channels, dec_convs, dec_depths)
        self.window_radius = max(getattr(module, "window_radius", 0) for module in self.modules())
        if any(isinstance(module, GlobalReordering | NearestResampling) for module in self.modules()):
            raise InputError('reordering="global" and resampling="nearest" take quadratic time, too long for scenes.')

    def forward(self, batch: InputDict) -> Tensor:
        coord, packing = read_coord(batch)
        x = self.read_feat(batch, packing)
        grids = ops.build_grids(coord, packing, self.grid_size, self.levels, _read_grid_coord(batch, packing))
        routes = [Routes(grid, self.neighbours, self.window_radius) for grid in grids]
        skips = []
        for down, stage, through in zip(self.down, self.encoder, routes, strict=True):
            skips.append(x)
            x = stage(down(x, through.grid), through)
        x = self.norm(x)
        if self.enc_mode:
            return grids[-1].packing.reduce(lambda cloud: cloud.mean(1), x)
        for finer in reversed(range(len(self.decoder))):
            x = self.decoder[finer](self.up[finer + 1](x, skips.pop(), grids[finer + 1]), routes[finer])
        return self.up[0](x, skips.pop(), grids[0])

    def read_feat(self, batch: InputDict, packing: Packing) -> Tensor:
        feat = require(batch, "feat", f"This model reads {self.in_channels} features of each point")
        if feat.ndim != 2 or feat.shape[1] != self.in_channels:
            raise InputError(f"`feat` is {tuple(feat.shape)}, but this model has in_channels={self.in_channels}.")
        packing.check("feat", len(feat))
        check_finite(feat, "features", packing)
        return feat.to(self.norm.weight.dtype)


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
