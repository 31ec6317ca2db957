"""Finds Pointcept's own configs, for ours to inherit, without importing Pointcept."""

import os
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import InputError
from .host_recipes import SCENE_BACKBONE, adopt
from .imports import HOST
from .load import merge, read_config

OUT_CHANNELS = 64  # of the default backbone, as of PTv3
STAGES = "coder."  # as a keyword: the backbone's encoder. and decoder., without the pooling, the unpooling and the head


def pointcept_config(relative: str) -> str:
    """The path of a file in the `configs` folder of the clone that POINTCEPT_ROOT names, or that Python can import."""
    root = os.environ.get("POINTCEPT_ROOT")
    if not root and (spec := find_spec("pointcept")) and spec.origin:
        root = str(Path(spec.origin).parents[1])
    path = Path(root or "").expanduser().resolve() / "configs" / relative
    if not root or not path.is_file():
        raise InputError(
            f"This config needs Pointcept, whose configs/{relative} it inherits"
            + (f", but {path} is missing" if root else "")
            + ". Set POINTCEPT_ROOT to a clone of github.com/Pointcept/Pointcept, v1.7.0 or later. "
            "The config scannet_small runs without it."
        )
    return str(path)


def with_dm3d(relative: str, features: Sequence[str] = (), **changes: Any) -> dict[str, Any]:
    """One of Pointcept's scene configs, with DM3D-v1m2 as its backbone. A config file passes it to `globals().update`.

    Beside the backbone, it changes this:

    - Semantic segmentation moves to our trainer, in bfloat16, since float16 can overflow. The other pipelines keep
      Pointcept's trainers.
    - The low learning rate goes to all of each stage, and not only to names with "block". PTv3's blocks hold its
      convolutions, and ours do not.
    - DM3DLovaszLoss replaces LovaszLoss, which crashes on a batch without labels.
    - Weights & Biases is off, unless you set `enable_wandb=True`.

    Args:
        relative: the file, in Pointcept's `configs` folder.
        features: keeps only these of the points' features, such as ("color", "normal").
        changes: keys that are merged in, as if they stood in a config that inherits from the result.
    """
    config = read_config(Path(pointcept_config(relative)))
    model, theirs = config["model"], config["model"]["backbone"]
    model["backbone"] = {"type": SCENE_BACKBONE, "in_channels": theirs["in_channels"], "grid_size": _grid_size(config)}
    model["backbone"] |= {key: True for key in ("enc_mode", "mask_token") if theirs.get(key)}
    if "conditions" in model:
        model["backbone"]["pdnorm_conditions"] = model["conditions"]
    if model["type"].startswith("SGIFormer"):  # It passes a plain dict, and expects a Point.
        model["backbone"]["return_point"] = True
    if "backbone_out_channels" in model and not theirs.get("enc_mode"):
        model["backbone_out_channels"] = OUT_CHANNELS
    if features:
        _keep_features(config, features)
        model["backbone"]["in_channels"] = sum(1 if name == "strength" else 3 for name in features)
    for loss in model["criteria"] if isinstance(model.get("criteria"), list) else ():
        if loss["type"] == "LovaszLoss":
            loss["type"] = "DM3DLovaszLoss"
    for rule in config["param_dicts"] or ():
        if rule["keyword"] == "block":
            rule["keyword"] = STAGES
    config.pop("data_root", None)  # only a variable, which would seem to be an override
    config.update(custom_imports={"imports": [HOST]}, enable_wandb=False)
    if model["type"] in ("DefaultSegmentor", "DefaultSegmentorV2"):
        config.update(train={"type": "DM3DTrainer"}, amp_dtype="bfloat16")
    adopt(config)
    return merge(config, changes)


def _sections(node: Any) -> Iterator[dict[str, Any]]:
    """All the dicts in a config."""
    if isinstance(node, dict):
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _sections(child)


def _grid_size(config: dict[str, Any]) -> float:
    sizes = (each.get("grid_size") for each in _sections(config["data"]) if each.get("type") == "GridSample")
    if (size := next(sizes, None)) is None:
        raise InputError("with_dm3d needs a config whose data is thinned by a GridSample with a grid_size.")
    return size


def _keep_features(config: dict[str, Any], features: Sequence[str]) -> None:
    for section in _sections(config):
        for key in [key for key in section if str(key).endswith("feat_keys")]:
            section[key] = tuple(key.removesuffix("feat_keys") + name for name in features)
