"""The 24 ways in which an axis-aligned object can stand."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice, permutations, product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .augment import apply_steps, rotated
from .batch import Batch, collate, to_device
from .transforms import Configs

CLOUDS_AT_ONCE = {"cpu": 12, "cuda": 48}
ROTATIONS = ("DM3DRotate", "DM3DRandomOrientation")
USUAL_UP_AXES = ("z", "y")  # of users' files, the likelier first


def name_of(matrix: np.ndarray) -> str:
    """The old axes that become x, y and z, as in "x,z,-y"."""
    return ",".join("-" * int(row.sum() < 0) + "xyz"[np.abs(row).argmax()] for row in matrix)


_SIGNED = (np.diag(signs)[list(rows)] for rows in permutations(range(3)) for signs in product((1, -1), repeat=3))
# The rotations of a cube, from the smallest to the largest.
TURNS = {name_of(each): each for each in sorted(_SIGNED, key=lambda each: -each.trace()) if np.linalg.det(each) > 0}
NO_TURN = "x,y,z"


def source_of(turn: str, axis: str) -> str:
    """The old axis that the turn makes `axis`, such as "z" or "-y"."""
    return turn.split(",")["xyz".index(axis)]


def turns_about(axis: str) -> list[str]:
    return [name for name in TURNS if source_of(name, axis) == axis]


def constant_rotations(augment: Configs) -> Configs:
    """The steps of `augment` that turn every cloud. If only some are turned, a model still prefers one pose."""
    return [step for step in augment if step["type"] in ROTATIONS and step.get("probability", 1) == 1]


def learnt_turns(augment: Configs) -> list[str]:
    """The turns that a model does not mind, because its config's `augment` list applies them as often as none."""
    return seen_turns(constant_rotations(augment))


def seen_turns(augment: Configs) -> list[str]:
    """The turns that a config's `augment` list applies to any of the clouds."""
    seen = {NO_TURN}
    for step in augment:
        if step["type"] not in ROTATIONS or not step.get("probability", 1):
            continue
        if step["type"] == "DM3DRandomOrientation":
            return list(TURNS)
        if abs(step.get("degrees", 180)) >= 180 and 90 % (step.get("step") or 90) == 0:
            own = [TURNS[name] for axis in step.get("axis", "y") for name in turns_about(axis)]
            seen = {name_of(later @ TURNS[name]) for later in own for name in seen}
    return [name for name in TURNS if name in seen]


def turns_to_try(learnt: Collection[str], up: str | None = None) -> list[str]:
    """A few turns, of which one brings any pose to a learnt one. With `up`, that axis stays. The first is no turn."""
    allowed = turns_about(up) if up else list(TURNS)
    fixes = {turn: {pose for pose in allowed if name_of(TURNS[turn] @ TURNS[pose]) in learnt} for turn in allowed}
    chosen, left = [], set(allowed)
    while left:
        chosen.append(max(allowed, key=lambda turn: len(fixes[turn] & left)))
        left -= fixes[chosen[-1]]
    return chosen


def search_rounds(turns: Sequence[str], up: str | None) -> list[list[str]]:
    """`turns_to_try` in groups: no turn, then those that make each usual axis the model's `up`, then the rest."""
    usual = [[turn for turn in turns[1:] if up and source_of(turn, up) == axis] for axis in USUAL_UP_AXES]
    rest = [turn for turn in turns[1:] if not any(turn in each for each in usual)]
    return [each for each in ([NO_TURN], *usual, rest) if each]


def turned(batch: Batch, turns: Sequence[str], feat_keys: Sequence[str]) -> Batch:
    """Each cloud of a batch from `to_device` after its own one of `TURNS`, without rounding."""
    matrices = batch["coord"].new_tensor(np.array([TURNS[turn] for turn in turns]))
    return apply_steps([partial(rotated, matrices=matrices)], batch, feat_keys)


def summaries(
    backbone: nn.Module,
    samples: Iterable[Mapping[str, Any]],  # from DM3DCollect
    turns: Sequence[str],  # one for each sample
    feat_keys: Sequence[str],
    before: Callable[[Batch], Batch] = dict,  # applied before the turns
) -> Tensor:
    """[samples, F] on the CPU: an object backbone's summary of each sample after its turn."""
    device, samples, found = next(backbone.parameters()).device, iter(samples), []
    size = CLOUDS_AT_ONCE.get(device.type, CLOUDS_AT_ONCE["cpu"])
    for start in range(0, len(turns), size):
        batch = before(to_device(collate(list(islice(samples, size))), device))
        found.append(backbone(turned(batch, turns[start : start + size], feat_keys), summary=True).float().cpu())
    return torch.cat(found)
