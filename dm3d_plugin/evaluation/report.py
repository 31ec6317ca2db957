"""Results as text, JSON and CSV."""

import csv
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from ..atomic import atomic_path
from ..text import format_table, printable
from .metrics import Results

logger = logging.getLogger(__name__)


def format_scores(results: Results, scores: Iterable[str]) -> str:
    return ", ".join(f"{spell(score)} {results[score]:.4f}" for score in scores)


def format_classes(rows: list[dict[str, Any]]) -> str:
    """The `per_class` rows as a plain table."""
    return format_table([spell(key) for key in rows[0]], [[_cell(value) for value in row.values()] for row in rows])


def write_metrics(results: Results, folder: Path) -> Path:
    """metrics.json, with one line for each top-level key."""
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
    with atomic_path(folder / "metrics.json") as path:
        path.write_text(f"{{\n{lines}\n}}\n")
    return folder / "metrics.json"


def write_tables(results: Results, folder: Path) -> list[Path]:
    """per_class.csv and confusion.csv, where the results have them."""
    written = []
    if rows := results.get("per_class"):
        written.append(write_csv(folder / "per_class.csv", [list(rows[0]), *(list(row.values()) for row in rows)]))
        if confusion := results.get("confusion_matrix"):
            names = [row["name"] for row in rows]
            body = ([name, *counts] for name, counts in zip(names, confusion, strict=True))
            written.append(write_csv(folder / "confusion.csv", [["true \\ predicted", *names], *body]))
    return written


def report_corruptions(results: Results, score: str, folder: Path | None) -> None:
    """Log `score` under each corruption and, given a folder, write corruptions.csv and corruptions.png."""
    rows = results["corruptions"]
    curves: dict[str, dict[float, float]] = defaultdict(dict)
    for row in rows:
        curves[row["corruption"]][row["strength"]] = row[score]
    lines = [["none", "", "", "", _cell(results[score]), ""]]
    for name, curve in curves.items():
        cells, mean = [f"{value:.4f} at {strength:g}" for strength, value in curve.items()], fmean(curve.values())
        lines.append([name, *(*cells, "", "")[:3], _cell(mean), f"{mean - results[score]:+.4f}"])
    table = format_table(["corruption", "weak", "medium", "strong", "mean", "change"], lines)
    logger.info(f"The {spell(score)} under corruptions:\n{table}")
    if folder is not None:
        from ..viz.scores import draw_corruptions

        written = write_csv(folder / "corruptions.csv", [list(rows[0]), *(list(row.values()) for row in rows)])
        drawn = draw_corruptions(curves, results[score], spell(score), folder / "corruptions.png", results["data"])
        logger.info(f"Wrote {written}, {drawn}")


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> Path:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    with atomic_path(path) as temporary, open(temporary, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([_as_text(cell) for cell in row] for row in rows)
    return path


def _as_text(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    return "'" * cell.startswith(("=", "+", "-", "@", "\t", "\r")) + printable(cell)


def spell(key: str) -> str:
    return key.replace("_", " ").replace("miou", "mIoU")


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)
