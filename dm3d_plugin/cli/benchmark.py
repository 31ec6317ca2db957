"""Measure the size, speed and memory of models side by side, or of the operators.

A subject is a config (a file, a shipped one, or one of Pointcept's such as scannet/semseg-pt-v3m1-0-base), dgcnn,
ptv3, spunet, or a registered backbone such as DM3D-v1m1. Inputs are synthetic and weights random.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from .arguments import add_device, device_from, user_path

if TYPE_CHECKING:
    import torch

MODES = ("size", "inference", "training")
PICTURES = (".png", ".svg", ".pdf")
ONLY_FOR_MODELS = ("subjects", "points", "batch_size", "only", "input", "options")
MOST_POINTS = 20_000_000  # in a batch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help="what to compare (default: modelnet40)")
    add_device(parser)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each timing, after its warm-up (default: 1)")
    parser.add_argument("--json", type=user_path, metavar="FILE", help="write the results here as they come")
    parser.add_argument("--plot", type=user_path, metavar="FILE", help="a .png, .svg or .pdf (default: beside --json)")
    models = parser.add_argument_group("models")
    points = "in each cloud (default: the config's DM3DResample count, or 1024; for rooms 100000, or 10000 on a CPU)"
    clouds = f"clouds in a batch, of at most {MOST_POINTS:,} points in all (default: the config's; for rooms 1)"
    models.add_argument("--points", type=_count, nargs="+", default=[], metavar="N", help=points)
    models.add_argument("--batch-size", "--batch", type=_count, nargs="+", default=[], metavar="N", help=clouds)
    models.add_argument("--only", nargs="+", choices=MODES, help="measure only these")
    models.add_argument("--input", choices=("objects", "rooms"), help="default: what each config is made for")
    models.add_argument(
        "--options",
        nargs="+",
        action="extend",
        default=[],
        metavar="[WHO:]KEY=VALUE",
        help="settings to override, for all subjects or for one by name or place: compile=False 2:clip_grad=1",
    )
    operators = parser.add_argument_group("operators")
    operators.add_argument("--ops", nargs="*", metavar="NAME", help="time these operators, or all, in place of models")
    operators.add_argument("--backends", nargs="+", choices=("triton", "torch", "mamba-ssm", "loop"), default=[])


def _count(text: str) -> int:
    digits = text.replace("_", "")
    if not digits.isdecimal() or int(digits) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number (put spaces between several)")
    return int(digits)


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    import torch

    from ..benchmark import plot, report

    device = device_from(arguments)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        measurements, machine = _measurements(arguments, device), report.describe_machine(device)
        records: list[dict[str, Any]] = []
        try:
            for record in measurements:
                records.append(record)
                print(report.progress_line(record), file=sys.stderr, flush=True)
                if arguments.json:
                    report.write_json(arguments.json, {"machine": machine, "results": records})
        finally:
            report.print_report(machine, records)
    if all("error" in record for record in records):
        raise InputError("Nothing could be measured.")
    if (picture := _picture(arguments)) and plot.draw(records, picture, report.title(machine)):
        print(f"Plot: {picture}")


def _check(arguments: argparse.Namespace) -> None:
    if not (math.isfinite(arguments.seconds) and arguments.seconds >= 0):
        raise InputError(f"--seconds must be 0 or more, not {arguments.seconds}.")
    if arguments.ops is not None and any(getattr(arguments, name) for name in ONLY_FOR_MODELS):
        raise InputError("--ops times operators on fixed shapes, so it takes no subjects, sizes or options.")
    if arguments.ops is None and arguments.backends:
        raise InputError("--backends goes with --ops. For models, set DM3D_BACKEND.")
    if max(arguments.points, default=1) * max(arguments.batch_size, default=1) > MOST_POINTS:
        raise InputError(f"A batch may hold at most {MOST_POINTS:,} points.")
    if arguments.plot and arguments.plot.suffix.lower() not in PICTURES:
        raise InputError(f"--plot must end in {', '.join(PICTURES)}, unlike {arguments.plot}.")
    if arguments.json and arguments.json.suffix.lower() != ".json":
        raise InputError(f"--json must end in .json, unlike {arguments.json}.")
    if arguments.json and arguments.json.exists() and not _holds_benchmark(arguments.json):
        raise InputError(f"{arguments.json} exists, and is not an earlier benchmark's. Name another file.")
    picture = _picture(arguments)
    if not arguments.plot and picture and picture.exists() and not arguments.json.exists():
        raise InputError(f"The plot would replace {picture}. Name another file with --json or --plot.")


def _picture(arguments: argparse.Namespace) -> Path | None:
    return arguments.plot or (arguments.json and arguments.json.with_suffix(".png"))


def _holds_benchmark(path: Path) -> bool:
    try:
        return set(json.loads(path.read_bytes())) == {"machine", "results"}
    except (ValueError, TypeError):
        return False


def _measurements(arguments: argparse.Namespace, device: "torch.device") -> Iterator[dict[str, Any]]:
    """Names and options are checked at once. The measuring happens as the result is iterated."""
    if arguments.ops is not None:
        from ..benchmark.cases import choose_cases
        from ..benchmark.operators import measure_operators

        return measure_operators(choose_cases(arguments.ops, device), device, arguments.seconds, arguments.backends)
    from ..benchmark.models import load_subjects
    from ..benchmark.networks import measure_networks

    subjects = load_subjects(arguments.subjects or ["modelnet40"], arguments.options, device)
    sizes = arguments.points, arguments.batch_size
    return measure_networks(subjects, device, arguments.only or MODES, arguments.seconds, *sizes, arguments.input)
