"""Pointcept's scene transforms under our names, so that weights trained with them predict without Pointcept."""

from collections.abc import Sequence
from typing import Any

from ..building import Spec

# The arguments that each of our transforms shares with Pointcept's of the same name.
SHARED_ARGUMENTS = {
    "CenterShift": ("apply_z",),
    "NormalizeColor": (),
    "GridSample": ("grid_size", "return_grid_coord", "return_inverse"),
}
HOST_GRID_SIZE = 0.05  # GridSample's default


def own_preprocessing(transforms: Sequence[Spec]) -> list[dict[str, Any]]:
    """A validation split's `transform` list. A step without a match stays, to be refused by name when used."""
    steps = []
    for step in transforms:
        name = step["type"]
        if name in SHARED_ARGUMENTS:
            arguments = {"grid_size": HOST_GRID_SIZE} | dict(step)
            shared = {key: arguments[key] for key in SHARED_ARGUMENTS[name] if key in arguments}
            steps.append({"type": f"DM3D{name}", **shared})
        elif name == "Collect":
            keys = ["grid_coord"] if "grid_coord" in step["keys"] else []
            steps.append({"type": "DM3DCollect", "keys": keys, "feat_keys": list(step.get("feat_keys", ()))})
        elif name != "ToTensor" and not _only_keeps_originals(step):
            steps.append(dict(step))
    return steps


def _only_keeps_originals(step: Spec) -> bool:
    return step["type"] == "Copy" and all(key.startswith("origin_") for key in step.get("keys_dict", {}).values())
