"""Scores saved weights, for both engines."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ..data.dataset import evaluation_loader, rank_and_world
from ..errors import InputError
from ..evaluation.evaluator import Evaluator
from ..evaluation.metrics import Results
from ..models.weights import load_weights
from .config import Config
from .run import describe_device

logger = logging.getLogger(__name__)


def per_rank(total: int | None) -> int:
    """A rank's share of an evaluation batch, whose size does not affect the results."""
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
    rank, world = rank_and_world()
    dataset = build_dataset(config.data.test)
    loader = evaluation_loader(dataset, per_rank(config.batch_size_test), (config.num_worker or 0) // world)
    evaluator = Evaluator(model, loader, config.task, config.data)
    results = {**evaluator.evaluate(), "engine": engine}
    if rank == 0:
        evaluator.report(results, out)
    return results
