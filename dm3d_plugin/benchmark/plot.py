"""A benchmark's results as a picture."""

from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..atomic import atomic_path
from .measuring import Record
from .report import MIB, whole_pass

QUANTITIES: dict[str, Callable[[Record], float]] = {
    "median time (ms)": lambda record: record["time_ms"]["median"],
    "peak memory (MiB)": lambda record: record["peak_bytes"] / MIB,
}


def draw(records: Sequence[Record], path: Path, title: str) -> bool:
    """Whether there was a timing to draw. The path's suffix gives the format."""
    timed = [record for record in records if "peak_bytes" in record]
    if not timed:
        return False
    figure = _operators(timed) if "operator" in timed[0] else _networks(timed)
    figure.suptitle(title, fontsize=11, parse_math=False)
    with atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=110)
    return True


def _networks(records: Sequence[Record]) -> Figure:
    """Lines over the point counts, or else over the batch sizes; bars if each model ran at one size."""
    modes = list(dict.fromkeys(record["mode"] for record in records))
    subjects = list(dict.fromkeys(record["subject"] for record in records))
    varied = [key for key in ("points", "batch_size") if len({(r["subject"], r[key]) for r in records}) > len(subjects)]
    figure = Figure(figsize=(11, 3.6 * len(modes) + 0.8), layout="constrained")
    for mode, row in zip(modes, figure.subplots(len(modes), 2, squeeze=False), strict=True):
        own = [record for record in records if record["mode"] == mode]
        for axes, (quantity, read) in zip(row, QUANTITIES.items(), strict=True):
            axes.set_title(f"{mode.capitalize()}: {quantity}", fontsize=10)
            if varied:
                _lines(axes, own, read, varied[0], subjects)
            else:
                labels = [f"{_plain(r['subject'])}\n{r['batch_size']} × {r['points']:,}" for r in own]
                bars = axes.bar(labels, list(map(read, own)), color=[f"C{subjects.index(r['subject'])}" for r in own])
                axes.bar_label(bars, fmt="%.4g")
    notes = dict.fromkeys(_plain(f"{record['subject']}: {note}") for record in records for note in record["notes"])
    figure.supxlabel("\n".join(notes), fontsize=8)
    return figure


def _lines(axes: Axes, records: list[Record], read: Callable[[Record], float], along: str, subjects: list[str]) -> None:
    fixed, unit = ("batch_size", "a batch") if along == "points" else ("points", "points")
    values = sorted({record[fixed] for record in records})
    for subject, value in dict.fromkeys((record["subject"], record[fixed]) for record in records):
        line = sorted((r[along], read(r)) for r in records if (r["subject"], r[fixed]) == (subject, value))
        style = {"color": f"C{subjects.index(subject)}", "marker": "osD^v"[values.index(value) % 5]}
        axes.loglog(*zip(*line, strict=True), label=f"{_plain(subject)}, {value:,} {unit}", **style)
    if max(map(read, records)) < 20 * min(map(read, records)):
        axes.set_yscale("linear")
        axes.set_ylim(0, 1.1 * max(map(read, records)))
    axes.yaxis.set_major_formatter("{x:,g}")
    ticks = sorted({record[along] for record in records})
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_xlabel("points in a cloud" if along == "points" else "clouds in a batch")
    axes.grid(alpha=0.3, which="both")
    axes.legend(fontsize=8)


def _operators(records: Sequence[Record]) -> Figure:
    names = [f"{record['operator']} {record['shape']}" for record in records]
    figure = Figure(figsize=(9, 0.3 * len(set(names)) + 1.5), layout="constrained")
    axes = figure.subplots()
    for backend in dict.fromkeys(record["backend"] for record in records):
        own = [
            (1000 * whole_pass(r)["median"], n) for r, n in zip(records, names, strict=True) if r["backend"] == backend
        ]
        axes.semilogx(*zip(*own, strict=True), "o", label=backend)
    axes.invert_yaxis()
    axes.set_xlabel("median time, with the backward pass where there is one (µs)")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def _plain(text: str) -> str:
    """Matplotlib reads what stands between dollar signs as mathematics."""
    return text.replace("$", r"\$")
