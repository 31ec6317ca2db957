"""Tiny generated scenes, in the layouts that Pointcept's preprocessing writes."""

import pickle
from itertools import product

import laspy
import numpy as np

TINY_SCENE_BACKBONE = {
    f"model.backbone.{key}": value
    for key, value in dict(
        stride=[4],
        enc_channels=[8, 8],
        enc_convs=[1, 0],
        enc_depths=[0, 1],
        dec_channels=[64],
        dec_convs=[0],
        dec_depths=[0],
    ).items()
}


def scene(rng):
    """A patch of floor (class 1) and one of wall (class 0), with several points in some 2 cm cells."""
    count = int(rng.integers(150, 250))
    coord, segment = rng.uniform(0, 0.4, (count, 3)).astype(np.float32), np.arange(count, dtype=np.int16) % 2
    coord[segment == 1, 2] = coord[segment == 0, 0] = 0
    normal = np.eye(3, dtype=np.float32)[2 * segment]
    color = (rng.integers(0, 100, (count, 3)) + 150 * normal).astype(np.uint8)
    segment[:10] = -1
    return {"coord": coord + np.float32(3.003), "color": color, "normal": normal, "segment": segment}


def write_rooms(root, splits, labels):
    rng = np.random.default_rng(0)
    for split, count in splits.items():
        for index in range(count):
            folder = root / split / f"{split}_room{index}"
            folder.mkdir(parents=True)
            for key, values in scene(rng).items():
                np.save(folder / f"{labels if key == 'segment' else key}.npy", values)
    return root


def write_scannet(root):
    return write_rooms(root, {"train": 4, "val": 3}, "segment20")


def write_s3dis(root):
    return write_rooms(root, {"Area_1": 2, "Area_6": 2, "Area_5": 3}, "segment")


def write_nuscenes(root):
    rng = np.random.default_rng(0)
    for folder in ("raw", "info"):
        (root / folder).mkdir(parents=True)
    for split, count in ("train", 4), ("val", 3):
        infos = []
        for name in (f"{split}{index}" for index in range(count)):
            sweep = scene(rng)
            np.column_stack([3 * sweep["coord"], sweep["color"][:, :2]]).tofile(root / "raw" / f"{name}.bin")
            np.array([28, 24, 0], np.uint8)[sweep["segment"]].tofile(root / "raw" / f"{name}_labels.bin")
            infos.append({"lidar_token": name, "lidar_path": f"{name}.bin", "gt_segment_path": f"{name}_labels.bin"})
            infos[-1] |= {"gt_names": np.array(["car", "traffic_cone"]), "gt_boxes": np.eye(2, 7), "sweeps": [None]}
        (root / "info" / f"nuscenes_infos_10sweeps_{split}.pkl").write_bytes(pickle.dumps(infos))
    return root


HOST_SCENES = {"scannet": write_scannet, "s3dis": write_s3dis, "nuscenes": write_nuscenes}


def write_aerial(root):
    rng = np.random.default_rng(0)
    root.mkdir(parents=True)
    for index in range(5):
        tile, las = scene(rng), laspy.create(point_format=0)
        las.xyz, las.classification = 30 * tile["coord"], np.array([6, 2, 1], np.uint8)[tile["segment"]]
        las.write(root / f"{index}.las")
    return root


def write_semantic_kitti(root):
    rng = np.random.default_rng(0)
    for sequence, frame in product(("00", "08"), range(4)):
        sweep, folder = scene(rng), root / "dataset" / "sequences" / sequence
        for part in "velodyne", "labels":
            (folder / part).mkdir(parents=True, exist_ok=True)
        rows = np.column_stack([9 * sweep["coord"], sweep["color"][:, 0] / np.float32(255)])
        rows.tofile(folder / "velodyne" / f"{frame:06}.bin")
        np.array([50, 40, 0], np.uint32)[sweep["segment"]].tofile(folder / "labels" / f"{frame:06}.label")
    return root


# The configs that read a user's folder, but need certain classes in it.
CONFIG_WRITERS = {"aerial": write_aerial, "semantic_kitti_small": write_semantic_kitti}
