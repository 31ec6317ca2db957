"""Tiny data for the configs that tests/host/test_pipelines.py runs."""

import shutil

import numpy as np

from tests.scenes.data import scene, write_rooms, write_scannet, write_semantic_kitti


def write_instances(root):
    for path in write_scannet(root).rglob("segment20.npy"):
        segment = np.load(path)
        np.save(path.with_name("instance.npy"), segment)
        np.save(path, np.where(segment < 0, -1, segment + 2))  # Walls and floors have no instances.
    return root


def write_waymo(root):
    rng = np.random.default_rng(0)
    for split, count in ("training", 4), ("validation", 2):
        for index in range(count):
            sweep, folder = scene(rng), root / split / "drive" / f"{split}{index}"
            folder.mkdir(parents=True)
            arrays = {"coord": 3 * sweep["coord"], "strength": sweep["color"][:, :1] / 255, "segment": sweep["segment"]}
            for key, values in arrays.items():
                np.save(folder / f"{key}.npy", values)
    return root


def write_all_sequences(root):
    sequences = write_semantic_kitti(root) / "dataset" / "sequences"
    for number in 1, 2, 3, 4, 5, 6, 7, 9, 10:
        (sequences / f"{number:02}" / "velodyne").mkdir(parents=True)
    return root


def write_structured3d(root):
    for path in write_rooms(root / "rooms", {"train": 4}, "segment").glob("train/*"):
        shutil.move(path, root / "train" / "scene_0" / path.name.partition("_")[2].replace("room", "room_"))
    return root


SEMANTIC = {
    "scannet200": lambda root: write_rooms(root, {"train": 4, "val": 2}, "segment200"),
    "semantic_kitti": write_all_sequences,
    "waymo": write_waymo,
}
PIPELINES = [*SEMANTIC, "scannet_pointgroup", "scannet_ppt", "pretrain/scannet_sonata", "scannet_sonata_linear"]
PIPELINES += ["pretrain/scannet_sonata_small"]
