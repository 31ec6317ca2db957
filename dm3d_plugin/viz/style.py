"""The projection, the palette and the file that all pictures share."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ..atomic import atomic_path
from ..text import printable

TURN, TILT = np.radians(35), np.radians(20)
GREY = (128, 128, 128)
_MAPS = [colormaps[name](np.arange(20))[:, :3] for name in ("tab20", "tab20b", "tab20c")]
PALETTE = np.rint(255 * np.concatenate([_MAPS[0][::2], _MAPS[0][1::2], *_MAPS[1:]])).astype(np.uint8)

View = tuple[np.ndarray, np.ndarray, np.ndarray]  # [n] each: to the right, upwards, and towards the viewer


def class_colors(classes: np.ndarray) -> np.ndarray:
    """[n, 3] uint8 for class indices [n]. Negative ones, which mark points without a label, are grey."""
    return np.where(classes[:, None] < 0, np.array(GREY, np.uint8), PALETTE[classes % len(PALETTE)])


def oblique_view(coord: np.ndarray) -> View:
    """`coord` [n, 3], with y up, seen from a little above and to one side."""
    x, y, z = coord.T
    right, front = x * np.cos(TURN) - z * np.sin(TURN), x * np.sin(TURN) + z * np.cos(TURN)
    return right, y * np.cos(TILT) - front * np.sin(TILT), y * np.sin(TILT) + front * np.cos(TILT)


def scatter(axes: Axes, view: View, colors: np.ndarray, size: float) -> None:
    """Draw the nearer points over the farther. `colors` is [n, 3] uint8."""
    right, up, towards = view
    order = np.argsort(towards)
    axes.scatter(right[order], up[order], s=size, c=colors[order] / 255, linewidths=0)
    axes.set(xticks=[], yticks=[], frame_on=False)
    axes.set_aspect("equal", adjustable="datalim")


def add_legend(figure: Figure, colors: np.ndarray, texts: list[str], **placing: Any) -> None:
    patches = [Patch(color=tuple(color / 255)) for color in colors]
    legend = figure.legend(patches, list(map(printable, texts)), frameon=False, fontsize=9, **placing)
    for text in legend.get_texts():
        text.set_parse_math(False)


def save_figure(figure: Figure, path: Path, title: str) -> Path:
    figure.suptitle(printable(title), fontsize=11, parse_math=False)
    with atomic_path(path) as temporary, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(temporary, format="png", dpi=110)
    return path
