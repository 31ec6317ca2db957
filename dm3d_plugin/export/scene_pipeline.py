"""The module that is exported for a scene model: the model behind its preprocessing, for one tile."""

from typing import Any

import torch
from torch import Tensor, nn

from ..building import choose
from ..data.batch import feature_width, select_points
from ..data.samples import FEATURES
from ..data.transforms import PREPROCESSING, Fields, GridSample, TensorPreprocessing, feature_keys
from ..errors import InputError
from ..models.scene_backbone import SceneBackbone
from ..models.segmentor import DM3DSegmentor
from ..ops import Packing
from ..ops.ordering import BITS
from ..prediction.inputs import card_of
from ..prediction.scenes import SceneLabeller
from .grids import MOST_POINTS, distinct

RESOLUTION = 2**-4  # The steps between float32 coordinates may be this fraction of a cell.
AXIS_CELLS = 2**20  # of a sampling grid, so that a cell's three numbers fit in one key


class ScenePipeline(nn.Module):
    """From one tile's points, with z up, to their logits. They are NaN for input that the model refuses."""

    categories = 0

    def __init__(self, model: Any) -> None:
        super().__init__()
        _check_model(model)
        self.model, self.task, self.labeller = model, card_of(model).kind, SceneLabeller(model)
        configs = [config for config in self.labeller.steps if config["type"] != "DM3DCollect"]
        self.steps = [choose(PREPROCESSING, config, "transform") for config in configs]
        for config, step in zip(configs, self.steps, strict=True):
            if not isinstance(step, TensorPreprocessing | GridSample):
                raise InputError(f"Cannot export the preprocessing step {config['type']}.")
        self.joined_keys = feature_keys(self.labeller.steps)
        self.feature_keys = [key for key in self.joined_keys if key in FEATURES]
        self.reads_cells = any("grid_coord" in step.get("keys", ()) for step in self.labeller.steps)
        self.eval()

    def forward(
        self,
        coord: Tensor,  # [N, 3]
        feat: Tensor | None = None,  # [N, width] the `feature_keys`, side by side
    ) -> Tensor:
        is_valid = self._is_valid(coord, feat)
        # Cells of input that is not valid could index past the end of a table.
        cloud = {"coord": torch.where(is_valid, coord.double(), 0.0)}
        if feat is not None:
            torch._check(feat.shape[0] == coord.shape[0])
            widths = [feature_width(key) for key in self.feature_keys]
            cloud |= dict(zip(self.feature_keys, torch.where(is_valid, feat, 0.0).split(widths, 1), strict=True))
        inverse = torch.arange(coord.shape[0])
        for step in self.steps:
            if isinstance(step, GridSample):
                cloud, inverse = _sample(cloud, step.grid_size)
            elif isinstance(step, TensorPreprocessing):
                cloud = step.on_tensors(cloud)
        kept, backbone = cloud["coord"].float(), self.model.backbone
        joined = torch.cat([cloud[key].float() for key in self.joined_keys], 1) if backbone.in_channels else kept[:, :0]
        packing = Packing.uniform(1, kept.shape[0], "cpu")
        levels = backbone.build_levels(kept, packing, cloud["grid_coord"] if self.reads_cells else None)
        logits = self.model.seg_head(backbone.decode(backbone.encode(joined, levels), levels))
        return torch.where(is_valid, logits[inverse], torch.nan)

    def _is_valid(self, coord: Tensor, feat: Tensor | None) -> Tensor:
        backbone, sampling_cell = self.model.backbone, self.labeller.grid_size
        widest = min((2**BITS - 2 ** backbone.levels[-1] - 1) * backbone.grid_size, (AXIS_CELLS - 1) * sampling_cell)
        valid = [(rows.abs() < torch.inf).all() for rows in (coord, feat) if rows is not None]
        valid.append((coord.amax(0) - coord.amin(0)).max() < widest)
        valid.append(torch.full((), coord.shape[0]) <= MOST_POINTS)
        # Without a step that centres it, even a float64 tile reaches the model in float32.
        if coord.dtype == torch.float32 or not self.labeller.is_centred:
            valid.append(coord.abs().max() * torch.finfo(torch.float32).eps <= RESOLUTION * sampling_cell)
        return torch.stack(valid).all()


def _sample(cloud: Fields, grid_size: float) -> tuple[Fields, Tensor]:
    """As `GridSample`: the first point in each cell, and each point's row among those."""
    cells = (cloud["coord"].double() / torch.tensor([grid_size], dtype=torch.float64)).floor().long()
    cells = cells - cells.amin(0)
    rows, inverse = distinct((cells[:, 0] * AXIS_CELLS + cells[:, 1]) * AXIS_CELLS + cells[:, 2])
    return select_points({**cloud, "grid_coord": cells}, rows), inverse


def _check_model(model: Any) -> None:
    backbone = getattr(model, "backbone", None)
    if not isinstance(model, DM3DSegmentor) or not isinstance(backbone, SceneBackbone):
        raise InputError("Cannot export this scene model: only DM3DSegmentor, on DM3D-v1m2.")
    if backbone.enc_mode or backbone.conditions:
        raise InputError("Cannot export a scene model with enc_mode or pdnorm_conditions.")
