"""What slopes, storeys and tiling cost a scene model: its mIoU on changed copies of a run's validation scans.

    python tools/scene_robustness.py exp/custom_scene [--rooms]

The scans go through `predict`, as a user's would. mIoU is over the classes that they have.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path[0] = str(Path(__file__).resolve().parents[1])

from dm3d_plugin import load, predict
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.data.batch import Sample
from dm3d_plugin.data.files import Cloud
from dm3d_plugin.data.readers import open_reader
from dm3d_plugin.data.tiles import cell_leaders
from dm3d_plugin.evaluation.metrics import SceneIoU

SLOPE, SLAB, STEP = 0.15, 0.3, 2.0  # the last two in metres


def sloped(scan: Sample) -> Sample:
    x = scan["coord"][:, :1]
    return {**scan, "coord": scan["coord"] + SLOPE * (x - x.mean()) * [0, 0, 1]}


def with_copy(scan: Sample, shift: Sequence[float]) -> Sample:
    """The scan, and then a shifted copy of it that is not scored."""
    copy = {**scan, "coord": scan["coord"] + shift, "segment": np.full_like(scan["segment"], -1)}
    return {key: np.concatenate([scan[key], copy[key]]) for key in scan}


def upstairs(scan: Sample) -> Sample:
    return with_copy(scan, [0, 0, -np.ptp(scan["coord"][:, 2]) - SLAB])


def beside_a_lower_room(scan: Sample) -> Sample:
    return with_copy(scan, [np.ptp(scan["coord"][:, 0]), 0, -STEP])


def measure(run: Path, rooms: bool) -> dict[str, float]:
    config = load_config(run / "config.py")
    model: Any = load(run / "model.safetensors")
    reader = open_reader(config.data.val)
    scans = [reader.read(index) for index in range(len(reader.names))]
    class_of = {label: index for index, label in enumerate(model.card.class_labels or range(len(config.data.names)))}

    def miou(change: Callable[[Sample], Sample] = dict, tiles: int = 1) -> float:
        metric = SceneIoU(config.data, torch.device("cpu"))
        for scan in map(change, scans):
            scale = model.card.feature_scales.get("strength", 1)
            fields = {"strength": scan["strength"][:, 0] * scale} if "strength" in scan else {}
            cloud = Cloud(scan["coord"].astype(np.float64), scan.get("color"), scan.get("normal"), fields)
            points = int(cell_leaders(cloud.coord, model.backbone.grid_size).sum())
            labels = predict(model, cloud, up="z", tile_points=max(1000, points // tiles) if tiles > 1 else None).labels
            found = torch.tensor([class_of.get(label, 0) for label in labels.tolist()])
            metric.add(torch.from_numpy(scan["segment"]).long(), found, 1)
        return metric.results()["miou_of_present_classes"]

    scores = {"unchanged": miou(), "on a 15% slope": miou(sloped), "in tiles of half the size": miou(tiles=2)}
    if rooms:
        scores |= {"a storey above a copy": miou(upstairs), "beside a copy 2 m lower": miou(beside_a_lower_room)}
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="the folder of a finished run")
    parser.add_argument("--rooms", action="store_true", help="also put each scan above and beside a copy of itself")
    arguments = parser.parse_args()
    for name, score in measure(arguments.run, arguments.rooms).items():
        print(f"{score:.3f} {name}")


if __name__ == "__main__":
    main()
