"""Carries labels from the points that a model saw to all the others."""

import numpy as np
import torch

from ..data.files import UNLABELLED

QUERIES_AT_ONCE = 1 << 20


def spread_labels(labels: np.ndarray, seen: np.ndarray, coord: np.ndarray) -> np.ndarray:
    """For each of `coord` [N, 3], the label [n] of the nearest of `seen` [n, 3]; `UNLABELLED` if it is not finite."""
    spread, finite = np.full(len(coord), UNLABELLED, np.int32), np.isfinite(coord).all(axis=1)
    if len(seen) == finite.sum() and np.array_equal(seen, coord if finite.all() else coord[finite]):
        spread[finite] = labels
        return spread
    from scipy.spatial import KDTree

    # A tree cannot split copies of one point, and some sensors write (0, 0, 0) for every miss.
    order = np.lexsort(seen.T)
    distinct = order[np.r_[True, np.diff(seen[order], axis=0).any(axis=1)]]
    tree, labels = KDTree(seen[distinct], balanced_tree=False), labels[distinct]
    for start in range(0, len(coord), QUERIES_AT_ONCE):
        rows = start + np.flatnonzero(finite[start : start + QUERIES_AT_ONCE])
        spread[rows] = labels[tree.query(coord[rows], workers=torch.get_num_threads())[1]]
    return spread
