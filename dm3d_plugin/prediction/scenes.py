"""Labels a scene of any size at its own scale, in overlapping tiles."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from ..data import batch, files
from ..data.batch import to_device
from ..data.files import UNLABELLED
from ..data.files.measured import Status, chunks, point_status
from ..data.samples import feature_scales, rotate_up, scene_points
from ..data.tiles import COUNTED_POINTS, TILE_POINTS, Tile, cell_leaders, cut_into_tiles
from ..data.transforms import TRANSFORMS, prepare_batch
from ..errors import InputError
from .features import check_size, head_inputs
from .inputs import Source, card_of, device_of, finite, open_cloud, preprocessing_of, upright_sample
from .nearest import gather, nearest_rows
from .results import Segmentation, keeps_probabilities, label_names

SMALLEST_TILE = 1000
SCRAP_POINTS, MOST_SCRAPS = 100, 200  # Tiles this small are stray points; so many of them are a wrong unit.
SAMPLE_POINTS = 1 << 19  # at most, that stand for a whole scan
PYRAMID_MARGIN = 12  # cells past a cut. Twice as many made neighbour layers no more accurate on aerial tiles.
SENSOR_RANGE = 2000.0
UNIT_ADVICE = "If its unit is not the training data's, give the factor with --scale: 0.001 takes millimetres to metres"


@contextmanager
def _without_onednn() -> Iterator[None]:
    """oneDNN keeps a small plan for each shape that it has seen. They split up the heap: 40 MB for each tile."""
    was_enabled = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = was_enabled


class SceneLabeller:
    """Each tile is prepared as a whole scene would be, from float64, so that map coordinates lose nothing.

    The arguments are the options of `predict`.
    """

    def __init__(
        self,
        model: nn.Module,
        up: str | None = None,
        scale: float | None = None,
        tile_points: int | None = None,
        probabilities: bool | None = None,
        features: bool = False,
    ) -> None:
        tile_points = TILE_POINTS if tile_points is None else tile_points
        if not isinstance(tile_points, int) or tile_points < SMALLEST_TILE:
            raise InputError(f"A tile must take at least {SMALLEST_TILE:,} points, not {tile_points!r}.")
        if scale is not None and not 0 < scale < np.inf:
            raise InputError(f"The scale must be a positive number, not {scale}.")
        self.model, self.card, self.tile_points, self.probabilities = model, card_of(model), tile_points, probabilities
        self.up, self.scale, self.features = up, scale, features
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
        self.cell = self.grid_size if self.model_grid == np.inf else self.model_grid
        self.margin = PYRAMID_MARGIN * self.cell if getattr(model.backbone, "is_pyramid", False) else None
        self.is_centred = any(step["type"] == "DM3DCenterShift" for step in self.steps)
        self.on_tile: Callable[[int, int], None] = lambda done, total: None

    def label(self, source: Source) -> Segmentation:
        """Every point's label. The model must be in evaluation mode."""
        given = files.read_cloud(source, lean=True) if isinstance(source, str | os.PathLike) else open_cloud(source)
        unit = given.unit or files.Unit("metre")
        # A scale replaces the file's unit. No scale can stand for degrees.
        converts = bool((self.card.unit and self.scale is None) or unit.centre or unit.fault)
        cloud = dataclasses.replace(given.without_palette(), unit=given.unit if converts else None)
        if cloud.faces is None:
            codes = [*self.card.class_labels, *(code for code, _ in self.card.merged_labels)]
            result = self._label_points(cloud, point_status(cloud, self.cell / (self.scale or 1), codes))
        else:
            result = self._label_mesh(cloud)
        if not unit.is_metre and not converts and self.scale is None:
            result.notes.append(f"its unit is the {unit.name}, and the weights record none. {UNIT_ADVICE}")
        return dataclasses.replace(
            result, cloud=given, converted_from=unit.name if converts and not unit.is_metre else None
        )

    def _label_mesh(self, mesh: files.Cloud) -> Segmentation:
        samples = scene_points(mesh, self.grid_size / (self.scale or 1))
        result = self._label_points(samples, np.zeros(len(samples), np.uint8))
        rows = nearest_rows(samples.coord, mesh.coord)
        result.labels, result.confidence = gather(result.labels, rows, UNLABELLED), gather(result.confidence, rows)
        result.probabilities = None if result.probabilities is None else gather(result.probabilities, rows)
        result.features = None if result.features is None else gather(result.features, rows)
        return dataclasses.replace(result, status=None)

    def _label_points(self, cloud: files.Cloud, status: np.ndarray) -> Segmentation:
        """Where tiles overlap, a point takes the result of the surest, after each has been faded out towards its edge.

        So there is no line at which one tile takes over, and a point costs 12 bytes, whatever the classes.
        """
        is_measured = status == Status.MEASURED
        sample = np.flatnonzero(is_measured)[:: int(is_measured.sum()) // SAMPLE_POINTS + 1].copy()
        scales = feature_scales(cloud.take(sample), self.card.feature_scales)
        upright_sample(self.model, cloud.take(sample[:1]), self.up, scales)  # A missing feature is named at once.
        try:
            tiles, origin = self._tiles(cloud, is_measured, sample)
            labels = np.full(len(cloud), UNLABELLED, np.int32)
            confidence, best = np.zeros(len(cloud), np.float32), np.full(len(cloud), -1, np.float32)
            notes = self._doubts(self._placed(cloud, max(tiles, key=lambda tile: tile.cells).rows))
            for done, tile in enumerate(tiles):
                self.on_tile(done, len(tiles))
                points = upright_sample(self.model, cloud.take(tile.rows).in_metres(), self.up, scales)
                points["coord"] = points["coord"] * (self.scale or 1)
                with head_inputs(self.model, self.features) as seen:
                    logits, cells = self.tile_logits(points)
                of_cells = logits.softmax(1).cpu()
                if not done:
                    names = label_names(self.card, count := of_cells.shape[1])
                    keeps = keeps_probabilities(self.probabilities, len(cloud), count)
                    probabilities = np.zeros((len(cloud), count), np.float32) if keeps else None
                    check_size(len(cloud), seen[0].shape[1] if seen else 0)
                    features = np.zeros((len(cloud), seen[0].shape[1]), np.float32) if seen else None
                top, found = (each.numpy() for each in of_cells.max(1))
                merit = top[cells] * tile.trust(points["coord"] - origin)
                better = merit > best[tile.rows]
                rows, cells = tile.rows[better], cells[better]
                labels[rows], confidence[rows], best[rows] = (
                    np.array(list(names))[found[cells]],
                    top[cells],
                    merit[better],
                )
                if probabilities is not None:
                    probabilities[rows] = of_cells.numpy()[cells]
                if features is not None:
                    features[rows] = seen[0][cells]
        except InputError as error:
            raise InputError(f"{cloud.source or 'The scene'}: {error}") from error
        self.on_tile(len(tiles), len(tiles))
        if len(strays := np.flatnonzero(status == Status.STRAY)):
            labels[strays] = labels[sample[nearest_rows(self._placed(cloud, sample), self._placed(cloud, strays), 0.1)]]
        return Segmentation(
            cloud=cloud,
            notes=notes,
            unfamiliar=bool(notes),
            labels=labels,
            confidence=confidence,
            probabilities=probabilities,
            features=features,
            names=names,
            up=self.up or self.card.up or "z",
            status=status,
        )

    def _placed(self, cloud: files.Cloud, rows: np.ndarray) -> np.ndarray:
        """[n, 3] float64 in the model's unit, with z up."""
        coord = cloud.coord[rows] if cloud.unit is None else cloud.unit.to_metres(cloud.coord[rows])
        return rotate_up(coord, self.up or self.card.up, "z") * (self.scale or 1)

    def _tiles(self, cloud: files.Cloud, is_measured: np.ndarray, sample: np.ndarray) -> tuple[list[Tile], np.ndarray]:
        """Tiles of the cloud's rows, and their cuts' origin [3]. A large scan is cut in float32, to save memory."""
        is_large = (count := is_measured.sum()) > COUNTED_POINTS
        origin = np.median(self._placed(cloud, sample), axis=0) if is_large else np.zeros(3)
        coord, end = np.empty((3, count), np.float32 if is_large else np.float64).T, 0
        for chunk in chunks(len(cloud)):
            part = self._placed(cloud, chunk.start + np.flatnonzero(is_measured[chunk])) - origin
            coord[end : (end := end + len(part))] = part.clip(-1e30, 1e30)
        tiles, scraps = [], 0
        for tile in cut_into_tiles(coord, min(self.grid_size, self.model_grid), self.tile_points, margin=self.margin):
            tiles.append(tile)
            scraps += len(tile.rows) < SCRAP_POINTS
            if scraps > MOST_SCRAPS:
                raise InputError(f"its points lie far too far apart for cells of {self.grid_size:g}. {UNIT_ADVICE}.")
        del coord
        measured = np.flatnonzero(is_measured)
        for tile in tiles:
            tile.rows[:] = measured[tile.rows]
        return tiles, origin

    def tile_logits(self, points: batch.Sample) -> tuple[torch.Tensor, np.ndarray]:
        """The logits [n, classes] of the points that the grid keeps, and each point's row [N] among them."""
        if self._has_left_its_sensor(points["coord"]):
            points = {**points, "coord": points["coord"] - np.median(points["coord"], axis=0)}
        device = device_of(self.model)
        joined = prepare_batch([points], self.steps, device)
        rows = joined.pop("inverse", torch.arange(len(joined["coord"])))
        try:
            with _without_onednn():
                logits = finite(self.model(to_device(joined, device))["seg_logits"])
        except torch.cuda.OutOfMemoryError:
            raise InputError(f"a tile of {len(joined['coord']):,} points fills the GPU. Lower --tile-points.") from None
        return logits, rows.numpy()

    def _has_left_its_sensor(self, coord: np.ndarray) -> bool:
        """Models for LiDAR sweeps take coordinates as they are, which must then be near the origin."""
        return not self.is_centred and np.abs(np.median(coord, axis=0)).max() > SENSOR_RANGE

    def _doubts(self, coord: np.ndarray) -> list[str]:
        notes = []
        if self._has_left_its_sensor(coord):
            notes.append("the model expects a sensor at the origin, so this far-off scene was moved there")
        fine, coarse = (cell_leaders(coord, self.cell * step).sum() for step in (1, 4))
        if coarse > 0.9 * fine > SCRAP_POINTS:
            notes.append(f"the points are too sparse for the model's cells of {self.cell:g}. {UNIT_ADVICE}")
        elif fine < SCRAP_POINTS < len(coord) / 10:
            notes.append(f"the scene fills only {fine} of the model's cells of {self.cell:g}. {UNIT_ADVICE}")
        return notes
