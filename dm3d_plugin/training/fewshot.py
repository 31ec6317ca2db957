"""A few-shot sweep: one training run for each fold, and the mean and spread of their last epochs."""

import json
import statistics
from pathlib import Path

from ..atomic import atomic_path
from ..data.builder import build_from
from ..data.readers import READERS, reader_config
from ..data.readers.fewshot import Fold
from ..errors import InputError
from ..evaluation.metrics import Results
from ..evaluation.report import write_metrics
from .checkpoint import recipe_of
from .config import Config, splits_of
from .folder import RunFolder

DATASET = "DM3DModelNetFewShotDataset"


class Setting:
    """The folds of one number of ways and shots, in <save_path>/<way>way_<shot>shot/fold<n>/."""

    def __init__(self, config: Config, way: int, shot: int, folds: int) -> None:
        if any(split["type"] != DATASET for split in splits_of(config)) or not config.get("evaluate"):
            raise InputError(f"A few-shot sweep needs a config that evaluates on {DATASET}, like modelnet40_fewshot.")
        if config.weight is not None and not Path(config.weight).is_file():
            raise InputError(f"There is no weights file at {config.weight}.")
        self.way, self.shot = way, shot
        self.path = Path(config.save_path).expanduser() / f"{way}way_{shot}shot"
        self.configs = [self._fold_config(config, fold) for fold in range(folds)]

    def _fold_config(self, sweep: Config, fold: int) -> Config:
        """Opening the fold now refuses a bad file before any training."""
        config = Config(sweep.to_dict())
        for split in splits_of(config):
            split.update(way=self.way, shot=self.shot, fold=fold)
        train, test = (build_from(READERS, reader_config(config.data[key]), "data set") for key in ("train", "val"))
        assert isinstance(train, Fold) and isinstance(test, Fold)
        if train.classes != test.classes:
            raise InputError(f"{train.files()[0]} trains on {train.classes}, but tests on {test.classes}.")
        self.description = f"ModelNet40, {self.way}-way {self.shot}-shot, {train.origin}"
        config.data.update(names=train.classes, num_classes=self.way, description=f"fold {fold} of {self.description}")
        config.model.get("head", config.model)["num_classes"] = self.way
        config.update(seed=sweep.seed + fold, save_path=str(self.path / f"fold{fold}"))
        return config

    def check_earlier_folds(self) -> None:
        """Folds that were trained in another way must not enter the mean."""
        if any(self.path.glob("fold*/metrics.json")):
            then, now = json.loads((self.path / "recipe.json").read_text()), self._recipe()
            if changed := [key for key in {**then, **now} if then.get(key) != now.get(key)]:
                raise InputError(
                    f"{self.path} holds folds that were trained with {changed[0]}={then.get(changed[0], 'unset')} "
                    f"(now {now.get(changed[0], 'unset')}). Repeat their options, name another --out, "
                    "or replace them with --overwrite."
                )

    def _recipe(self) -> dict[str, str]:
        return {**recipe_of(self.configs[0]), "weight": json.dumps(self.configs[0].weight)}

    def clear(self) -> None:
        """Delete an earlier sweep's results, and nothing else."""
        if (start := self.configs[0].weight) and self.path.resolve() in Path(start).resolve().parents:
            raise InputError(f"--overwrite would delete {start}, the weights to start from. Name another --out.")
        for path in (self.path, *self.path.glob("fold[0-9]*")):
            RunFolder(path).clear()

    def prepare(self) -> list[Config]:
        """The configs of the unfinished folds. One that was interrupted continues from its checkpoint."""
        with atomic_path(self.path / "recipe.json") as path:
            path.write_text(json.dumps(self._recipe(), indent=2))
        pending = [config for config in self.configs if config.overwrite or _finished(config) is None]
        for config in pending:
            folder = RunFolder(config.save_path)
            started = folder.last_checkpoint.is_file() and not config.overwrite
            config.update(resume=started, overwrite=not started)
            folder.check_for_training(config)
            folder.last_checkpoint.parent.mkdir(parents=True, exist_ok=True)
        return pending

    def summarise(self) -> Results:
        """Write metrics.json, once every fold has finished."""
        folds = [results for config in self.configs if (results := _finished(config))]
        accuracies = [results["accuracy"] for results in folds]
        summary = {
            "accuracy": statistics.fmean(accuracies),
            "accuracy_std": statistics.stdev(accuracies) if len(folds) > 1 else None,
            "mean_class_accuracy": statistics.fmean(results["mean_class_accuracy"] for results in folds),
            "fold_accuracies": accuracies,
            "fold_classes": [config.data.names for config in self.configs],
            "way": self.way,
            "shot": self.shot,
            "epoch": self.configs[0].epoch,
            "data": self.description,
        }
        write_metrics(summary, self.path)
        return summary


def _finished(config: Config) -> Results | None:
    path = Path(config.save_path) / "metrics.json"
    results = json.loads(path.read_text()) if path.is_file() else {}
    return results if results.get("epoch") == config.epoch else None


def describe(summary: Results) -> str:
    spread = "" if summary["accuracy_std"] is None else f" ± {summary['accuracy_std']:.4f}"
    folds = len(summary["fold_accuracies"])
    return f"accuracy {summary['accuracy']:.4f}{spread} over {folds} fold{'s' * (folds > 1)} of {summary['data']}"
