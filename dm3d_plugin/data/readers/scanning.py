"""Reads each of a user's files once, for the plain facts that a config is built from."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from .. import files
from ..file_cache import cached_facts
from ..files.cloud import LABEL_NAMES
from ..files.las import LAS_SUFFIXES
from ..files.measured import NOISE_CODES
from ..fingerprints import Fingerprint, fingerprint_of
from ..labels import Label, is_usual_field, read_labels
from ..samples import FEATURES, feature, raw_strength, typical_maximum
from ..scene_recipe import suitable_grid_size

MOST_LABELS = 2000  # that are noted of one field; more are no classes


@dataclass(frozen=True)
class FileFacts:
    path: Path
    labels: dict[str, list[Label] | str]  # for each field that may hold them: those that occur, or why it does not
    predicted: list[str]  # those of the fields that `dm3d predict` wrote
    fields: list[str]  # all of the file's
    features: list[str]  # those of FEATURES that it has
    is_colorful: bool
    top_strength: float | None  # the typical maximum of its intensities
    grid_size: float | None  # that suits it, for a scan
    encoded: str  # its fingerprint
    encoded_positions: str

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint.decode(self.encoded)

    @property
    def anchor_positions(self) -> np.ndarray:
        """[k, 3] of the fingerprint's anchors."""
        return np.frombuffer(base64.b64decode(self.encoded_positions), np.float64).reshape(-1, 3)

    @property
    def is_las(self) -> bool:
        return self.path.suffix.lower() in LAS_SUFFIXES

    @property
    def zero_is_unlabelled(self) -> bool:
        """As in the label files of SemanticKITTI and Semantic3D."""
        return files.source_files(self.path)[-1].suffix in (".label", ".labels")


def scan_files(paths: Sequence[Path], label_field: str | int | None, scenes: bool) -> list[FileFacts]:
    """A file is read again only when it changes. `label_field` may be None, for those with a label's usual name."""
    found = cached_facts(_facts_of, paths, None if is_usual_field(label_field) else label_field, scenes)
    return [FileFacts(path, **facts) for path, facts in zip(paths, found, strict=True)]


def _facts_of(path: Path, label_field: str | int | None, is_scene: bool) -> dict[str, Any]:
    cloud = files.read_cloud(path)
    is_scan = is_scene and cloud.faces is None
    points = files.measured_points(cloud, None, NOISE_CODES) if is_scan else cloud.take(cloud.finite)
    surface = points if cloud.faces is None else files.model_points(cloud)
    labels: dict[str, list[Label] | str] = {}
    predicted = []
    for field in LABEL_NAMES if label_field is None else [label_field]:
        try:
            own_name = cloud.label_field(field)
        except InputError:
            continue
        predicted += [str(field)] * (own_name in cloud.predicted)
        try:
            labels[str(field)] = [x for x in read_labels(points, field)[0] if x != files.UNLABELLED][:MOST_LABELS]
        except InputError as error:
            labels[str(field)] = str(error)
    strength = raw_strength(points)
    fingerprint, positions = fingerprint_of(points, is_scan)
    return {
        "labels": labels,
        "predicted": predicted,
        "fields": list(cloud.fields),
        "features": [key for key in FEATURES if feature(surface, key) is not None],
        "is_colorful": points.color is not None and bool((points.color != points.color[0]).any()),
        "top_strength": None if strength is None else typical_maximum(strength),
        "grid_size": float(suitable_grid_size(surface.coord)) if is_scene else None,
        "encoded": fingerprint.encode(),
        "encoded_positions": base64.b64encode(positions.astype(np.float64).tobytes()).decode(),
    }
