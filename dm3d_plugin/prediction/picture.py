"""The colours of labels, and a picture of a labelled cloud."""

import warnings
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ..data.files import UNLABELLED, Cloud, model_points
from ..data.samples import turned
from ..evaluation.pictures import oblique_view, save_figure
from .results import Segmentation

MOST_DRAWN = 60_000
MOST_IN_LEGEND = 20
GREY = (128, 128, 128)


def label_colors(result: Segmentation, labels: np.ndarray) -> np.ndarray:
    """[n, 3] uint8. A label has the same colour in all of a model's results."""
    maps = [colormaps[name](np.arange(20))[:, :3] for name in ("tab20", "tab20b", "tab20c")]
    palette = np.rint(255 * np.concatenate([maps[0][::2], maps[0][1::2], *maps[1:]]))
    known = np.array([UNLABELLED, *sorted(result.names)])
    colors = np.concatenate([[GREY], palette[np.arange(len(result.names)) % len(palette)]]).astype(np.uint8)
    return colors[np.searchsorted(known, labels)]


def draw_segmentation(result: Segmentation, path: Path, title: str) -> Path:
    """The cloud, or a mesh's surface, at a slant and from above, and the share of each label."""
    points = model_points(Cloud(result.cloud.coord, fields={"label": result.labels}, faces=result.cloud.faces))
    rows = np.random.default_rng(0).choice(len(points), min(len(points), MOST_DRAWN), replace=False)
    coord = turned(points.coord[rows], result.up, "y")
    coord -= coord.mean(axis=0)
    colors = label_colors(result, points.fields["label"][rows]) / 255

    figure = Figure(figsize=(11, 4.8))
    views = {"at a slant": oblique_view(coord), "from above": (coord[:, 0], -coord[:, 2], coord[:, 1])}
    for left, (name, (right, up, towards)) in zip((0.01, 0.39), views.items(), strict=True):
        axes, order = figure.add_axes((left, 0.07, 0.37, 0.83)), np.argsort(towards)
        size = np.clip(30_000 / len(rows), 1.5, 20)
        axes.scatter(right[order], up[order], s=size, c=colors[order], linewidths=0)
        axes.set(xticks=[], yticks=[], frame_on=False, xlabel=f"{name} ({result.up} is up)")
        axes.set_aspect("equal", adjustable="datalim")
    _add_legend(figure, result)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return save_figure(figure, path, f"{title}: {result.category}" if result.category else title)


def _add_legend(figure: Figure, result: Segmentation) -> None:
    counts = result.counts()
    total, shown = sum(counts.values()), sorted(sorted(counts, key=counts.__getitem__)[-MOST_IN_LEGEND:])
    patches = [Patch(color=tuple(color / 255)) for color in label_colors(result, np.array(shown))]
    texts = [f"{result.describe(label):.30}  {counts[label] / total:.1%}" for label in shown]
    legend = figure.legend(patches, texts, loc="center left", bbox_to_anchor=(0.77, 0.48), frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)
