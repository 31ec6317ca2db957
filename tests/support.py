"""Small data sets in their official layouts, and runs that take a second. pyproject.toml loads this as a plugin."""

import json
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]
SYNSETS = {"Airplane": ("02691156", range(0, 4)), "Mug": ("03797390", range(36, 38))}

TINY_BACKBONE = {
    "model.backbone.channels": 12,
    "model.backbone.depth": 1,
    "model.backbone.num_patches": 8,
    "model.backbone.patch_size": 4,
    "model.backbone.embed_channels": [4, 8, 8],
}
TINY_DECODER = {
    "model.backbone.num_points": 32,
    "model.backbone.decoder": dict(levels=[12, 16], up_ratio=1, edge_channels=8),
}
TINY_PYRAMID = {
    "model.backbone.channels": 24,
    "model.backbone.depth": 1,
    "model.backbone.num_points": 24,
    "model.backbone.num_patches": 8,
    "model.backbone.embedding.level_channels": [8],
    "model.backbone.embedding.depths": [1, 1],
    "model.backbone.embedding.neighbours": 4,
}
TINY_RUN = {"epoch": 2, "eval_interval": 1, "batch_size": 4, "augment.0.count": 32}
TINY_DEMO = {
    **TINY_PYRAMID,
    **TINY_RUN,
    **{f"data.{split}.points": 64 for split in ("train", "val", "test")},
    **{"data.train.count": 12, "data.val.count": 5, "data.test.count": 5},
}
TINY_MODELNET = {**TINY_BACKBONE, **TINY_RUN}
TINY_SHAPENETPART = {**TINY_BACKBONE, **TINY_DECODER, **TINY_RUN}


@pytest.fixture(scope="session", autouse=True)
def cache_outside_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DM3D_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def as_options(options):
    """The command-line words for a dict of overrides."""
    return ["--options", *(f"{key}={value}" for key, value in options.items())]


def dm3d(command, config, options=None, **flags):
    """Run the command in this process, and return its exit status. A flag set to True takes no value."""
    from dm3d_plugin.cli import main

    return main(command_line(command, config, options, **flags))


def command_line(command, config, options=None, engine="standalone", **flags):
    words = [command, "--config", str(config), "--engine", engine]
    for flag, value in flags.items():
        words += [f"--{flag.replace('_', '-')}"] + ([] if value is True else [str(value)])
    return words + (as_options(options) if options else [])


def read_metrics(folder):
    return json.loads((Path(folder) / "metrics.json").read_text())


def write_shapenetpart(root):
    """Two categories, with 2 + 1 + 3 shapes each, of unequal sizes."""
    rng = np.random.default_rng(0)
    (root / "train_test_split").mkdir(parents=True)
    lines = [f"{name}\t{synset}\n" for name, (synset, _) in SYNSETS.items()]
    (root / "synsetoffset2category.txt").write_text("".join(lines))
    for split, count in (("train", 2), ("val", 1), ("test", 3)):
        listed = []
        for synset, parts in SYNSETS.values():
            (root / synset).mkdir(exist_ok=True)
            for index in range(count):
                rows = rng.normal(size=(rng.integers(40, 70), 7))
                rows[:, 6] = np.where(rows[:, 1] > 0, parts[0], parts[-1])
                np.savetxt(root / synset / f"{split}{index}.txt", rows, "%.6f")
                listed.append(f"shape_data/{synset}/{split}{index}")
        (root / "train_test_split" / f"shuffled_{split}_file_list.json").write_text(json.dumps(listed))
    return root


def write_modelnet(root):
    """Three classes, with 3 + 3 shapes each: clouds of 48 points, each class stretched along its own axis."""
    rng = np.random.default_rng(0)
    for split, numbers in (("train", (1, 2, 3)), ("test", (4, 5, 6))):
        listed = []
        for axis, name in enumerate(("airplane", "flower_pot", "xbox")):
            (root / name).mkdir(parents=True, exist_ok=True)
            for number in numbers:
                rows = rng.normal(size=(48, 6))
                rows[:, axis] *= 8
                listed.append(f"{name}_{number:04}")
                np.savetxt(root / name / f"{listed[-1]}.txt", rows, "%.6f", delimiter=",")
        (root / f"modelnet40_{split}.txt").write_text("\n".join(listed) + "\n")
    return root


@pytest.fixture
def shapenetpart(tmp_path):
    return write_shapenetpart(tmp_path / "shapenetpart")


@pytest.fixture
def modelnet(tmp_path):
    return write_modelnet(tmp_path / "modelnet")
