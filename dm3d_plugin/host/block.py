"""The Deformable Mamba Block as one of Pointcept's point modules."""

import torch
from pointcept.models.builder import MODELS
from pointcept.models.modules import PointModule
from pointcept.models.utils.structure import Point

from .. import ops
from ..building import Spec
from ..errors import InputError
from ..models import Geometry
from ..models.backbone import stack_of_blocks
from ..models.inputs import read_coord, require
from ..ops.ordering import require_orders


@MODELS.register_module()
class DM3DPointBlock(PointModule):
    """Runs `depth` blocks over a Point's `feat` [N, channels], whose rows keep their order.

    Every point is a token. The blocks share one ordering and one exact neighbour search, whose time is quadratic in a
    cloud's points. `grid_size` and `radius` are in the units of `coord`.
    """

    def __init__(
        self,
        channels: int,
        depth: int = 1,
        drop_path: float = 0.0,
        order: str = "hilbert",
        grid_size: float = 0.02,
        neighbours: int = 4,
        radius: float = 0.1,
        block: Spec | None = None,  # arguments of DeformableMambaBlock
    ) -> None:
        super().__init__()
        if depth < 1 or not isinstance(order, str):
            raise InputError("DM3DPointBlock needs a depth of at least 1, and one order.")
        self.channels, self.order, self.grid_size = channels, require_orders(order)[0], grid_size
        self.neighbours, self.radius = neighbours, radius
        self.blocks = stack_of_blocks(channels, [drop_path] * depth, block)
        self.window_radius: int = getattr(self.blocks[0], "window_radius", 0)

    def forward(self, point: Point) -> Point:
        coord, packing = read_coord(point)
        feat = require(point, "feat", "The block mixes the points' features")
        if feat.shape != (len(coord), self.channels):
            raise InputError(f"`feat` is {tuple(feat.shape)}, but this block reads ({len(coord)}, {self.channels}).")
        rows = ops.curve_order(coord, packing, self.grid_size, self.order)
        geometry = Geometry.search(coord[rows], packing, self.window_radius, False, self.neighbours, self.radius)
        x = feat[rows]
        for block in self.blocks:
            x = block(x, geometry)
        point.feat = x[torch.argsort(rows)]
        if "sparse_conv_feat" in point:
            point.sparse_conv_feat = point.sparse_conv_feat.replace_feature(point.feat)
        return point
