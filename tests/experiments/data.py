"""Tiny data in the layouts of ScanObjectNN, the few-shot folds and users' own folders."""

import pickle

import h5py
import numpy as np


def stretched(rng, label, points=40, columns=3):
    """A cloud whose longest axis tells its label."""
    rows = rng.normal(scale=0.1, size=(points, columns)).astype(np.float32)
    rows[:, label % 3] *= 4
    return rows


def write_h5(path, labels):
    rng = np.random.default_rng(len(labels))
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=[stretched(rng, label) for label in labels], compression="gzip")
        file["label"] = np.array(labels, np.int32)


def write_scanobjectnn(root):
    """The three variants have 4, 5 and 6 clouds in each split."""
    variants = (("main_split", "", 4), ("main_split_nobg", "", 5), ("main_split", "_augmentedrot_scale75", 6))
    for subset, suffix, count in variants:
        for prefix in ("training", "test"):
            write_h5(root / subset / f"{prefix}_objectdataset{suffix}.h5", [14, *range(count - 1)])
    return root


def write_own_files(root):
    """Two classes of five files, with a label for each point too."""
    rng = np.random.default_rng(0)
    for label, name in enumerate(("long", "tall")):
        (root / name).mkdir(parents=True)
        for index in range(5):
            coord = stretched(rng, label, points=200)
            rows = np.column_stack([coord, coord[:, 2] > 0])
            np.savetxt(root / name / f"{index}.csv", rows, "%g", ",", header="x,y,z,label", comments="")
    return root


def fold_contents(way, fold=0):
    """Two shapes of each class in each split. Label i stands for ModelNet40's class 39 - fold - i."""
    rng = np.random.default_rng(fold)
    return {
        split: [(stretched(rng, label, columns=6), label, np.int32(39 - fold - label)) for label in [*range(way)] * 2]
        for split in ("train", "test")
    }


def write_folds(root, settings=((5, 10),), folds=2):
    for way, shot in settings:
        (root / f"{way}way_{shot}shot").mkdir(parents=True)
        for fold in range(folds):
            (root / f"{way}way_{shot}shot/{fold}.pkl").write_bytes(pickle.dumps(fold_contents(way, fold)))
    return root
