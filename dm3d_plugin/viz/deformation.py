"""What the deformable scan does to one object, as a PNG with a row for each block."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from .style import oblique_view, save_figure

SCAN_COLORS = "plasma"
MAGNIFIED = 12  # tokens
WIDTH, ROW_HEIGHT, TITLE_HEIGHT = 16.0, 3.5, 0.25  # inches
PANEL, PITCH, LEFT, BOTTOM = 2.55, 3.15, 0.35, 0.45
LABELS = {
    "sigma_s": "σ_s {:.3g}",
    "sigma_t": "σ_t {:.3g}",
    "displacement": "mean |Δp| {:.2f}",
    "displacement_saturated": "Δp saturated {:.0%}",
    "shift": "mean |Δt| {:.2f}",
    "shift_saturated": "Δt saturated {:.0%}",
    "gain": "mean gain {:.2f}",
}


@dataclass
class BlockReport:
    """G tokens in scan order, with y up. What the block does not use is None."""

    centres: np.ndarray  # [G, 3] p
    path: np.ndarray  # [G, 3] where each slot reads after the reordering: `interaction` @ p
    displacement: np.ndarray | None  # [G, 3] Δp
    shift: np.ndarray | None  # [G] Δt
    reach: float  # the largest possible |Δt|
    interaction: np.ndarray | None  # [G, G]
    gain: np.ndarray | None  # [G]
    statistics: dict[str, float]

    @property
    def summary(self) -> str:
        parts = [text.format(self.statistics[name]) for name, text in LABELS.items() if name in self.statistics]
        return ", ".join(parts) or "no deformation"


@dataclass
class Report:
    title: str
    points: np.ndarray  # [n, 3] of the model's input, with y up
    blocks: list[BlockReport]


def draw_report(report: Report, path: Path) -> Path:
    height = (ROW_HEIGHT * len(report.blocks) + TITLE_HEIGHT) / 0.98  # the title hangs from 98% of the height
    figure = Figure(figsize=(WIDTH, height))
    # One scale for the arrows of all blocks, so that they can be compared.
    tips = [block.centres + block.displacement for block in report.blocks if block.displacement is not None]
    with_tips = np.concatenate([report.points, *tips])
    for index, block in enumerate(report.blocks):
        bottom = ROW_HEIGHT * (len(report.blocks) - 1 - index) + BOTTOM
        heading = f"Block {index + 1}: {block.summary}"
        figure.text(LEFT / WIDTH, (bottom + PANEL + 0.3) / height, heading, fontsize=11, weight="bold")
        scan, arrows, shift, matrix, gain = (
            figure.add_axes(((LEFT + PITCH * column) / WIDTH, bottom / height, PANEL / WIDTH, PANEL / height))
            for column in range(5)
        )
        _draw_scan(scan, block, report.points)
        _draw_arrows(arrows, block, report.points, with_tips)
        _draw_series(shift, "Δt, the shift along the scan", block.shift, 0, (-block.reach, block.reach))
        _draw_interaction(matrix, block.interaction)
        _draw_series(gain, "CASU's gain on the step", block.gain, 1, (1, 2))
    return save_figure(figure, path, report.title)


def _flat(coord: np.ndarray) -> np.ndarray:
    return np.stack(oblique_view(coord)[:2], 1)


def _begin(axes: Axes, title: str, values: np.ndarray | None) -> None:
    axes.set_title(title, fontsize=10)
    axes.tick_params(labelsize=8)
    if values is None:
        axes.set(xticks=[], yticks=[], frame_on=False)
        axes.text(0.5, 0.5, "not used in this model", ha="center", color="grey", transform=axes.transAxes)


def _draw_cloud(axes: Axes, points: np.ndarray, framed: np.ndarray) -> None:
    x, y = _flat(points).T
    axes.scatter(x, y, s=3, c="0.78", linewidths=0)
    low, high = _flat(framed).min(0), _flat(framed).max(0)
    (left, right), (bottom, top) = ((low + high) / 2)[:, None] + np.array([-0.52, 0.52]) * ((high - low).max() or 1)
    axes.set(xticks=[], yticks=[], frame_on=False, xlim=(left, right), ylim=(bottom, top))


def _draw_scan(axes: Axes, block: BlockReport, points: np.ndarray) -> None:
    _begin(axes, "Scan path, from blue to yellow", block.path)
    _draw_cloud(axes, points, points)
    path, places = _flat(block.path), np.arange(len(block.path))
    steps = list(np.stack([path[:-1], path[1:]], 1))
    axes.add_collection(LineCollection(steps, array=places[1:], cmap=SCAN_COLORS, linewidths=1.2))
    x, y = _flat(block.centres).T
    axes.scatter(x, y, s=9, c=places, cmap=SCAN_COLORS, linewidths=0, zorder=3)


def _draw_arrows(axes: Axes, block: BlockReport, points: np.ndarray, framed: np.ndarray) -> None:
    _begin(axes, "Δp, to scale", block.displacement)
    if block.displacement is not None:
        _draw_cloud(axes, points, framed)
        (x, y), (u, v), places = _flat(block.centres).T, _flat(block.displacement).T, np.arange(len(block.centres))
        axes.quiver(x, y, u, v, places, cmap=SCAN_COLORS, angles="xy", scale_units="xy", scale=1, width=0.004)


def _draw_series(axes: Axes, title: str, values: np.ndarray | None, rest: float, limits: tuple[float, float]) -> None:
    _begin(axes, title, values)
    if values is not None:
        places, margin = np.arange(1, len(values) + 1), 0.04 * (limits[1] - limits[0])
        axes.vlines(places, rest, values, colors="0.85", linewidths=0.8)
        axes.scatter(places, values, s=9, c=places, cmap=SCAN_COLORS, linewidths=0, zorder=3)
        axes.set_ylim(limits[0] - margin, limits[1] + margin)
        axes.set_xlabel("token", fontsize=9)


def _draw_interaction(axes: Axes, weights: np.ndarray | None) -> None:
    _begin(axes, "GDR's token interaction", weights)
    if weights is None:
        return
    count, lens = len(weights), axes.inset_axes((0.56, 0.56, 0.42, 0.42))
    for each in axes, lens:
        ends = 0.5, count + 0.5
        image = each.imshow(
            weights, "Blues", PowerNorm(0.5, 0, 1), interpolation="nearest", extent=(*ends, *ends[::-1])
        )
        each.plot(ends, ends, color="tab:red", linewidth=0.4)
    first, last = max(0, count - MAGNIFIED) // 2 + 0.5, min(2 * count, count + MAGNIFIED) // 2 + 0.5
    lens.set(xlim=(first, last), ylim=(last, first), xticks=[], yticks=[])
    axes.indicate_inset_zoom(lens, edgecolor="0.3")
    axes.set_xlabel("token that is read", fontsize=9)
    axes.set_ylabel("slot", fontsize=9, labelpad=0)
    bar = axes.inset_axes((0.08, 0.07, 0.035, 0.35))
    axes.figure.colorbar(image, bar, ticks=[0, 0.1, 0.5, 1]).ax.tick_params(labelsize=7)
