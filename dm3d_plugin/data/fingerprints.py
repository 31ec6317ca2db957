"""Recognises a training file again, under any name, and the part of a scan that overlaps one.

A fingerprint holds no name and no coordinate. Its signature is the same for a copy in any format, order, unit or
place. A scan's also has anchors: the smallest hashes of its points, which every scan with those points picks too.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .files import Cloud

SIGNATURE = 10  # numbers: the points' count, eight Fourier features of the shape, and the mean colour
TOLERANCE = 0.01  # Rounding moves a signature by far less, and drawing other points of the same surface by about 1.
ANCHORS, FEWEST_ANCHORS, STORED_ANCHORS = 512, 32, 200_000  # of a scan; and of all the scans in one card
QUANTUM = 1e-4  # Points count as the same at this precision.
FEWEST_SHARED, SHARED_FRACTION = 4, 1 / 3  # of the anchors in an area, for more than a coincidence
_FREQUENCIES = 4 * np.sin(np.arange(1, 25) ** 2).reshape(3, 8)

Box = list[list[float]]  # the lowest corner and the highest


@dataclass(frozen=True)
class Fingerprint:
    signature: np.ndarray  # [SIGNATURE] float32
    anchors: np.ndarray  # [k] uint64, ascending; empty for an object

    def encode(self, most_anchors: int = ANCHORS) -> str:
        parts = self.signature.astype("<f4"), self.anchors[:most_anchors].astype("<u8")
        return base64.b64encode(b"".join(part.tobytes() for part in parts)).decode()

    @staticmethod
    def decode(text: str) -> "Fingerprint":
        raw = base64.b64decode(text)
        return Fingerprint(np.frombuffer(raw, "<f4", SIGNATURE), np.frombuffer(raw[4 * SIGNATURE :], "<u8"))


def for_card(fingerprints: Sequence[Fingerprint]) -> list[str]:
    """The fingerprints as text. Of very many scans, each keeps fewer anchors."""
    most = max(FEWEST_ANCHORS, STORED_ANCHORS // max(1, len(fingerprints)))
    return list(dict.fromkeys(each.encode(most) for each in fingerprints))


def fingerprint_of(points: Cloud, is_scan: bool) -> tuple[Fingerprint, np.ndarray]:
    """Of finite points. The second result is the anchors' positions [k, 3]."""
    color = 0.0 if points.color is None else float(points.color.mean(0) @ (0.011, 0.017, 0.029))
    signature = np.array([len(points), *_shape_features(points.coord), color], np.float32)
    if not is_scan:
        return Fingerprint(signature, np.empty(0, np.uint64)), np.empty((0, 3))
    hashes = np.zeros(len(points), np.uint64)
    for along in points.coord.T:
        hashes += np.rint(along / QUANTUM).clip(-(2.0**62), 2.0**62).astype(np.int64).view(np.uint64)
        for factor in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:  # SplitMix64's
            hashes = (hashes ^ (hashes >> np.uint64(30))) * np.uint64(factor)
    rows = np.argpartition(hashes, min(ANCHORS, len(hashes)) - 1)[:ANCHORS]
    anchors, first = np.unique(hashes[rows], return_index=True)
    return Fingerprint(signature, anchors), points.coord[rows[first]]


def _shape_features(coord: np.ndarray) -> np.ndarray:
    coord = coord - np.median(coord, axis=0)
    radius = np.abs(coord).max(1)
    coord = coord[radius <= 10 * np.quantile(radius, 0.9)]  # A far stray would shrink all else to a point.
    coord -= coord.mean(0)
    coord /= np.sqrt(np.square(coord).sum(1).mean()) or 1
    sums = (np.cos((coord @ frequency).astype(np.float32) + 1).sum(dtype=np.float64) for frequency in _FREQUENCIES.T)
    return np.fromiter(sums, np.float64) / np.sqrt(len(coord))


class KnownFiles:
    """Fingerprints to look other files up in. With `by_color`, the same points in other colours are another file."""

    def __init__(self, fingerprints: Sequence[Fingerprint], by_color: bool) -> None:
        from scipy.spatial import KDTree

        self.fingerprints, self.by_color, self.width = fingerprints, by_color, SIGNATURE - (not by_color)
        self.tree = KDTree(np.reshape([each.signature for each in fingerprints], (-1, SIGNATURE))[:, : self.width])
        anchors = np.concatenate([np.empty(0, np.uint64), *(each.anchors for each in fingerprints)])
        order, sizes = anchors.argsort(), np.array([len(each.anchors) for each in fingerprints], np.int64)
        self.anchors, self.owners = anchors[order], np.arange(len(sizes)).repeat(sizes)[order]

    def copies(self, file: Fingerprint) -> list[int]:
        """The indices of the known files that hold the same cloud."""
        return list(self.tree.query_ball_point(file.signature[: self.width], TOLERANCE, p=np.inf))

    def knows(self, file: Fingerprint, positions: np.ndarray) -> bool:
        return bool(self.copies(file) or self.overlaps(file, positions))

    def overlaps(self, file: Fingerprint, positions: np.ndarray) -> dict[int, Box]:
        """For each known scan that shares points with `file`, a box that errs on the side of holding them all."""
        starts, ends = (self.anchors.searchsorted(file.anchors, side) for side in ("left", "right"))
        owners = [self.owners[start:end] for start, end in zip(starts, ends, strict=True) if end > start]
        boxes = {}
        for index in np.flatnonzero(np.bincount(np.concatenate([self.owners[:0], *owners])) >= FEWEST_SHARED).tolist():
            theirs = self.fingerprints[index].anchors
            shared = positions[np.isin(file.anchors, theirs)]
            low, high = shared.min(0), shared.max(0)
            inside = ((positions >= low) & (positions <= high)).all(1) & (file.anchors <= theirs[-1])
            if len(shared) >= SHARED_FRACTION * inside.sum():
                margin = (high - low) * 8 / len(shared)
                boxes[index] = [(low - margin).tolist(), (high + margin).tolist()]
        return boxes


def in_columns(coord: np.ndarray, boxes: Sequence[Box], up: str | None) -> np.ndarray:
    """[N] bool: the points in, above or below one of the boxes."""
    flat = [axis for axis, name in enumerate("xyz") if name != (up or "z")]
    inside = np.zeros(len(coord), bool)
    for low, high in np.reshape(boxes, (-1, 2, 3))[:, :, flat]:
        inside |= ((coord[:, flat] >= low) & (coord[:, flat] <= high)).all(1)
    return inside
