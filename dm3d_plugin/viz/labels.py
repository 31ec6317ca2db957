"""The colours of predicted labels, and a picture of a labelled cloud."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ..data.files import Cloud, model_points
from ..data.samples import rotate_up
from .style import add_legend, class_colors, oblique_view, save_figure, scatter

MOST_DRAWN = 60_000
MOST_IN_LEGEND = 20


def label_colors(names: Mapping[int, str], labels: np.ndarray) -> np.ndarray:
    """[n, 3] uint8. A label has one colour in all results with the same `names`. One without a name is grey."""
    known = np.array(sorted(names))
    index = known.searchsorted(labels).clip(max=len(known) - 1)
    return class_colors(np.where(known[index] == labels, index, -1))


def draw_segmentation(
    cloud: Cloud, labels: np.ndarray, names: Mapping[int, str], up: str, path: Path, title: str
) -> Path:
    """The cloud, or a mesh's surface, at a slant and from above, and the fraction of the points with each label."""
    points = model_points(Cloud(cloud.coord, fields={"label": labels}, faces=cloud.faces))
    rows = np.random.default_rng(0).choice(len(points), min(len(points), MOST_DRAWN), replace=False)
    coord = rotate_up(points.coord[rows], up[-1], "y") * ((1, -1, -1) if up[0] == "-" else 1)
    coord -= coord.mean(axis=0)
    colors = label_colors(names, points.fields["label"][rows])

    figure = Figure(figsize=(11, 4.8))
    views = {"at a slant": oblique_view(coord), "from above": (coord[:, 0], -coord[:, 2], coord[:, 1])}
    for left, (name, view) in zip((0.01, 0.39), views.items(), strict=True):
        axes = figure.add_axes((left, 0.07, 0.37, 0.83))
        scatter(axes, view, colors, np.clip(30_000 / len(rows), 1.5, 20))
        axes.set_xlabel(f"{name} ({up} is up)")

    found, counts = np.unique(labels[np.isin(labels, list(names))], return_counts=True)
    shown = np.sort(np.argsort(counts)[-MOST_IN_LEGEND:])
    texts = [str(label) if names[label] == str(label) else f"{label} {names[label]}" for label in found[shown]]
    texts = [f"{text:.30}  {count / counts.sum():.1%}" for text, count in zip(texts, counts[shown], strict=True)]
    add_legend(figure, label_colors(names, found[shown]), texts, loc="center left", bbox_to_anchor=(0.77, 0.48))
    return save_figure(figure, path, title)
