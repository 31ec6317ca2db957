"""A study: several recipes, each trained with several seeds, and their last epochs side by side."""

import json
import re
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..atomic import atomic_path
from ..config.load import Config
from ..errors import InputError
from ..evaluation.metrics import METRICS
from ..evaluation.report import spell, write_csv
from ..tasks import task_of
from ..text import escape_markdown, format_latex, format_table
from .sweep import Sweep

Row = dict[str, Any]
DIFFERENCE = ("difference", "difference_low", "difference_high")
COSTS = {"macs": ("MMACs", 1e6), "latency_ms": ("latency, ms", 1), "peak_bytes": ("memory, MiB", 2**20)}


def difference(scores: list[float], baseline: list[float]) -> Row:
    """The difference of the means, and Welch's 95% interval for it. One seed gives no interval."""
    from scipy.stats import t

    mean, count = statistics.fmean(scores) - statistics.fmean(baseline), len(scores)
    if count < 2:
        return dict(zip(DIFFERENCE, (mean, None, None), strict=True))
    first, second = (statistics.variance(each) / count for each in (scores, baseline))
    reach = 0.0
    if first + second:
        freedom = (count - 1) * (first + second) ** 2 / (first**2 + second**2)
        reach = float(t.ppf(0.975, freedom)) * (first + second) ** 0.5
    return dict(zip(DIFFERENCE, (mean, mean - reach, mean + reach), strict=True))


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

    def report(self, costs_of: Callable[[Config], Row]) -> str:
        """Write the study's files, once every run has finished, and return its table. `costs_of` measures a recipe."""
        rows = [self._row(name, sweep) for name, sweep in zip(self.names, self.sweeps, strict=True)]
        by_seed = f"{self.scores[0]}_by_seed"
        for row, sweep in zip(rows, self.sweeps, strict=True):
            row |= dict.fromkeys(DIFFERENCE) if row is rows[0] else difference(row[by_seed], rows[0][by_seed])
            row |= dict.fromkeys(COSTS) | costs_of(sweep.configs[0])
        with atomic_path(self.path / "study.json") as path:
            path.write_text(json.dumps({"seeds": self.seeds, "recipes": rows}, indent=2))
        columns = [key for key, value in rows[0].items() if not isinstance(value, list)]
        write_csv(self.path / "study.csv", [columns, *([row.get(key) for key in columns] for row in rows)])
        self._plot(rows)
        header, *lines = self._table(rows)
        notes = " ".join(self._notes(rows))
        markdown = f"{format_table(header, lines, markdown=True)}\n\n{escape_markdown(notes)}\n"
        for suffix, text in ("md", markdown), ("tex", format_latex(header, lines, notes)):
            with atomic_path(self.path / f"study.{suffix}") as path:
                path.write_text(text, encoding="utf-8")
        return markdown

    def _row(self, name: str, sweep: Sweep) -> Row:
        runs = sweep.results()
        row = {"name": name, "data": runs[0]["data"], "epoch": runs[0]["epoch"], "parameters": runs[0]["parameters"]}
        row["training_seconds"] = statistics.median(run["training_seconds"] for run in runs)
        for score in self.scores:
            values = [run[score] for run in runs]
            spread = statistics.stdev(values) if len(values) > 1 else None
            row |= {score: statistics.fmean(values), f"{score}_std": spread, f"{score}_by_seed": values}
        return row

    def _table(self, rows: list[Row]) -> list[list[str]]:
        """The header, and a line for each recipe."""

        def cell(row: Row, score: str) -> str:
            return f"{row[score]:.4f}" + ("" if row[f"{score}_std"] is None else f" ± {row[f'{score}_std']:.4f}")

        seeds, costs = "seeds " + ", ".join(map(str, self.seeds)), [title for title, _ in COSTS.values()]
        lines = [["recipe", *map(spell, self.scores), "difference", seeds, "parameters", *costs, "training"]]
        for row in rows:
            mean, low, high = (row[key] for key in DIFFERENCE)
            change = ("" if mean is None else f"{mean:+.4f}") + ("" if low is None else f" [{low:+.4f}, {high:+.4f}]")
            by_seed = " ".join(f"{value:.4f}" for value in row[f"{self.scores[0]}_by_seed"])
            costs = ["-" if row[key] is None else f"{row[key] / unit:,.1f}" for key, (_, unit) in COSTS.items()]
            scores, seconds = (cell(row, score) for score in self.scores), f"{row['training_seconds']:.0f} s"
            lines.append([row["name"], *scores, change, by_seed, f"{row['parameters']:,}", *costs, seconds])
        return lines

    def _notes(self, rows: list[Row]) -> Iterator[str]:
        yield f"The difference is in {spell(self.scores[0])}, from the first row, with its 95% confidence interval."
        if measured := [row for row in rows if "measured_on" in row]:
            sizes = " or ".join(dict.fromkeys(f"{row['measured_points']:,}" for row in measured))
            yield f"Costs are for inference on one cloud of {sizes} points, on {measured[0]['measured_on']}."
        yield from (f"{row['name']} could not be measured: {row['error']}" for row in rows if "error" in row)

    def _plot(self, rows: list[Row]) -> None:
        from ..viz.scores import draw_study

        title = f"{rows[0]['data']}: the last epoch, mean ± standard deviation over {len(self.seeds)} seeds"
        draw_study(rows, self.scores[0], spell(self.scores[0]), self.path / "study.png", title)
