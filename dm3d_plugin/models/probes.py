"""Tells from an object backbone's summary of a shape whether it is upright, and whether it is like the training data.

The numbers are in the card, where training/pose_probe.py puts them.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .card import ModelCard

CONFIDENCE_WEIGHT = 4.0  # of the likeliest class's log probability, in a pose's score


def class_logits(model: nn.Module, card: ModelCard, summary: Tensor) -> Tensor:
    """[B, K] on the CPU: of the classes, or of the categories, or else of one class for all shapes."""
    if card.kind.labels_clouds:
        head = model.get_submodule("head")
        return head(summary.to(next(head.parameters()).device)).float().cpu()
    probe = torch.tensor(card.category_probe) if card.category_probe else torch.zeros(1, summary.shape[1] + 1)
    return F.linear(summary, probe[:, :-1], probe[:, -1])


def upright_logits(summary: Tensor, probe: Mapping[str, Tensor]) -> Tensor:
    """[..., K] the log odds of an upright shape of each class, against a shape in a wrong pose."""
    hidden = F.gelu(F.linear(summary, probe["hidden"][:, :-1], probe["hidden"][:, -1]))
    return F.linear(hidden, probe["output"][:, :-1], probe["output"][:, -1])


def log_distance(summary: Tensor, classes: Tensor, statistics: Mapping[str, Tensor]) -> Tensor:
    """[B] the log of the squared Mahalanobis distance to the class's centre, less its usual value in that class.

    The covariance is a multiple of the identity plus a few components, which keeps the card small.
    """
    offset = (summary - statistics["centres"][classes]) * statistics["scales"]
    squared = offset.square().sum(1) - (offset @ statistics["components"].T).square().sum(1)
    return squared.clamp(min=1e-6).log() - statistics["usual"][classes]


class Probes:
    """Its methods take summaries [B, F] on the CPU."""

    def __init__(self, model: nn.Module, card: ModelCard) -> None:
        self.model, self.card = model, card
        self.pose, self.statistics = _tensors(card.pose_probe), _tensors(card.familiarity)

    def pose_scores(self, summary: Tensor) -> Tensor:
        """[B] of one shape's poses, the upright one should score highest."""
        return self._pose_scores(summary, class_logits(self.model, self.card, summary))

    def _pose_scores(self, summary: Tensor, logits: Tensor) -> Tensor:
        confidence = logits.log_softmax(1).amax(1)
        return CONFIDENCE_WEIGHT * confidence + (upright_logits(summary, self.pose).logsumexp(1) if self.pose else 0)

    def signs(self, summary: Tensor) -> Tensor:
        """[B, 3] measures that are high for a familiar shape."""
        highest, classes = (logits := class_logits(self.model, self.card, summary)).max(1)
        nearness = -log_distance(summary, classes, self.statistics)
        return torch.stack([self._pose_scores(summary, logits), nearness, highest], 1)

    def is_unfamiliar(self, summary: Tensor) -> Tensor:
        weights = self.statistics["weights"]  # A stored card may weigh only the first signs.
        return self.signs(summary)[:, : len(weights)] @ weights < self.statistics["limit"]

    def search(self, as_given: Tensor, rounds: Iterable[Tensor]) -> tuple[int, Tensor]:
        """The number and summary [F] of one shape's best pose. The pose as given is number 0, and has a head start.

        `rounds` has the other poses' summaries. It is read only until the best pose so far is a sure one.
        """
        score, rounds = self.pose_scores(as_given[None])[0], iter(rounds)
        best, to_beat, seen = (0, as_given), score + self.pose["margin"], 1
        while score < self.pose["sure"] and (views := next(rounds, None)) is not None:
            highest, index = self.pose_scores(views).max(0)
            if highest > to_beat:
                best, score, to_beat = (seen + int(index), views[index]), highest, highest
            seen += len(views)
        return best


def _tensors(stored: Mapping[str, Any]) -> dict[str, Tensor]:
    return {key: torch.tensor(value) for key, value in stored.items() if key != "learnt"}
