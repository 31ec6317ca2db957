"""Turns each object to stand as the training shapes did, and says whether it is like them."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from ..data.batch import POINT_KEYS, Batch
from ..data.poses import NO_TURN, TURNS, name_of, search_rounds, source_of, summaries, turned, turns_to_try
from ..data.samples import rotate_up
from ..data.transforms import feature_keys
from ..models.probes import Probes


@dataclass
class Pose:
    """How the model saw an object."""

    turn: str = NO_TURN  # the file's axes that were the model's x, y and z
    up: str | None = None  # the file's axis that was taken to point up, such as "z" or "-y"
    unfamiliar: bool | None = None  # None if the weights cannot tell


class PoseFinder:
    """It gets batches that were rotated already from the axis `up`, if the user named one. That axis then stays up."""

    def __init__(self, model: Any, up: str | None, search: bool) -> None:
        self.model, self.card = model, (card := model.card)
        self.probes = Probes(model, card) if card.familiarity else None
        self.given, self.keys = rotate_up(np.eye(3, dtype=int), up, card.up).T, feature_keys(card.preprocessing)
        searches = search and card.pose_probe
        turns = turns_to_try(card.pose_probe["learnt"], up and card.up) if searches else [NO_TURN]
        self.rounds = search_rounds(turns, card.up)

    def __call__(self, batch: Batch) -> tuple[Batch, list[Pose]]:
        if self.probes is None:
            return batch, [self._pose(NO_TURN, None)] * len(batch["sizes"])
        summary = self.model.backbone(batch, summary=True).float().cpu()
        turns = [NO_TURN] * len(summary)
        if len(self.rounds) > 1:
            clouds = {key: batch[key].split(batch["sizes"]) for key in POINT_KEYS if key in batch}
            for index in range(len(summary)):
                cloud = {key: each[index] for key, each in clouds.items()}
                turns[index], summary[index] = self._search(self.probes, cloud, summary[index])
        poses = list(map(self._pose, turns, self.probes.is_unfamiliar(summary).tolist()))
        return turned(batch, turns, self.keys), poses

    def _search(self, probes: Probes, cloud: Batch, as_given: Tensor) -> tuple[str, Tensor]:
        """The best turn, and the summary after it."""
        views = (summaries(self.model.backbone, [cloud] * len(turns), turns, self.keys) for turns in self.rounds[1:])
        best, summary = probes.search(as_given, views)
        return list(chain(*self.rounds))[best], summary

    def _pose(self, turn: str, unfamiliar: bool | None) -> Pose:
        turn = name_of(TURNS[turn] @ self.given)
        return Pose(turn, self.card.up and source_of(turn, self.card.up), unfamiliar)
