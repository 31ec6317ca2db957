"""A few-shot sweep: one training run for each fold, and the mean and spread of their last epochs."""

import statistics
from pathlib import Path

from ..config.load import Config, splits_of
from ..data.readers import open_reader
from ..data.readers.folds import Fold
from ..errors import InputError
from ..evaluation.metrics import Results
from ..evaluation.report import write_metrics
from .sweep import Sweep

DATASET = "DM3DModelNetFewShotDataset"


class Setting(Sweep):
    """The folds of one number of ways and shots, in <save_path>/<way>way_<shot>shot/fold<n>/."""

    def __init__(self, config: Config, way: int, shot: int, folds: int) -> None:
        if any(split["type"] != DATASET for split in splits_of(config)) or not config.get("evaluate"):
            raise InputError(f"A few-shot sweep needs a config that evaluates on {DATASET}, like modelnet40_fewshot.")
        self.way, self.shot = way, shot
        self.path = Path(config.save_path).expanduser() / f"{way}way_{shot}shot"
        super().__init__(self.path, [self._fold_config(config, fold) for fold in range(folds)], "fold")

    def _fold_config(self, sweep: Config, fold: int) -> Config:
        """Opening the fold now refuses a bad file before any training."""
        config = Config(sweep.to_dict())
        for split in splits_of(config):
            split.update(way=self.way, shot=self.shot, fold=fold)
        train, test = (open_reader(config.data[key]) for key in ("train", "val"))
        assert isinstance(train, Fold) and isinstance(test, Fold)
        if train.classes != test.classes:
            raise InputError(f"{train.files()[0]} trains on {train.classes}, but tests on {test.classes}.")
        self.description = f"ModelNet40, {self.way}-way {self.shot}-shot, {train.origin}"
        config.data.update(names=train.classes, num_classes=self.way, description=f"fold {fold} of {self.description}")
        config.model.get("head", config.model)["num_classes"] = self.way
        config.update(seed=sweep.seed + fold, save_path=str(self.path / f"fold{fold}"))
        return config

    def summarise(self) -> Results:
        """Write metrics.json, once every fold has finished."""
        folds = self.results()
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


def describe(summary: Results) -> str:
    spread = "" if summary["accuracy_std"] is None else f" ± {summary['accuracy_std']:.4f}"
    folds = len(summary["fold_accuracies"])
    return f"accuracy {summary['accuracy']:.4f}{spread} over {folds} fold{'s' * (folds > 1)} of {summary['data']}"
