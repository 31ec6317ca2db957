"""Pictures of results. They need no display."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from ..atomic import atomic_path

TURN, TILT = np.radians(35), np.radians(20)


@dataclass
class LabelledCloud:
    name: str
    coord: np.ndarray  # [n, 3], y up
    truth: np.ndarray  # [n]
    predicted: np.ndarray  # [n]


def draw_labels(clouds: list[LabelledCloud], path: Path, title: str) -> Path:
    """A column for each cloud: its true labels above its predicted ones."""
    figure = Figure(figsize=(max(8, 2 * len(clouds)), 4.8), layout="constrained")
    grid = figure.subplots(2, len(clouds), squeeze=False)
    for cloud, column in zip(clouds, grid.T, strict=True):
        right, up, towards = oblique_view(cloud.coord)
        order = np.argsort(towards)
        present = np.union1d(cloud.truth, cloud.predicted)
        palette = colormaps["tab10" if len(present) <= 10 else "tab20"]
        for axes, labels in zip(column, (cloud.truth, cloud.predicted), strict=True):
            colours = palette(np.searchsorted(present, labels[order]) % palette.N)
            axes.scatter(right[order], up[order], s=5, c=colours, linewidths=0)
            axes.set(xticks=[], yticks=[], frame_on=False)
            axes.set_aspect("equal", adjustable="datalim")
        column[0].set_title(cloud.name, fontsize=10, parse_math=False)
        column[1].set_xlabel(f"{np.mean(cloud.truth == cloud.predicted):.1%} of points right", fontsize=9)
    grid[0, 0].set_ylabel("truth")
    grid[1, 0].set_ylabel("prediction")
    return save_figure(figure, path, title)


def draw_confusion(confusion: list[list[int]], names: list[str], path: Path, title: str) -> Path:
    """Each row shows where the samples of one true class went."""
    counts = np.array(confusion)
    side = min(max(7, 0.22 * len(names)), 30)
    figure = Figure(figsize=(side + 1.5, side), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(counts / counts.sum(1, keepdims=True).clip(1), cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(names)), names, rotation=90, fontsize=8, parse_math=False)
    axes.set_yticks(range(len(names)), names, fontsize=8, parse_math=False)
    axes.set(xlabel="predicted class", ylabel="true class")
    figure.colorbar(image, shrink=0.6, label="share of the true class")
    return save_figure(figure, path, title)


def oblique_view(coord: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Screen coordinates and nearness, seen from a little above and to one side."""
    x, y, z = coord.T
    right, front = x * np.cos(TURN) - z * np.sin(TURN), x * np.sin(TURN) + z * np.cos(TURN)
    return right, y * np.cos(TILT) - front * np.sin(TILT), y * np.sin(TILT) + front * np.cos(TILT)


def save_figure(figure: Figure, path: Path, title: str) -> Path:
    figure.suptitle(title, fontsize=11, parse_math=False)
    with atomic_path(path) as temporary:
        figure.savefig(temporary, format="png", dpi=110)
    return path
