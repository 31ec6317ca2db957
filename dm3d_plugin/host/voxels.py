"""Lets Pointcept's voxel backbones, such as PTv3, learn from our batches, which are augmented on the device."""

import torch
import torch.nn.functional as F
from pointcept.models.builder import MODELS
from torch import Tensor, nn

from ..building import Spec
from ..models import build_model
from ..models.inputs import InputDict, read_coord, require


@MODELS.register_module()
class DM3DVoxelAdapter(nn.Module):
    """Gives `backbone` the first point of each grid cell, and gives every point its cell's features: [N, C].

    The backbone's input is xyz and, like that of our part decoder, the one-hot category: 3 + `num_categories` wide.
    """

    def __init__(self, backbone: Spec, grid_size: float = 0.01, num_categories: int = 0) -> None:
        super().__init__()
        self.backbone = build_model(backbone)
        self.grid_size, self.num_categories = grid_size, num_categories

    def forward(self, batch: InputDict) -> Tensor:
        coord, packing = read_coord(batch)
        cloud = packing.broadcast(torch.arange(packing.count, device=coord.device))
        cells = packing.map(lambda each: (each - each.amin(1, keepdim=True)) / self.grid_size, coord).long()
        voxels, inverse = torch.cat([cloud[:, None], cells], 1).unique(dim=0, return_inverse=True)
        rows = torch.arange(len(coord), device=coord.device)
        first = rows.new_empty(len(voxels)).scatter_reduce_(0, inverse, rows, "amin", include_self=False)
        feat = coord
        if self.num_categories:
            category = require(batch, "cls_token", "This model is told each shape's category").flatten()
            feat = torch.cat([coord, F.one_hot(category, self.num_categories)[cloud]], 1)
        point = {
            "coord": coord[first],
            "grid_coord": cells[first].int(),
            "feat": feat[first],
            "offset": cloud[first].bincount().cumsum(0),
        }
        output = self.backbone(point)
        return (output if isinstance(output, Tensor) else output["feat"])[inverse]
