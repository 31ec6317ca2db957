"""The 24 ways in which an axis-aligned object can stand."""

from collections.abc import Collection
from itertools import permutations, product

import numpy as np

from .batch import Sample
from .transforms import Configs


def name_of(matrix: np.ndarray) -> str:
    """The old axes that become x, y and z, as in "x,z,-y"."""
    return ",".join("-" * int(row.sum() < 0) + "xyz"[np.abs(row).argmax()] for row in matrix)


_SIGNED = (np.diag(signs)[list(rows)] for rows in permutations(range(3)) for signs in product((1, -1), repeat=3))
# The rotations of a cube, from the smallest to the largest.
TURNS = {name_of(each): each for each in sorted(_SIGNED, key=lambda each: -each.trace()) if np.linalg.det(each) > 0}
NO_TURN = "x,y,z"


def turns_about(axis: str) -> list[str]:
    return [name for name in TURNS if name.split(",")["xyz".index(axis)] == axis]


def learnt_turns(augment: Configs) -> list[str]:
    """The turns that a config's `augment` list applies, and that its model therefore does not mind."""
    learnt = {NO_TURN}
    for step in augment:
        if step["type"] == "DM3DRandomOrientation":
            return list(TURNS)
        if step["type"] == "DM3DRotate" and abs(step.get("degrees", 180)) >= 180 and 90 % (step.get("step") or 90) == 0:
            own = [TURNS[name] for axis in step.get("axis", "y") for name in turns_about(axis)]
            learnt = {name_of(later @ TURNS[name]) for later in own for name in learnt}
    return [name for name in TURNS if name in learnt]


def turns_to_try(learnt: Collection[str], up: str | None = None) -> list[str]:
    """A few turns, of which one brings any pose to a learnt one. With `up`, that axis stays. The first is no turn."""
    allowed = turns_about(up) if up else list(TURNS)
    mends = {turn: {pose for pose in allowed if name_of(TURNS[turn] @ TURNS[pose]) in learnt} for turn in allowed}
    chosen, left = [], set(allowed)
    while left:
        chosen.append(max(allowed, key=lambda turn: len(mends[turn] & left)))
        left -= mends[chosen[-1]]
    return chosen


def turned(sample: Sample, turn: str) -> Sample:
    """The points and normals after one of `TURNS`, without rounding."""
    matrix = TURNS[turn].T
    return {key: each @ matrix.astype(each.dtype) if key in ("coord", "normal") else each for key, each in sample.items()}
