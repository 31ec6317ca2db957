"""Labels a scene of any size at its own scale, in overlapping tiles."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from ..data import batch
from ..data.batch import select_points, to_device
from ..data.tiles import Tile, cell_leaders, cut_into_tiles
from ..data.transforms import TRANSFORMS, prepare_batch
from ..errors import InputError
from .inputs import card_of, device_of, finite, preprocessing_of

SMALLEST_TILE = 1000
SCRAP_POINTS, MOST_SCRAPS = 100, 200  # Tiles this small are stray points; so many of them are a wrong unit.
SENSOR_RANGE = 2000.0
UNIT_ADVICE = "If its unit is not the training data's, give the factor with --scale: 0.001 takes millimetres to metres"


class SceneLabeller:
    """Each tile is prepared as a whole scene would be, from float64, so that map coordinates lose nothing."""

    def __init__(self, model: nn.Module, tile_points: int) -> None:
        if not isinstance(tile_points, int) or tile_points < SMALLEST_TILE:
            raise InputError(f"A tile must take at least {SMALLEST_TILE:,} points, not {tile_points!r}.")
        self.model, self.tile_points = model, tile_points
        self.steps = [dict(step) for step in preprocessing_of(model)]
        if foreign := [step["type"] for step in self.steps if step["type"] not in TRANSFORMS]:
            raise InputError(f"The model was trained with Pointcept's {foreign[0]}, which only its own tester applies.")
        samplings = [step for step in self.steps if step["type"] == "DM3DGridSample"]
        if len(samplings) > 1:
            raise InputError("The model's preprocessing samples on several grids, and prediction follows only one.")
        for step in samplings:
            step["return_inverse"] = True
        self.model_grid: float = getattr(model.backbone, "grid_size", np.inf)
        self.grid_size: float = samplings[0]["grid_size"] if samplings else self.model_grid
        if self.grid_size == np.inf:
            raise InputError("Neither the model nor its preprocessing has a grid_size, which tiles are measured in.")
        self.is_centred = any(step["type"] == "DM3DCenterShift" for step in self.steps)
        self.classes = len(card_of(model).class_names)
        self.on_tile: Callable[[int, int], None] = lambda done, total: None

    def label(self, scene: batch.Sample) -> tuple[np.ndarray, list[str]]:
        """[N] classes, and reasons to doubt them.

        Where tiles overlap, a point takes the class of the one that is surest, after each has been faded out towards
        its edge. So there is no line at which one tile takes over, and a point costs 8 bytes, whatever the classes.
        """
        coord = scene["coord"]
        tiles = self._tiles(coord)
        classes, best = np.zeros(len(coord), np.int32), np.full(len(coord), -1, np.float32)
        notes = self._doubts(coord[max(tiles, key=lambda tile: tile.cells).rows])
        for done, tile in enumerate(tiles):
            self.on_tile(done, len(tiles))
            points = select_points(scene, tile.rows)
            probability, found = self._classify(points)
            merit = probability * tile.trust(points["coord"])
            better = merit > best[tile.rows]
            classes[tile.rows[better]], best[tile.rows[better]] = found[better], merit[better]
        self.on_tile(len(tiles), len(tiles))
        return classes, notes

    def _tiles(self, coord: np.ndarray) -> list[Tile]:
        tiles, scraps = [], 0
        for tile in cut_into_tiles(coord, min(self.grid_size, self.model_grid), self.tile_points):
            tiles.append(tile)
            scraps += len(tile.rows) < SCRAP_POINTS
            if scraps > MOST_SCRAPS:
                raise InputError(f"its points lie far too far apart for cells of {self.grid_size:g}. {UNIT_ADVICE}.")
        return tiles

    def _classify(self, points: batch.Sample) -> tuple[np.ndarray, np.ndarray]:
        """Each point's likeliest class, after its probability."""
        if self._has_left_its_sensor(points["coord"]):
            points = {**points, "coord": points["coord"] - np.median(points["coord"], axis=0)}
        device = device_of(self.model)
        joined = prepare_batch([points], self.steps, device)
        rows = joined.pop("inverse", slice(None))
        try:
            logits = finite(self.model(to_device(joined, device))["seg_logits"])
        except torch.cuda.OutOfMemoryError:
            raise InputError(f"a tile of {len(joined['coord']):,} points fills the GPU. Lower --tile-points.") from None
        self.classes = logits.shape[1]
        probability, found = logits.softmax(1).max(1)
        return probability.cpu()[rows].numpy(), found.cpu()[rows].numpy()

    def _has_left_its_sensor(self, coord: np.ndarray) -> bool:
        """Models for LiDAR sweeps take coordinates as they are, which must then be near the origin."""
        return not self.is_centred and np.abs(np.median(coord, axis=0)).max() > SENSOR_RANGE

    def _doubts(self, coord: np.ndarray) -> list[str]:
        notes = []
        if self._has_left_its_sensor(coord):
            notes.append("the model expects a sensor at the origin, so this far-off scene was moved there")
        fine, coarse = (cell_leaders(coord, self.grid_size * step).sum() for step in (1, 4))
        if coarse > 0.9 * fine > SCRAP_POINTS:
            notes.append(f"the points are too sparse for the model's cells of {self.grid_size:g}. {UNIT_ADVICE}")
        elif fine < SCRAP_POINTS < len(coord) / 10:
            notes.append(f"the scene fills only {fine} of the model's cells of {self.grid_size:g}. {UNIT_ADVICE}")
        return notes
