"""Carries results from the points that a model saw to all the others."""

import numpy as np
import torch

from ..data.files.measured import chunks


def nearest_rows(seen: np.ndarray, coord: np.ndarray, slack: float = 0.0) -> np.ndarray:
    """[N] for each of `coord` [N, 3], the row of the nearest of `seen` [n, 3]; -1 if it is not finite.

    `slack` accepts a point that is farther by this fraction, which is much faster for distant queries.
    """
    nearest, finite = np.full(len(coord), -1, np.int32), np.isfinite(coord).all(axis=1)
    if len(seen) == finite.sum() and np.array_equal(seen, coord if finite.all() else coord[finite]):
        nearest[finite] = np.arange(len(seen))
        return nearest
    from scipy.spatial import KDTree

    # A tree cannot split copies of one point, and some sensors write (0, 0, 0) for every miss.
    order = np.lexsort(seen.T)
    distinct = order[np.r_[True, np.diff(seen[order], axis=0).any(axis=1)]]
    tree = KDTree(seen[distinct], balanced_tree=False)
    for chunk in chunks(len(coord)):
        rows = chunk.start + np.flatnonzero(finite[chunk])
        found = tree.query(coord[rows].clip(-1e100, 1e100), eps=slack, workers=torch.get_num_threads())[1]
        nearest[rows] = distinct[found]
    return nearest


def gather(values: np.ndarray, rows: np.ndarray, missing: float = 0) -> np.ndarray:
    """`values[rows]`, with `missing` for the row -1."""
    return np.concatenate([values, np.full_like(values[:1], missing)])[rows]
