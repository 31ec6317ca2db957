"""Classify point-cloud files, or label each of their points.

Files may be PLY, PCD, LAS, LAZ, OFF, OBJ, STL, NPY, NPZ, XYZ, TXT, CSV, PTS or KITTI's BIN, and a scene may be
one of Pointcept's folders. A file that cannot be used is named, and the others are still processed.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..text import printable
from . import print_error
from .arguments import user_path
from .model import add_model, model_from

if TYPE_CHECKING:
    from rich.progress import Progress

    from ..prediction import Predictor

DEFAULT_OUT = Path("predictions")
LISTED_LABELS = 6
SCAN_LINES = {
    "converted_from": "Unit: {}. The model saw metres, and the result keeps the file's unit",
    "flagged": "Withheld or noise: {:,} points, which get no label",
    "strays": "Far strays: {:,} points, which get a nearby point's label and a confidence of 0",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=user_path, metavar="FILE", help="files, or folders to search")
    add_model(parser)
    parser.add_argument(
        "--out",
        type=user_path,
        metavar="DIR",
        help=f"for labelled clouds and pictures (default: {DEFAULT_OUT}), or a classifier's predictions.csv",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results instead of numbering anew")
    parser.add_argument("--field", metavar="NAME", help="the labels' field; `classification` writes LAS's own")
    parser.add_argument("--up", type=str.lower, choices=("x", "y", "z"), help="the files' up axis (default: found)")
    parser.add_argument("--no-turn", action="store_true", help="for objects: do not search for their pose")
    parser.add_argument("--category", metavar="NAME", help="for parts: the shapes' category (default: inferred)")
    parser.add_argument(
        "--scale",
        type=float,
        metavar="X",
        help="for scenes: from the files' unit to the model's, in place of any that they state",
    )
    parser.add_argument(
        "--tile-points",
        type=int,
        metavar="N",
        help="for scenes: the most that the model takes at once (default: 200000)",
    )
    parser.add_argument("--top", type=int, default=3, metavar="N", help="how many classes to give (default: 3)")
    parser.add_argument("--features", action="store_true", help="also write a vector for each cloud or point, as .npy")
    parser.add_argument("--no-pictures", action="store_true", help="write the labelled clouds alone")
    parser.add_argument("--json", action="store_true", help="print a list with one object for each file that worked")


def run(arguments: argparse.Namespace) -> int:
    from ..data.files.writing import check_field_name
    from ..prediction import Classification, Predictor, Segmentation
    from ..prediction.outputs import OutputFolder

    if arguments.top < 1:
        raise InputError("--top must be at least 1.")
    check_field_name(arguments.field)
    options = arguments.up, arguments.category, arguments.scale, arguments.tile_points
    predictor = Predictor(
        model_from(arguments), *options, probabilities=False, features=arguments.features, turn=not arguments.no_turn
    )
    if predictor.is_classifier and arguments.field:
        raise InputError("--field is for models that label each point. This one classifies whole files.")
    out = arguments.out or (None if predictor.is_classifier and not arguments.features else DEFAULT_OUT)
    paths, failures = _find(arguments.files)
    folder = out and OutputFolder(out, paths, arguments.overwrite, arguments.field)
    print(_introduction(predictor), file=sys.stderr)
    summaries, results = [], predictor.each(paths)
    with _progress(len(paths)) as progress:
        if predictor.scenes:
            bar = progress.add_task("Tiles", visible=False)
            predictor.scenes.on_tile = lambda done, n: progress.update(bar, completed=done, total=n, visible=n > 1)
        for path in progress.track(paths, description="Files"):
            result = next(results)
            try:
                if isinstance(result, InputError):
                    raise result
                summary = result.summary(arguments.top) if isinstance(result, Classification) else result.summary()
                if isinstance(result, Segmentation) and folder:
                    summary |= folder.write_segmentation(path, result, not arguments.no_pictures)
                if result.features is not None and folder:
                    summary["features"] = folder.write_features(path, result.features)
            except InputError as error:
                print_error(str(error))
                failures += 1
                continue
            summaries.append({"file": str(path), **summary})
            if not arguments.json:
                print(printable(_describe(summaries[-1])), flush=True)
            del result  # before the next scan is read
    if arguments.json:
        print(json.dumps(summaries, indent=2))
    if predictor.is_classifier and folder and summaries:
        print(f"Wrote {folder.write_classes(summaries)}", file=sys.stderr)
    if failures and failures + len(summaries) > 1:
        print_error(f"{failures} of {failures + len(summaries)} inputs could not be used.")
    return 1 if failures else 0


def _find(named: list[Path]) -> tuple[list[Path], int]:
    """The files in the order given, each once, and the number of folders that gave none.

    A search of a folder leaves out earlier results, wherever they lie and whatever they are called.
    """
    from ..data.files import find_clouds, is_result

    found: dict[str, Path] = {}
    failures = 0
    for path in named:
        try:
            inside = [each for each in find_clouds([path]) if each == path or not is_result(each)]
            if not inside:
                raise InputError(
                    f"{path}: the folder holds only earlier results. To label those again, name the files."
                )
        except InputError as error:
            print_error(str(error))
            failures += 1
            continue
        for each in inside:
            found.setdefault(os.path.abspath(each), each)
    return list(found.values()), failures


def _introduction(predictor: "Predictor") -> str:
    from ..prediction.inputs import preprocessing_of
    from ..training.run import describe_device

    card = predictor.card
    line = f"Predicting on {describe_device(predictor.device)}."
    searches = card.is_for_objects and len(predictor.find_poses.rounds) > 1
    if card.up is not None and predictor.up is None and not searches:
        line += f" The files are taken to have {card.up} up, like the training data; --up names another axis."
    if not card.preprocessing:
        count = preprocessing_of(predictor.model)[-1].get("count")
        line += (
            "\nThe weights record neither class names nor preprocessing, so classes are numbered, and clouds are "
            f"scaled to the unit sphere{f' and sampled to {count} points' if count else ''}. --config gives both."
        )
    return line


@contextmanager
def _progress(files: int) -> Iterator["Progress"]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = SpinnerColumn(), "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    hidden = not (console.is_terminal and files)
    # Lines for a terminal go above the bar; those for a pipe must stay in the pipe.
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty(), disable=hidden
    ) as bar:
        yield bar


def _describe(summary: dict[str, Any]) -> str:
    from ..data.poses import NO_TURN

    size = f"{summary['points']:,} points"
    if summary["skipped"]:
        size += f", of which {summary['skipped']:,} have no position and were left out"
    lines = [f"{summary['file']} ({size})", *(f"Note: {note}" for note in summary["notes"])]
    lines += [text.format(summary[key]) for key, text in SCAN_LINES.items() if summary.get(key)]
    if summary["turn"] not in (None, NO_TURN):
        up = f"up is {summary['up']} (--up names another), and " if summary["up"] else ""
        lines.append(f"Turned: {up}the model saw the axes {summary['turn']} as x,y,z")
    if "top" in summary:
        lines.append(", ".join(f"{each['label']} {each['probability']:.1%}" for each in summary["top"]))
    if "features" in summary:
        lines.append(f"Wrote {summary['features']}")
    if "classes" not in summary:
        return "\n  ".join(lines)
    if "category" in summary:
        probability = summary["category_probability"]
        inferred = "" if probability is None else f" (inferred, {probability:.0%}; --category names another)"
        lines.append(f"Category: {summary['category']}{inferred}")
    classes = sorted(summary["classes"], key=lambda each: -each["points"])
    labelled = sum(each["points"] for each in classes)
    fractions = [f"{each['name']} {each['points'] / labelled:.1%}" for each in classes[:LISTED_LABELS]]
    more = [f"and {len(classes) - LISTED_LABELS} more"] if len(classes) > LISTED_LABELS else []
    lines.append(f"Labels: {', '.join(fractions + more)}")
    picture = f" and {summary['picture']}" if "picture" in summary else ""
    return "\n  ".join([*lines, f"Wrote {summary['output']} (field `{summary['field']}`){picture}"])
