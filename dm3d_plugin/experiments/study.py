"""A study: several recipes, each trained with several seeds, and their last epochs side by side."""

import json
import re
import statistics
from pathlib import Path
from typing import Any

from ..atomic import atomic_path
from ..config.load import Config
from ..errors import InputError
from ..evaluation.metrics import METRICS
from ..evaluation.report import spell, write_csv
from ..tasks import task_of
from ..text import format_table
from .sweep import Sweep

Row = dict[str, Any]


class Study:
    """The runs of the recipe NAME lie in <path>/NAME/seed<n>/."""

    def __init__(self, path: Path, recipes: list[tuple[str, Config]], seeds: list[int]) -> None:
        self.path, self.seeds, self.names = path, seeds, [name for name, _ in recipes]
        if len({task_of(config) for _, config in recipes}) > 1 or not all(config.evaluate for _, config in recipes):
            raise InputError("The configs of a study must have the same task, and must evaluate.")
        self.scores = METRICS[task_of(recipes[0][1]).metric].scores
        folders = [re.sub(r"\W+", "_", name).strip("_").lower() for name in self.names]
        for name, folder in zip(self.names, folders, strict=True):
            if not folder or folders.count(folder) > 1:
                raise InputError(f"{name!r} needs a folder of its own: give each config and variant a distinct name.")
        self.sweeps = [self._sweep(path / folder, config) for folder, (_, config) in zip(folders, recipes, strict=True)]

    def _sweep(self, path: Path, recipe: Config) -> Sweep:
        runs = [
            Config(recipe.to_dict() | {"seed": seed, "save_path": str(path / f"seed{seed}")}) for seed in self.seeds
        ]
        return Sweep(path, runs, "seed")

    def report(self) -> str:
        """Write study.json, study.csv and study.png, once every run has finished, and return the table."""
        rows = [self._row(name, sweep) for name, sweep in zip(self.names, self.sweeps, strict=True)]
        with atomic_path(self.path / "study.json") as path:
            path.write_text(json.dumps({"seeds": self.seeds, "recipes": rows}, indent=2))
        columns = [key for key, value in rows[0].items() if not isinstance(value, list)]
        write_csv(self.path / "study.csv", [columns, *([row[key] for key in columns] for row in rows)])
        self._plot(rows)
        return self._table(rows)

    def _row(self, name: str, sweep: Sweep) -> Row:
        runs = sweep.results()
        row = {"name": name, "data": runs[0]["data"], "epoch": runs[0]["epoch"], "parameters": runs[0]["parameters"]}
        row["training_seconds"] = statistics.median(run["training_seconds"] for run in runs)
        for score in self.scores:
            values = [run[score] for run in runs]
            spread = statistics.stdev(values) if len(values) > 1 else None
            row |= {score: statistics.fmean(values), f"{score}_std": spread, f"{score}_by_seed": values}
        return row

    def _table(self, rows: list[Row]) -> str:
        """In Markdown."""

        def cell(row: Row, score: str) -> str:
            return f"{row[score]:.4f}" + ("" if row[f"{score}_std"] is None else f" ± {row[f'{score}_std']:.4f}")

        seeds = "seeds " + ", ".join(map(str, self.seeds))
        lines = [["recipe", *map(spell, self.scores), seeds, "parameters", "training"]]
        for row in rows:
            by_seed = " ".join(f"{value:.4f}" for value in row[f"{self.scores[0]}_by_seed"])
            cost = f"{row['parameters']:,}", f"{row['training_seconds']:.0f} s"
            lines.append([row["name"], *(cell(row, score) for score in self.scores), by_seed, *cost])
        return format_table(lines[0], lines[1:], markdown=True)

    def _plot(self, rows: list[Row]) -> None:
        from ..viz.scores import draw_study

        title = f"{rows[0]['data']}: the last epoch, mean ± standard deviation over {len(self.seeds)} seeds"
        draw_study(rows, self.scores[0], spell(self.scores[0]), self.path / "study.png", title)
