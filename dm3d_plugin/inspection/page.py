"""A report as one HTML page, which needs no other file and no network."""

import html
import json
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex

from ..atomic import atomic_path
from ..viz.deformation import SCAN_COLORS, BlockReport, Report
from ..viz.style import TILT, TURN

DECIMALS = 4


def write_page(report: Report, path: Path) -> Path:
    tokens = max(len(block.centres) for block in report.blocks)
    data = {
        "points": _listed(report.points),
        "blocks": [_block(block) for block in report.blocks],
        "colors": [to_hex(color) for color in colormaps[SCAN_COLORS](np.linspace(0, 1, tokens))],
        "view": {"turn": TURN, "tilt": TILT},
    }
    template, script = ((files(__package__) / name).read_text("utf-8") for name in ("page.html", "page.js"))
    # The user's text is in the title alone; the data holds only numbers and our own words.
    page = Template(template).substitute(
        title=html.escape(report.title), data=json.dumps(data, separators=(",", ":")), script=script
    )
    with atomic_path(path) as temporary:
        temporary.write_text(page, encoding="utf-8")
    return path


def _listed(values: np.ndarray | None) -> Any:
    return None if values is None else values.astype(np.float64).round(DECIMALS).tolist()


def _block(block: BlockReport) -> dict[str, Any]:
    reads = None  # for each slot, the [token, weight] pairs that do not round to zero
    if block.interaction is not None:
        reads = [[pair for pair in enumerate(row) if pair[1]] for row in _listed(block.interaction)]
    arrays = {name: _listed(getattr(block, name)) for name in ("centres", "path", "displacement", "shift", "gain")}
    return {**arrays, "reads": reads, "reach": block.reach, "summary": block.summary}
