"""A benchmark's results as tables and as JSON, with the machine that gave them."""

import json
import os
import platform
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timezone
from decimal import Decimal
from importlib import metadata
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from .. import __version__, ops
from ..atomic import atomic_path
from .counting import KINDS
from .measuring import Record

PACKAGES = ("torch", "triton", "numpy", "spconv", "torch-scatter", "flash-attn", "mamba-ssm")
MIB = 2**20
Columns = dict[str, Callable[[Record], object]]


def describe_machine(device: torch.device) -> Record:
    installed = {(each.name or "").lower().replace("_", "-"): each.version for each in metadata.distributions()}
    return {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "processor": _processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "system": platform.platform(),
        "backend": ops.describe_backend(device),
        "versions": {"dm3d-plugin": __version__, "python": platform.python_version(), "cuda": torch.version.cuda}
        | {name: version for name, version in sorted(installed.items()) if name.startswith(PACKAGES)},
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return names[0].partition(":")[2].strip() if names else platform.processor() or platform.machine()


def title(machine: Record) -> str:
    threads = f", {machine['threads']} thread(s)" if machine["device"] == machine["processor"] else ""
    return f"{machine['device']}{threads}, torch {machine['versions']['torch']}, {machine['date'][:10]}"


def write_json(path: Path, report: Record) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")


def name_of(record: Record) -> str:
    """What a record measured, in a few words."""
    if "operator" in record:
        return f"{record['operator']} {record['shape']}, {record['backend']}"
    size = " × ".join(f"{record[key]:,}" for key in ("batch_size", "points") if key in record)
    return f"{record['subject']}, {record['mode']}, {size} points" if size else record["subject"]


def progress_line(record: Record) -> str:
    timed = [key for key in record if key.endswith("_ms")]
    outcome = record.get("error") or ", ".join(f"{_number(record[key]['median'])} ms" for key in timed) or "counted"
    return f"{name_of(record)}: {outcome}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{Decimal(f'{value:.3g}'):f}"


def _spread(times: Record | None, scale: float = 1) -> str:
    if times is None:
        return ""
    median, low, high = (_number(scale * times[key]) for key in ("median", "p10", "p90"))
    return f"{median} ({low}–{high})"


def _mark(record: Record) -> str:
    return record["subject"] + (" *" if record["notes"] else "")


def _billions(kind: str) -> Callable[[Record], str]:
    return lambda record: _number(record["macs"][kind] / 1e9) if record["macs"][kind] else "–"


SIZE: Columns = {
    "model": _mark,
    "points": lambda record: f"{record['points']:,}",
    "parameters": lambda record: f"{record['parameters']:,}",
    **{kind: _billions(kind) for kind in KINDS},
}
SPEED: Columns = {
    "model": _mark,
    "batch × points": lambda record: f"{record['batch_size']} × {record['points']:,}",
    "run as": lambda record: ", ".join([record["dtype"], *(way for way in ("compiled", "graph") if record[way])]),
    "ms (10%–90%)": lambda record: _spread(record["time_ms"]),
    "clouds/s": lambda record: _number(record["clouds_per_s"]),
    "peak MiB": lambda record: _number(record["peak_bytes"] / MIB),
    "warm-up s": lambda record: f"{record['warm_up_s']:.1f}",
}
OPERATORS: Columns = {
    "operator": lambda record: record["operator"],
    "shape": lambda record: record["shape"],
    "back end": lambda record: record["backend"],
    "forward µs (10%–90%)": lambda record: _spread(record["forward_ms"], 1000),
    "with backward µs": lambda record: _spread(record.get("forward_backward_ms"), 1000),
    "µs a row": lambda record: _number(1000 * whole_pass(record)["median"] / record["rows"]),
    "peak MiB": lambda record: _number(record["peak_bytes"] / MIB),
    "timed by": lambda record: "replay" if whole_pass(record)["replayed"] else "calls",
}
TABLES: dict[str | None, tuple[str, Columns]] = {
    "size": ("Size, and billions of multiply-accumulates (GMACs) for one cloud", SIZE),
    "inference": ("Inference", SPEED),
    "training": ("Training step", SPEED),
    None: ("Operators", OPERATORS),
}


def whole_pass(record: Record) -> Record:
    """An operator's times, with its backward pass if it has one."""
    return record.get("forward_backward_ms") or record["forward_ms"]


def print_report(machine: Record, records: Sequence[Record]) -> None:
    console = Console(markup=False, emoji=False, highlight=False, width=200)  # No figure is cut short to fit.
    console.print(f"\n{title(machine)}")
    for mode, (heading, columns) in TABLES.items():
        if rows := [record for record in records if record.get("mode") == mode and "error" not in record]:
            console.print(f"\n{heading}")
            console.print(_table(columns, rows))
    for line in _footnotes(records):
        console.print(line, soft_wrap=True)


def _table(columns: Columns, records: Iterable[Record]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for place, name in enumerate(columns):
        table.add_column(name, justify="right" if place else "left")
    for record in records:
        table.add_row(*(str(cell(record)) for cell in columns.values()))
    return table


def _footnotes(records: Sequence[Record]) -> Iterable[str]:
    yield ""
    if any("macs" in record for record in records):
        yield "GMACs leave out pointwise work, and what a peer does inside compiled packages other than spconv."
    yield from dict.fromkeys(f"* {each['subject']}: {note}" for each in records for note in each.get("notes", ()))
    failures: dict[str, list[str]] = {}
    for record in (record for record in records if "error" in record):
        failures.setdefault(record["error"], []).append(name_of(record))
    for reason, names in failures.items():
        yield f"Could not run {'; '.join(names)}: {reason}"
