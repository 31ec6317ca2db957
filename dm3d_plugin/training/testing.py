"""Scores saved weights, for both engines."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from ..config.load import Config
from ..data.augment import Augmentation
from ..data.dataset import evaluation_loader, rank_and_world
from ..data.transforms import feature_keys
from ..errors import InputError
from ..evaluation.corruptions import CORRUPTIONS, Corrupted
from ..evaluation.coverage import coverage_of, describe_coverage
from ..evaluation.evaluator import Evaluator
from ..evaluation.metrics import Results
from ..evaluation.report import format_scores, report_corruptions
from ..evaluation.voting import Voting
from ..models.weights import load_weights
from .run import describe_device, seed_everything

logger = logging.getLogger(__name__)


def per_rank(total: int | None) -> int:
    """A rank's part of an evaluation batch, whose size does not affect the results."""
    return max(1, (total or 1) // rank_and_world()[1])


def load_for_testing(model: nn.Module, config: Config) -> None:
    if config.weight is None:
        raise InputError("Name the weights to test, with --weights.")
    load_weights(model, config.weight)
    logger.info(f"Testing {config.weight} on {describe_device(next(model.parameters()).device)}")


def score(
    model: nn.Module, config: Config, build_dataset: Callable[[Mapping[str, Any]], Any], out: Path | None, engine: str
) -> Results:
    """Evaluate on the config's test split. The first rank reports, and writes to `out` if that is given."""
    evaluator = Evaluator(model, _test_loader(build_dataset(config.data.test), config), config.task, config.data)
    for line in describe_coverage(config.data.test, "Scoring"):
        logger.info(line)
    results = {**evaluator.evaluate(), "engine": engine, **coverage_of(config.data.test)}
    if config.get("test_votes"):
        results["voting"] = _score_by_voting(model, config, build_dataset)
    if config.get("test_corruptions"):
        results["corruptions"] = _score_corruptions(evaluator, config)
    if rank_and_world()[0] == 0:
        evaluator.report(results, out)
        if voting := results.get("voting"):
            scores = format_scores(voting, evaluator.scores)
            logger.info(f"With {voting['votes']} votes (seed {voting['seed']}): {scores}")
        if "corruptions" in results:
            report_corruptions(results, evaluator.scores[0], out)
    return results


def _score_corruptions(clean: Evaluator, config: Config) -> list[Results]:
    rows, feat_keys = [], feature_keys(config.data.test.get("transform"))
    for name, (_, strengths) in CORRUPTIONS.items():
        logger.info(f"Scoring the corruption {name}")
        for strength in strengths:
            loader = _test_loader(Corrupted(clean.loader.dataset, name, strength, config.seed or 0, feat_keys), config)
            results = Evaluator(clean.model, loader, config.task, config.data).evaluate()
            rows.append({"corruption": name, "strength": strength, **{key: results[key] for key in clean.scores}})
    return rows


def _test_loader(dataset: Any, config: Config) -> DataLoader:
    return evaluation_loader(dataset, per_rank(config.batch_size_test), (config.num_worker or 0) // rank_and_world()[1])


def _score_by_voting(model: nn.Module, config: Config, build_dataset: Callable[[Mapping[str, Any]], Any]) -> Results:
    """Each vote sees a test cloud as training would: after the training split's transforms, and `augment`."""
    if not config.augment:
        raise InputError("Voting draws its copies by the config's `augment` list, which is empty.")
    transform, seed = config.data.train.get("transform"), config.seed or 0
    seed_everything(seed)  # for any random transforms of Pointcept's
    voting = Voting(model, Augmentation(config.augment, feature_keys(transform)), config.test_votes, seed)
    loader = _test_loader(build_dataset({**config.data.test, "transform": transform}), config)
    evaluator = Evaluator(voting, loader, config.task, config.data)
    results = evaluator.evaluate()
    return {"votes": config.test_votes, "seed": seed, **{score: results[score] for score in evaluator.scores}}
