"""Pictures of an evaluation and of a study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ..text import printable
from .style import add_legend, class_colors, oblique_view, save_figure, scatter

MOST_IN_LEGEND = 20
THUMBNAIL = 192  # pixels


@dataclass
class LabelledCloud:
    name: str
    coord: np.ndarray  # [n, 3], y up
    truth: np.ndarray  # [n] class indices
    predicted: np.ndarray  # [n]


def draw_labels(clouds: list[LabelledCloud], path: Path, title: str, names: Sequence[str] = ()) -> Path:
    """A column for each cloud: its true labels above its predicted ones.

    With the classes' `names` there is a legend. Without, each cloud's labels take the palette's first colours.
    """
    figure = Figure(figsize=(max(8, 2 * len(clouds)) + 2 * bool(names), 4.8), layout="constrained")
    grid = figure.subplots(2, len(clouds), squeeze=False)
    present = [np.union1d(cloud.truth, cloud.predicted) for cloud in clouds]
    for cloud, column, own in zip(clouds, grid.T, present, strict=True):
        for axes, labels in zip(column, (cloud.truth, cloud.predicted), strict=True):
            scatter(axes, oblique_view(cloud.coord), class_colors(labels if names else own.searchsorted(labels)), 5)
        column[0].set_title(printable(cloud.name), fontsize=10, parse_math=False)
        column[1].set_xlabel(f"{np.mean(cloud.truth == cloud.predicted):.1%} of points right", fontsize=9)
    grid[0, 0].set_ylabel("truth")
    grid[1, 0].set_ylabel("prediction")
    if names:
        shown = np.unique(np.concatenate(present))[:MOST_IN_LEGEND]
        add_legend(figure, class_colors(shown), [f"{names[index]:.24}" for index in shown], loc="outside right center")
    return save_figure(figure, path, title)


def thumbnails(cloud: LabelledCloud) -> np.ndarray:
    """[2 * THUMBNAIL, THUMBNAIL, 3] uint8: truth above prediction. A figure would take a hundred times as long."""
    right, high, towards = oblique_view(cloud.coord)
    order = np.argsort(towards)
    flat = np.stack([-high, right], 1)[order]
    flat -= (flat.min(0) + flat.max(0)) / 2
    rows, columns = (flat * (THUMBNAIL / 2 - 6) / (np.abs(flat).max() or 1) + THUMBNAIL / 2).astype(int).T
    images = np.full((2, THUMBNAIL, THUMBNAIL, 3), 255, np.uint8)
    down, across = np.indices((3, 3)).reshape(2, 9) - 1
    for image, labels in zip(images, (cloud.truth, cloud.predicted), strict=True):
        image[rows[:, None] + down, columns[:, None] + across] = class_colors(labels[order])[:, None]
    return np.concatenate(images)


def draw_confusion(confusion: list[list[int]], names: list[str], path: Path, title: str) -> Path:
    """Each row shows where the samples of one true class went."""
    counts, names = np.array(confusion), list(map(printable, names))
    side = min(max(7, 0.22 * len(names)), 30)
    figure = Figure(figsize=(side + 1.5, side), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(counts / counts.sum(1, keepdims=True).clip(1), cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(names)), names, rotation=90, fontsize=8, parse_math=False)
    axes.set_yticks(range(len(names)), names, fontsize=8, parse_math=False)
    axes.set(xlabel="predicted class", ylabel="true class")
    figure.colorbar(image, shrink=0.6, label="fraction of the true class")
    return save_figure(figure, path, title)


def draw_corruptions(
    curves: Mapping[str, Mapping[float, float]], clean: float, score_name: str, path: Path, title: str
) -> Path:
    """A panel for each corruption: the score at each strength, and a line at the `clean` score."""
    figure = Figure(figsize=(11, 5), layout="constrained")
    panels = figure.subplots(2, -(-len(curves) // 2), sharey=True)
    for axes, (name, curve) in zip(panels.flat, curves.items(), strict=False):
        axes.axhline(clean, color="grey", linestyle="--", linewidth=1)
        axes.plot(list(curve), list(curve.values()), "o-")
        axes.set(xlabel=name.replace("_", " "), xticks=list(curve))
        axes.grid(alpha=0.3)
    figure.supylabel(f"{score_name} (dashed: clean)", fontsize=10)
    return save_figure(figure, path, title)


def draw_study(rows: Sequence[Mapping[str, Any]], score: str, score_name: str, path: Path, title: str) -> Path:
    """Each recipe's `score` and its spread, against its training time and its size."""
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    costs = {"training_seconds": "training seconds (median)", "parameters": "parameters"}
    colors = class_colors(np.arange(len(rows)))
    for axes, (cost, label) in zip(figure.subplots(1, 2, sharey=True), costs.items(), strict=True):
        for row, color in zip(rows, colors, strict=True):
            axes.errorbar(row[cost], row[score], row[f"{score}_std"], fmt="o", color=color / 255, capsize=3)
        axes.set(xlabel=label, ylabel=score_name)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.label_outer()
        axes.grid(alpha=0.3)
    add_legend(figure, colors, [row["name"] for row in rows], loc="outside right center")
    return save_figure(figure, path, title)
