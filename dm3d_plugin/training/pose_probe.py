"""Fits the card's `pose_probe` and `familiarity` to a trained model for objects. models/probes.py reads them."""

import logging
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.augment import Augmentation
from ..data.poses import (
    NO_TURN,
    TURNS,
    constant_rotations,
    learnt_turns,
    search_rounds,
    seen_turns,
    summaries,
    turns_to_try,
)
from ..data.transforms import Configs, feature_keys
from ..models.backbone import ObjectBackbone
from ..models.card import ModelCard
from ..models.probes import Probes, class_logits, log_distance, upright_logits
from ..models.tasks import TaskModel

logger = logging.getLogger(__name__)

# The fit runs the backbone on a fifth as many clouds as training did, within these bounds.
FEWEST_CLOUDS, MOST_CLOUDS = 2_000, 60_000
FEWEST_SHAPES, MOST_CALIBRATING, MOST_REPEATS, WRONG_POSES = 10, 300, 8, 5
HIDDEN_CHANNELS, GROUPS_A_STEP, NOISE, COMPONENTS = 128, 128, 0.3, 32
FALSE_TURNS, FALSE_ALARMS, LEAST_MARGIN = 0.1, 0.05, 1.0  # The first two are fractions of upright, familiar shapes.
DOUBTED = 0.25  # the fraction of upright shapes whose other poses are tried. With fewer, wrong poses end the search.


@torch.no_grad()
def fit_probes(model: nn.Module, card: ModelCard, dataset: Any, held_out: Any, augment: Configs, seen: int) -> None:
    """The model is not changed. A run that has `seen` very few clouds has learnt no pose, and gets no probes.

    A fifth of the training shapes, and those that are `held_out`, set the thresholds.
    """
    is_suited = isinstance(model, TaskModel) and isinstance(model.backbone, ObjectBackbone) and card.is_for_objects
    if not is_suited or len(dataset) < FEWEST_SHAPES or seen < FEWEST_CLOUDS // 4:
        return
    logger.info("Fitting the probes for a shape's pose and familiarity")
    model.eval()
    budget, learnt = int(np.clip(seen // 5, FEWEST_CLOUDS, MOST_CLOUDS)), learnt_turns(augment)
    rounds = search_rounds(turns_to_try(learnt), card.up)
    tried, wrong = list(chain(*rounds)), _wrong_turns(augment)
    keys, random = feature_keys(card.preprocessing), np.random.default_rng(0)
    rotate = Augmentation(constant_rotations(augment), keys)

    def views(shapes: Sequence[tuple[Any, int]], turns: Sequence[Sequence[str]]) -> Tensor:
        """[shapes, turns, F]"""
        samples = (sample for data, index in shapes for sample in [data[index]] * len(turns[0]))
        found = summaries(model.get_submodule("backbone"), samples, np.ravel(turns).tolist(), keys, rotate)
        return found.unflatten(0, (len(shapes), -1))

    order = [(dataset, index) for index in random.permutation(len(dataset)).tolist()]
    count = min(len(order) // 5, MOST_CALIBRATING, budget // (6 * len(tried)))
    calibrating = order[:count] + [(held_out, index) for index in random.permutation(len(held_out))[:count].tolist()]
    others = min(WRONG_POSES, len(wrong))
    fitting = (order[count:] * MOST_REPEATS)[: (budget - len(calibrating) * len(tried)) // (1 + others)]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        groups = views(fitting, [[NO_TURN, *random.permutation(wrong)[:others]] for _ in fitting])
        poses = views(calibrating, [tried] * len(calibrating))
        logits = class_logits(model, card, groups[:, 0])
        card.familiarity = _stored(_fit_statistics(groups[:, 0], logits))
        card.pose_probe = {"learnt": learnt, **_stored(_fit_network(groups, logits))} if wrong else {}
    _calibrate(model, card, poses, list(map(len, rounds[1:])))


def _wrong_turns(augment: Configs) -> list[str]:
    """Those that the model never saw. A probe that is taught to reject the others too only memorises its shapes."""
    seen = seen_turns(augment)
    return [turn for turn in TURNS if turn not in seen]


def _fit_statistics(upright: Tensor, logits: Tensor) -> dict[str, Tensor]:
    """From summaries [n, F], each in the class that the model gives it."""
    classes, spread = logits.argmax(1), upright.std(0) + 1e-6
    members = F.one_hot(classes, logits.shape[1]).T.float()
    centres = (members @ upright + 1e-3 * upright.mean(0)) / (members.sum(1, keepdim=True) + 1e-3)
    variances, directions = torch.linalg.eigh(((upright - centres[classes]) / spread).T.cov())
    rank = max(1, min(COMPONENTS, len(upright) // 8, len(variances) // 2))
    rest = variances[:-rank].mean().clamp(min=1e-6)
    components = directions[:, -rank:].T * (1 - rest / variances[-rank:, None].clamp(min=rest)).sqrt()
    fitted = {"centres": centres, "scales": 1 / (spread * rest.sqrt()), "components": components}
    distances = log_distance(upright, classes, fitted | {"usual": torch.zeros(len(centres))})
    return fitted | {"usual": (members @ distances + 3 * distances.mean()) / (members.sum(1) + 3)}


@torch.enable_grad()
def _fit_network(groups: Tensor, logits: Tensor) -> dict[str, Tensor]:
    """From `groups` [n, poses, F], whose first pose is upright. The loss is on each pose, and on each group."""
    mean, spread = groups[:, 0].mean(0), groups[:, 0].std(0) + 1e-6
    groups, classes, steps = (groups - mean) / spread, logits.argmax(1), int(np.clip(len(groups) // 3, 200, 2000))
    shapes = {"hidden": (HIDDEN_CHANNELS, groups.shape[2] + 1), "output": (logits.shape[1], HIDDEN_CHANNELS + 1)}
    layers = {name: (torch.randn(shape) / (3 * shape[1]) ** 0.5).requires_grad_() for name, shape in shapes.items()}
    optimizer = torch.optim.Adam(layers.values(), weight_decay=1e-4)
    for step in range(steps):
        rows = torch.randint(len(groups), (GROUPS_A_STEP,))
        found = upright_logits(groups[rows] + NOISE * torch.randn(len(rows), *groups.shape[1:]), layers)
        labels = F.pad(classes[rows, None], (0, groups.shape[1] - 1), value=logits.shape[1])
        loss = F.cross_entropy(F.pad(found, (0, 1)).mT, labels) + F.cross_entropy(found.flatten(1), classes[rows])
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / steps)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    weight = layers["hidden"][:, :-1] / spread
    return layers | {"hidden": torch.cat([weight, (layers["hidden"][:, -1] - weight @ mean)[:, None]], 1)}


def _calibrate(model: nn.Module, card: ModelCard, poses: Tensor, round_sizes: list[int]) -> None:
    """From `poses` [n, poses, F] of shapes that the fit did not see: the upright pose, and then the search's rounds."""
    chosen = poses[:, 0]
    if card.pose_probe:
        scores = Probes(model, card).pose_scores(poses.flatten(0, 1)).view(poses.shape[:2])
        lead = (scores[:, 1:].amax(1) - scores[:, 0]).quantile(1 - FALSE_TURNS, interpolation="higher")
        sure = scores[:, 0].quantile(DOUBTED, interpolation="higher")
        card.pose_probe |= _stored({"margin": lead.clamp(min=LEAST_MARGIN), "sure": sure})
        search = Probes(model, card).search
        chosen = torch.stack([search(shape[0], shape[1:].split(round_sizes))[1] for shape in poses])
    signs = Probes(model, card).signs(chosen)
    weights = 1 / signs.std(0).clamp(min=0.1)
    limit = (signs @ weights).quantile(FALSE_ALARMS, interpolation="lower") - 1e-3
    card.familiarity |= _stored({"weights": weights, "limit": limit})


def _stored(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """As plain numbers with five digits."""
    rounded = np.vectorize(lambda number: float(f"{number:.5g}"))
    return {name: rounded(tensor.detach().numpy()).tolist() for name, tensor in tensors.items()}
