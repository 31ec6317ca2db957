"""Repeats of one recipe, over folds or seeds, of which the finished ones are kept."""

import json
from pathlib import Path

from ..atomic import atomic_path
from ..config.format_1 import data_root_of
from ..config.load import Config
from ..data.file_cache import content_digest
from ..errors import InputError
from ..evaluation.metrics import Results
from ..training.checkpoint import DATA, WEIGHTS, describe_changes, recipe_of
from ..training.folder import RunFolder


class Sweep:
    """Each of `configs` has its `save_path` in `path`, named `repeat` and a number."""

    def __init__(self, path: Path, configs: list[Config], repeat: str) -> None:
        self.path, self.configs, self.repeat = path, configs, repeat
        self.weight = configs[0].weight
        if self.weight is not None and not Path(self.weight).is_file():
            raise InputError(f"There is no weights file at {self.weight}.")

    def check_earlier_runs(self) -> None:
        """Runs that were trained in another way must not enter the mean."""
        if any(self.path.glob(f"{self.repeat}*/metrics.json")):
            then = json.loads((self.path / "recipe.json").read_text())
            if changes := describe_changes(then, self._recipe()) or self._changed_folder(then):
                raise InputError(
                    f"{self.path} holds {self.repeat}s that were trained with {changes}. Repeat their options, "
                    "name another --out, or replace them with --overwrite."
                )

    def _changed_folder(self, then: dict[str, str]) -> str:
        """A sweep of format 1 has no digest of its data, so its runs must name the same folder."""
        now = self.configs[0].data.train.get("data_root")
        roots = {data_root_of(run.parent) for run in self.path.glob(f"{self.repeat}*/metrics.json")} - {None}
        return "other data" if DATA not in then and now and roots - {Path(now).expanduser().resolve()} else ""

    def _recipe(self) -> dict[str, str]:
        recipe = {**recipe_of(self.configs[0]), "weight": json.dumps(self.weight)}
        if self.weight is not None:
            recipe[WEIGHTS] = content_digest([Path(self.weight)])
        return {key: value for key, value in recipe.items() if key != self.repeat}

    def clear(self) -> None:
        """Delete an earlier sweep's results, and nothing else."""
        if self.weight and self.path.resolve() in Path(self.weight).resolve().parents:
            raise InputError(f"--overwrite would delete {self.weight}, the weights to start from. Name another --out.")
        for path in (self.path, *self.path.glob(f"{self.repeat}[0-9]*")):
            RunFolder(path).clear()

    def prepare(self) -> list[Config]:
        """The configs of the unfinished runs. One that was interrupted continues from its checkpoint."""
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

    def results(self) -> list[Results]:
        """The metrics.json of each finished run."""
        return [results for config in self.configs if (results := _finished(config))]


def _finished(config: Config) -> Results | None:
    path = Path(config.save_path) / "metrics.json"
    results = json.loads(path.read_text()) if path.is_file() else {}
    return results if results.get("epoch") == config.epoch else None
