"""ScanNet (Dai et al. 2017), as Pointcept's preprocessing stores it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...errors import InputError
from ..batch import Sample
from .base import FolderReader

CLASSES = 20
FILES = {"coord": "coord.npy", "color": "color.npy", "normal": "normal.npy", "segment": "segment20.npy"}


class ScanNet(FolderReader):
    """Normals are read if every scene has them. Pointcept's own class fails without."""

    LAYOUT = (
        "ScanNet's holds train/ and val/, with a folder for each scene that has coord.npy, color.npy, segment20.npy "
        "and perhaps normal.npy. Pointcept's datasets/preprocessing/scannet writes them."
    )

    def __init__(self, data_root: str, split: str | Sequence[str] = "train") -> None:
        super().__init__(data_root, split)
        self.folders = [folder for split in self.splits for folder in self._list_scenes(split)]
        self.names = [folder.name for folder in self.folders]
        has_normals = all((folder / FILES["normal"]).is_file() for folder in self.folders)
        self.keys = [key for key in FILES if key != "normal" or has_normals]

    def _list_scenes(self, split: str) -> list[Path]:
        folders = sorted(path for path in (self.root / split).glob("[!.]*") if path.is_dir())
        for folder in [f"{split}/{path.name}" for path in folders] or [f"{split}/*"]:
            for key in ("coord", "color", "segment"):
                self.require(f"{folder}/{FILES[key]}")
        return folders

    def path(self, index: int) -> Path:
        return self.folders[index]

    def files(self) -> list[Path]:
        return [folder / FILES[key] for folder in self.folders for key in self.keys]

    def read(self, index: int) -> Sample:
        paths = {key: self.path(index) / FILES[key] for key in self.keys}
        cloud = {key: _read_array(path) for key, path in paths.items()}
        labels = cloud["segment"] = cloud["segment"].reshape(-1)
        for key, values in cloud.items():
            if key != "segment" and values.shape != (len(labels), 3):
                raise InputError(f"{paths[key]} is {values.shape}, but the scene's labels call for {(len(labels), 3)}.")
        if (stray := np.flatnonzero(~np.isin(labels, range(-1, CLASSES)))).size:
            raise InputError(
                f"{paths['segment']}: point {stray[0] + 1} has the label {labels[stray[0]]:g}, "
                f"but the classes are 0 to {CLASSES - 1}, and -1 for none."
            )
        return {**cloud, "color": cloud["color"].astype(np.float32), "segment": labels.astype(np.int16)}


def _read_array(path: Path) -> np.ndarray:
    try:
        with open(path, "rb") as file:
            values = np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged, or is not an array of numbers: {error}") from None
    if values.dtype.kind not in "iuf":
        raise InputError(f"{path} holds {values.dtype}, not numbers.")
    return values
