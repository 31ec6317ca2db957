"""Our cached readers as Pointcept data sets. Their `transform` lists may name any of Pointcept's transforms."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pointcept.datasets.builder import DATASETS
from pointcept.datasets.defaults import DefaultDataset
from pointcept.datasets.modelnet import ModelNetDataset
from pointcept.datasets.nuscenes import NuScenesDataset
from pointcept.datasets.scanobjectnn import ScanObjectNNDataset, ScanObjectNNHardestDataset
from pointcept.datasets.shapenet_part import ShapeNetPartDataset
from pointcept.datasets.transform import TRANSFORMS as HOST_TRANSFORMS
from pointcept.datasets.transform import Compose

from .. import extensions
from ..data.batch import ORIGIN_KEYS, POINT_KEYS
from ..data.dataset import open_clouds
from ..data.readers import READERS, resolve_name
from ..data.readers.pickles import read_arrays
from ..data.transforms import TRANSFORMS, Configs, split_cacheable
from ..errors import InputError
from .registration import build_in


def _compose(configs: Configs) -> Compose:
    composed = Compose()
    composed.transforms = [build_in(HOST_TRANSFORMS, config) for config in configs]
    return composed


class Cached:
    """Mixed in before one of Pointcept's data sets, it supplies the clouds. The class's name is a key of READERS.

    Every read is a fresh copy, with its labels and its name.
    """

    def __init__(
        self,
        transform: Configs | None = None,
        test_mode: bool = False,
        test_cfg: Any = None,
        loop: int = 1,
        **reader: Any,
    ) -> None:
        self.clouds = open_clouds({"type": type(self).__name__, "transform": transform, **reader})
        self.set_up_host(reader)
        self.data_list = self.clouds.names
        self.transform = _compose(split_cacheable(transform)[1])
        self.test_mode, self.test_cfg, self.loop = test_mode, test_cfg, 1 if test_mode else loop
        if test_mode:
            self.test_voxelize, self.test_crop = (
                build_in(HOST_TRANSFORMS, test_cfg[key]) if test_cfg.get(key) else None for key in ("voxelize", "crop")
            )
            self.post_transform = _compose(test_cfg["post_transform"])
            self.aug_transform = [_compose(view) for view in test_cfg["aug_transform"]]

    def set_up_host(self, reader: Mapping[str, Any]) -> None:
        """Set whatever else Pointcept reads from this kind of data set."""
        self.data_root, self.split = reader.get("data_root"), reader.get("split", "train")

    def get_data(self, idx: int) -> dict[str, Any]:
        return self.clouds[idx % len(self.clouds)]

    def get_data_name(self, idx: int) -> str:
        return self.clouds.names[idx % len(self.clouds)].replace("/", "_")  # Pointcept's testers name files by it


@DATASETS.register_module()
class DM3DShapeNetPartDataset(Cached, ShapeNetPartDataset):
    """Pointcept's parses the text again in every worker, lets transforms alter its cache, and may omit `segment`."""

    def set_up_host(self, reader: Mapping[str, Any]) -> None:
        super().set_up_host(reader)
        splits = self.split if isinstance(self.split, str) else " + ".join(self.split)
        ShapeNetPartDataset.__init__(self, data_root=str(Path(reader["data_root"]).expanduser()), split=splits)
        self.categories = list(self.category2part)  # the order of `cls_token`, whatever the folder's list says

    def load_data_list(self, split: str) -> list[str]:
        return self.clouds.names


@DATASETS.register_module()
class DM3DModelNetDataset(Cached, ModelNetDataset):
    """Pointcept's constructor is not run: it unpickles a record file from the data folder, which may be stale.

    It also samples points with the wrong stride, and gives no `name`.
    """


@DATASETS.register_module()
class DM3DScanObjectNNDataset(Cached, ScanObjectNNDataset):
    """Pointcept's estimates normals with Open3D at every read, and crashes if told not to."""


@DATASETS.register_module()
class DM3DScanObjectNNHardestDataset(Cached, ScanObjectNNHardestDataset):
    """The same, for PB-T50-RS."""


@DATASETS.register_module()
class DM3DNuScenesDataset(NuScenesDataset):
    """Pointcept's unpickles its info files without restriction."""

    def get_data_list(self) -> list[dict[str, Any]]:
        splits = [self.split] if isinstance(self.split, str) else self.split
        return [sweep for split in splits for sweep in read_arrays(Path(self.get_info_path(split)))]


class _AnyReader(Cached, DefaultDataset):
    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker lacks the subclass for a user's reader, which only lent its name to the constructor."""
        return object.__new__, (_AnyReader,), vars(self)


def _register_readers() -> None:
    """The other readers, and the user's."""
    for name in READERS.keys() - DATASETS.module_dict.keys():
        DATASETS.register_module(module=type(name, (_AnyReader,), {}))


_register_readers()
extensions.listeners.append(_register_readers)


def build_dataset(config: Mapping[str, Any]) -> Any:
    """Any registered data set. A split that the standalone engine could read too gets the same cached reader."""
    if all(transform["type"] in TRANSFORMS for transform in config.get("transform") or ()):
        config = {**config, "type": resolve_name(config["type"])}
    if config["type"] == NuScenesDataset.__name__:
        config = {**config, "type": DM3DNuScenesDataset.__name__}
    dataset = build_in(DATASETS, _with_fast_collect(config))
    if not isinstance(dataset, Cached):
        _try_first_sample(dataset, config)
    return dataset


def _with_fast_collect(node: Any) -> Any:
    """A config with DM3DCollect wherever that can do the work of Pointcept's Collect, which loops over every point."""
    if isinstance(node, list):
        return [_with_fast_collect(item) for item in node]
    if not isinstance(node, Mapping):
        return node
    is_plain_collect = node.get("type") == "Collect" and node.keys() <= {"type", "keys", "feat_keys"}
    if is_plain_collect and set(node.get("keys", ())) <= {*POINT_KEYS, *ORIGIN_KEYS, "index"}:
        return {**node, "type": "DM3DCollect"}
    return {key: _with_fast_collect(value) for key, value in node.items()}


def _try_first_sample(dataset: Any, config: Mapping[str, Any]) -> None:
    """Pointcept's data sets take a wrong folder for an empty one, and fail on a missing file only in a worker."""
    where = f"{config['type']} ({config.get('split')}) in {config.get('data_root')}"
    if not len(dataset):
        raise InputError(f"{where} has no samples. Name the data set's folder with --data.")
    try:
        (dataset.get_data if config.get("test_mode") else dataset.__getitem__)(0)
    except KeyError as error:
        raise InputError(f"The first sample of {where} lacks {error}, which this config needs.") from error
