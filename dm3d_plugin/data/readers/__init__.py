"""One reader for each data set's layout. An entry in READERS serves both engines."""

from collections.abc import Callable, Mapping
from typing import Any

from ...building import choose
from .base import Reader
from .folds import open_fold
from .modelnet import ModelNet
from .own_files import ClassFolders, LabelledObjects, LabelledScenes
from .scannet import ScanNet
from .scanobjectnn import ScanObjectNN, ScanObjectNNHardest
from .shapenetpart import ShapeNetPart
from .synthetic import SyntheticParts

READERS: dict[str, Callable[..., Reader]] = {
    "DM3DModelNetDataset": ModelNet,
    "DM3DModelNetFewShotDataset": open_fold,
    "DM3DScanObjectNNDataset": ScanObjectNN,
    "DM3DScanObjectNNHardestDataset": ScanObjectNNHardest,
    "DM3DScanNetDataset": ScanNet,
    "DM3DShapeNetPartDataset": ShapeNetPart,
    "DM3DSyntheticPartsDataset": SyntheticParts,
    "DM3DClassFoldersDataset": ClassFolders,
    "DM3DLabelledObjectsDataset": LabelledObjects,
    "DM3DLabelledScenesDataset": LabelledScenes,
}


def resolve_name(name: str) -> str:
    """Our name for one of Pointcept's data sets whose folders we can read; any other name as it is."""
    return f"DM3D{name}" if f"DM3D{name}" in READERS else name


def reader_config(split: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a split's config that is meant for its reader."""
    config = {key: value for key, value in split.items() if key not in ("transform", "loop", "coverage")}
    if not config.get("test_mode"):
        config.pop("test_mode", None)
    return {**config, "type": resolve_name(split["type"])}


def open_reader(split: Mapping[str, Any]) -> Any:
    """The reader of a split's config."""
    return choose(READERS, reader_config(split), "data set")
