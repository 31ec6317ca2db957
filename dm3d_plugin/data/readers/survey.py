"""What a folder of labelled files holds, which must be known before a model can be built for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from ...errors import InputError
from .. import files
from ..memo import remembered
from ..samples import FEATURES, feature
from .folders import is_ignored
from .splits import Listing

MOST_LABELS = 2000  # that are noted of one file; more are no classes
SPACING_PROBES = 2000


@dataclass
class Survey:
    labels: list[Any]  # sorted: all numbers or all names
    features: list[str]  # that every file has
    spacing: float  # between neighbouring points, typically; 0 if it was not asked for


def survey(listing: Listing, label_field: str | int | None, ignore: Sequence[int | str], spacing: bool) -> Survey:
    """Each file is read once, and again only when it changes."""
    console = Console(stderr=True)
    paths = [listing.root / entry.name for entry in listing.entries]
    facts = {
        path: remembered(_examine, path, label_field, spacing)
        for path in track(
            paths, "Finding the classes", console=console, transient=True, disable=not console.is_terminal
        )
    }
    kinds = {type(label): path for path, each in facts.items() for label in each["labels"][:1]}
    if len(kinds) > 1:
        raise InputError(f"The labels of {kinds[str]} are names, but those of {kinds[int]} are numbers.")
    labels = {label for each in facts.values() for label in each["labels"] if not is_ignored(label, ignore)}
    return Survey(
        sorted(labels),
        [key for key in FEATURES if all(key in each["features"] for each in facts.values())],
        float(np.median([each["spacing"] for each in facts.values()])),
    )


def _examine(path: Path, label_field: str | int | None, spacing: bool) -> dict[str, Any]:
    cloud = files.read_cloud(path)
    try:
        labels = np.unique(cloud.labels(label_field)[cloud.finite])
    except InputError as error:
        advice = "Name the field with --options folder.label=NAME, or its column: folder.label=-1 is the last."
        raise InputError(f"{error}. {advice}") from error
    return {
        "labels": labels[:MOST_LABELS].tolist(),
        "features": [key for key in FEATURES if feature(cloud, key) is not None],
        "spacing": _spacing(cloud.coord[cloud.finite]) if spacing and cloud.faces is None else 0.0,
    }


def _spacing(coord: np.ndarray) -> float:
    """The median distance from a point to its nearest neighbour."""
    from scipy.spatial import KDTree

    if len(coord) < 2:
        return 0.0
    probes = coord[np.random.default_rng(0).integers(len(coord), size=SPACING_PROBES)]
    return float(np.median(KDTree(coord, balanced_tree=False).query(probes, k=2)[0][:, 1]))
