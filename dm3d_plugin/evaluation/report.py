"""Results as text, JSON and CSV."""

import csv
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..atomic import atomic_path
from ..text import format_table, printable
from .metrics import Results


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
