"""Scores `predict` on test shapes in other poses, and on the other data set's shapes.

python tools/object_robustness.py WEIGHTS --modelnet40 DIR --shapenetpart DIR
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).resolve().parents[1])

import numpy as np

from dm3d_plugin import load, predict
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.data.poses import TURNS
from dm3d_plugin.data.readers import open_reader

Shape = dict[str, Any]
# Classes that resemble one of the other data set's count as neither known nor unknown.
ALIKE = {"bench", "cup", "desk", "mug", "night_stand", "stool"}


def sample_of(data_set: str, root: str, count: int) -> list[Shape]:
    """A seeded sample of the test split, each with its class's name as `name`."""
    data = load_config(data_set, {"data_root": root}).data
    reader, names = open_reader(data.test), data.get("category_names") or data.names
    shapes = map(reader.read, np.random.default_rng(0).permutation(len(reader.names))[:count].tolist())
    return [{**each, "name": names[each.get("cls_token", each.get("category"))[0]].lower()} for each in shapes]


def score(result: Any, shape: Shape) -> float:
    """1 for the right class or category. If both sides have parts, the shape's mean IoU."""
    if hasattr(result, "label") or "segment" not in shape:
        return (result.label if hasattr(result, "label") else result.category).lower() == shape["name"]
    if result.category.lower() != shape["name"]:
        return 0
    masks = [(result.labels == part, shape["segment"] == part) for part in result.names]
    return float(np.mean([(a & b).sum() / (a | b).sum() if (a | b).any() else 1 for a, b in masks]))


def report(title: str, model: Any, shapes: Sequence[Shape], turns: Sequence[str] = ("x,y,z",), **options: Any) -> None:
    if not shapes:
        print(f"{title:<34} {0:>5} shapes, no score")
        return
    drawn = np.random.default_rng(0).choice(turns, len(shapes))
    clouds = [each["coord"] @ TURNS[turn].T for each, turn in zip(shapes, drawn, strict=True)]
    results = predict(model, clouds, **options)
    scores, flags = list(map(score, results, shapes)), [result.unfamiliar for result in results]
    print(
        f"{title:<34} {len(shapes):>5} shapes, score {np.mean(scores):.3f}, unfamiliar {np.mean(flags):.3f}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights")
    parser.add_argument("--modelnet40", required=True, metavar="DIR")
    parser.add_argument("--shapenetpart", required=True, metavar="DIR")
    parser.add_argument("--count", type=int, default=3000, metavar="N", help="the most shapes of each data set")
    arguments = parser.parse_args()
    model: Any = load(arguments.weights)
    own, other = (sample_of(name, vars(arguments)[name], arguments.count) for name in ("modelnet40", "shapenetpart"))
    own, other = (other, own) if model.card.category_names else (own, other)
    known = {name.lower() for name in model.card.category_names or model.card.class_names}
    report("As stored, without the search", model, own, turn=False)
    report("As stored", model, own)
    z_up = [turn for turn in TURNS if turn.endswith(",y")]
    report("With z up, facing any way", model, own, z_up)
    report("The same, with --up z", model, own, z_up, up="z")
    report("In any of the 24 poses", model, own, list(TURNS))
    report("The same, without the search", model, own, list(TURNS), turn=False)
    report("Other data, known classes", model, [each for each in other if each["name"] in known])
    report("Other data, unknown classes", model, [each for each in other if each["name"] not in known | ALIKE])


if __name__ == "__main__":
    main()
